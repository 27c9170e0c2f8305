"""One optimizer recipe, the same training run in JAX and in PyTorch, and proof of it."""

import importlib
from typing import TYPE_CHECKING, Any

from optx import presets, schedules
from optx.spec.algorithms import AdamW, AdamWScale, Frozen, Muon, StableAdamW
from optx.spec.errors import OptxError
from optx.spec.layout import Layout
from optx.spec.plan import Plan
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import Everything, Key, Name, Ndim, Selector

if TYPE_CHECKING:
    from optx import parity as parity
    from optx.transforms.aliases import adamw, adamw_scale, muon, stable_adamw
    from optx.transforms.clipping import clip_grad_norm
    from optx.transforms.masks import wd_mask
    from optx.transforms.recipes import build, explain
    from optx.transforms.state import RecipeState, metrics

__version__ = "0.1.0"

# `parity` is left out so that `from optx import *` works without torch.
__all__ = [
    "AdamW",
    "AdamWScale",
    "Everything",
    "Frozen",
    "Group",
    "Key",
    "Layout",
    "Muon",
    "Name",
    "Ndim",
    "OptxError",
    "Plan",
    "Recipe",
    "RecipeState",
    "Selector",
    "StableAdamW",
    "adamw",
    "adamw_scale",
    "build",
    "clip_grad_norm",
    "explain",
    "metrics",
    "muon",
    "presets",
    "schedules",
    "stable_adamw",
    "wd_mask",
]

# These load JAX, so they load on first use: `optx_torch` and the command line import this module.
_JAX_MODULES = {
    "aliases": ("adamw", "adamw_scale", "muon", "stable_adamw"),
    "clipping": ("clip_grad_norm",),
    "masks": ("wd_mask",),
    "recipes": ("build", "explain"),
    "state": ("RecipeState", "metrics"),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "parity":
            return importlib.import_module("optx.parity")
        for module, names in _JAX_MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"optx.transforms.{module}"), name)
        raise AttributeError(f"module 'optx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
