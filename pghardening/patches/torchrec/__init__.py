"""TorchRec."""
