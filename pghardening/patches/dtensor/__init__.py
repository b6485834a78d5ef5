"""torch.distributed.tensor."""
