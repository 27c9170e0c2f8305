"""Compare two models and their losses on one batch, and find the places where they differ."""
