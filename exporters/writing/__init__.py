"""What the writers of final files share."""
