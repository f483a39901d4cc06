"""The work of each command, and what it prints."""
