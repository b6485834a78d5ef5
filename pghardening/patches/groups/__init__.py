"""Making, timing and remaking process groups."""
