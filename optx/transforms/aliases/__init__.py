"""Single algorithms with Optax's calling conventions."""
