"""Reads the files that are not in time order, then sorts and links their rows."""
