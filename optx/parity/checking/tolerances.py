"""The numbers that decide a verdict."""

import numpy as np

from optx.spec import contract
from optx.spec.algorithms.newton_schulz import NORM_GUARD

UPDATE = 1e-6
"""How far two updates of a tensor may be apart, relative to the larger one.

It is far above float64's noise, and far below any fault.
"""

NEGLIGIBLE = 1e-6
"""A gap below this share of the tensor's ordinary step is a note, however small its own step is.

A warm-up that starts from 1e-8 of the peak in place of 0 is such a gap.
"""

PARAMETER_ROUNDING = 4 * float(np.finfo(np.float64).eps)
"""torch's update is read from the parameter, so it is known to this share of the parameter."""

MUON_GUARD = 200 * NORM_GUARD
"""Divided by a matrix's gradient norm, what the guard on Muon's norm can change in its update.

Some add 1e-7 or 1e-8 to the norm and some take it as a floor. All of these are harmless.
"""

CLIPPING_EPSILON = 1e-6
"""What torch's `clip_grad_norm_` adds to the norm, and Optax's clipping does not."""

IN_FLOAT32 = contract.FLOAT32
"""`UPDATE`, for a chain with a part that cannot be made to run in float64."""

IN_16_BITS = 3 * contract.BFLOAT16
"""What rounding to 16 bits can do to one update. A smaller gap proves nothing either way."""

FROM_REAL_WEIGHTS = 1e-3
"""How far the sides may be apart in float64, as a share of the way that a tensor has come.

Its gradients may be near a clipping limit, where torch's 1e-6 shows.
"""

OWN_DTYPES = 0.03
"""The same in their own dtypes, if none has fewer than 32 bits. A sign may flip now and then."""

OWN_16_BIT_STATE = IN_16_BITS
"""The same if state or arithmetic has 16 bits: bfloat16 holds a β₁ of 0.9 as 0.898."""

OWN_16_BIT_PARAMETERS = 0.25
"""The same if parameters have 16 bits. A bfloat16 second moment is often a third off."""
