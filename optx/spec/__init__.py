"""A training set-up as plain data. Nothing here imports a framework."""
