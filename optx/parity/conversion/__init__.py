"""Carry weights, state, recipes and checkpoints from one framework to the other."""
