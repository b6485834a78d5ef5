"""torchcomms."""
