"""Collectives that carry Python objects."""
