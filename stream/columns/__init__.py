"""Arrays and scratch tables. Nothing here reads a profiler's format."""
