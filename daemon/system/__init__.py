"""Linux: the disk, SQLite, processes, memory, the log and systemd."""
