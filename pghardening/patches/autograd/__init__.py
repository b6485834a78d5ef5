"""Gradients that go through collectives: torch.distributed.nn.functional and FSDP2."""
