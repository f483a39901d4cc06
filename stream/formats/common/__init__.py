"""Decoding that several formats share."""
