"""Stands in for torchcomms, whose NCCLX backend needs a GPU and a private build."""

from ._comms import new_comm

__all__ = ["new_comm"]
