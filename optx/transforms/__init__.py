"""Carry out a recipe in JAX, as Optax transformations."""
