"""Follows the job's training steps, once for all patches.

`recorder.py` gives a record of each optimizer step, and `timing.py` its times. `models.py` gives the records of a model
whose replicas are compared. `passes.py` and `optimizers.py` tell of the moments within a step, for those two and for a
patch that must act right then.
"""
