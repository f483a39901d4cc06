"""`stepwatch check`."""
