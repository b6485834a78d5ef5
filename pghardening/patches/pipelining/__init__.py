"""torch.distributed.pipelining."""
