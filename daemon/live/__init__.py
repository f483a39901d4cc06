"""The running daemon: its loop, the life cycle of a capture, counting and saved state."""
