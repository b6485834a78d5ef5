"""torch.distributed.checkpoint and its state_dict helpers."""
