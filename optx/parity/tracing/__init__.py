"""Flatten a traced JAX function, and widen it to float64."""
