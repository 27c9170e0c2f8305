"""Find the algorithm and the settings that reproduce an optimizer's updates, on NumPy alone."""
