import os


def new_comm(backend, device=None, name=None):
    """Returns the setting that NCCLX would start with."""
    return os.environ.get("NCCL_COLLTRACE")
