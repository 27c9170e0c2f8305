"""Work out which torch tensor is which Flax leaf."""
