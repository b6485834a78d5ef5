"""Mistakes in the set-up of a job, which then trains the wrong model without a word."""
