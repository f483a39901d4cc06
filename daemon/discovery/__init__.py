"""Which folders are captures, and what they are named."""
