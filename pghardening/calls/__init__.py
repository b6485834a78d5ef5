"""What one rank knows of its own calls to torch.distributed."""
