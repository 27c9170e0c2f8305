"""Compare a torch model and optimizer with their twins in JAX, and carry a run across.

Neither side needs to be built with optx.
"""

from optx.spec.errors import require

require("optx.parity", "torch", extra="torch")

from optx.parity.checking.check import check  # noqa: E402
from optx.parity.comparing.compare import compare  # noqa: E402
from optx.parity.conversion.checkpoints import load_checkpoint  # noqa: E402
from optx.parity.conversion.optax_recipe import recipe_from_optax  # noqa: E402
from optx.parity.conversion.state import to_optax, to_torch  # noqa: E402
from optx.parity.conversion.torch_recipe import recipe_from_torch  # noqa: E402
from optx.parity.conversion.weights import weights_to_flax, weights_to_torch  # noqa: E402
from optx.parity.pairing.matching import match  # noqa: E402
from optx.parity.report import Finding, Report  # noqa: E402

__all__ = [
    "Finding",
    "Report",
    "check",
    "compare",
    "load_checkpoint",
    "match",
    "recipe_from_optax",
    "recipe_from_torch",
    "to_optax",
    "to_torch",
    "weights_to_flax",
    "weights_to_torch",
]
