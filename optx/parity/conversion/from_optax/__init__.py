"""Read an Optax chain, as a black box, into a recipe."""
