"""Mistakes that one rank can see in a collective or a message, and what Gloo gets wrong."""
