"""Comparing ranks through the job's store."""
