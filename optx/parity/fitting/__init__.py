"""Find the algorithm and the settings that reproduce a black box's updates, on NumPy alone."""
