"""Ranks that use the wrong GPU."""
