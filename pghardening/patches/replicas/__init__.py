"""Data-parallel ranks that drift apart while every collective matches."""
