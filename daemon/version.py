"""Asking the installed package for it would add a tenth to a short command's time."""

VERSION = "0.1.0"
