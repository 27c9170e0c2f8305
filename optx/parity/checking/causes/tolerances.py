"""How closely a cause must fit. These decide what a difference is called, never the verdict."""

FITTED = 10
"""A quantity that comes out of a fit gets this many times an update's tolerance."""
MUON = 3e-3
"""Muon's updates and rates, which the guard on its norm blurs."""
SAME_SETTING = 1e-4
"""Two fitted values that are this close were written as the same number."""
SAME_CURVE = 1e-3
"""Two curves that are this close have the same shape."""
NO_DECAY = 1e-15
"""A share of the parameter that is float64's rounding, and no decay."""
EXACT_DECAY = 1e-5
"""A decay that comes out of a fit without noise."""
NOISE = 30
"""A fitted decay may be off by this many times the error that its fit left."""
