"""Finds slow steps and regressions, and explains them."""
