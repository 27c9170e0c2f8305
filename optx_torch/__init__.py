"""Carry out an optx recipe in PyTorch. Importing this loads no JAX."""

from optx.spec.errors import require

require("optx_torch", "torch", extra="torch")

from optx_torch.optimizer import RecipeOptimizer  # noqa: E402
from optx_torch.recipes import build, configure_optimizers, explain, metrics  # noqa: E402
from optx_torch.scheduler import RecipeScheduler  # noqa: E402

__all__ = [
    "RecipeOptimizer",
    "RecipeScheduler",
    "build",
    "configure_optimizers",
    "explain",
    "metrics",
]
