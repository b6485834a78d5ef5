"""Steps that are slow, or that spoil the weights."""
