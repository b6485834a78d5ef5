"""A small program for each patch, which triggers its fault. Only `pghardening verify` loads these, never a job."""
