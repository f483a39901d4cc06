"""One pass over one capture, and its final files. The daemon and all commands share it."""
