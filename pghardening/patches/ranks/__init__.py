"""Ranks that disagree, hang or fail."""
