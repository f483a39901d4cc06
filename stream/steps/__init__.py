"""Turns marks and tasks into steps."""
