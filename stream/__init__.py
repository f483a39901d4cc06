"""Bytes in, steps out. Nothing here opens a file, reads a clock, starts a thread or logs."""
