"""A small program for each patch, which meets its fault. Only `pghardening verify` loads these, never a job."""
