"""Run a torch optimizer beside an Optax chain, and give a verdict."""
