"""Asks running jobs for short windows, through their dynamic profilers."""
