"""Everything that is known of one capture."""
