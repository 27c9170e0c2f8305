"""One optimizer recipe, the same training run in JAX and in PyTorch, and proof of it."""

import importlib
from typing import TYPE_CHECKING, Any

from optx import presets, schedules
from optx.spec.algorithms import (
    SGD,
    SOAP,
    Adafactor,
    AdamW,
    AdamWScale,
    AdEMAMix,
    AlgoPerfNAdamW,
    Algorithm,
    Frozen,
    Lamb,
    Lion,
    Muon,
    NorMuon,
    Ops,
    RMSprop,
    ScheduleFreeAdamW,
    Settings,
    Slot,
    StableAdamW,
    hyper,
    register,
)
from optx.spec.errors import OptxError
from optx.spec.fan_in import FanIn
from optx.spec.layout import Layout
from optx.spec.plan import Plan
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import Everything, Key, Name, Ndim, Selector

if TYPE_CHECKING:
    from optx import parity as parity
    from optx.transforms.alias import (
        adafactor,
        adam,
        adamw,
        adamw_scale,
        ademamix,
        lamb,
        lion,
        muon,
        nadamw,
        normuon,
        rmsprop,
        scale_by,
        schedule_free_adamw,
        sgd,
        soap,
        stable_adamw,
    )
    from optx.transforms.clipping import clip_grad_norm
    from optx.transforms.engine import build, eval_params, explain
    from optx.transforms.masks import wd_mask
    from optx.transforms.migration import migrate_state
    from optx.transforms.rounding import kahan
    from optx.transforms.state import (
        ExtendedRecipeState,
        GroupMetricsState,
        KahanState,
        RecipeState,
        metrics,
    )

__version__ = "0.1.0"

# `parity` is left out so that `from optx import *` works without torch.
__all__ = [
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adafactor",
    "AdamW",
    "AdamWScale",
    "AlgoPerfNAdamW",
    "Algorithm",
    "Everything",
    "ExtendedRecipeState",
    "FanIn",
    "Frozen",
    "Group",
    "GroupMetricsState",
    "KahanState",
    "Key",
    "Lamb",
    "Layout",
    "Lion",
    "Muon",
    "Name",
    "Ndim",
    "NorMuon",
    "Ops",
    "OptxError",
    "Plan",
    "RMSprop",
    "Recipe",
    "RecipeState",
    "ScheduleFreeAdamW",
    "Selector",
    "Settings",
    "Slot",
    "StableAdamW",
    "adafactor",
    "adam",
    "adamw",
    "adamw_scale",
    "ademamix",
    "build",
    "clip_grad_norm",
    "eval_params",
    "explain",
    "hyper",
    "kahan",
    "lamb",
    "lion",
    "metrics",
    "migrate_state",
    "muon",
    "nadamw",
    "normuon",
    "presets",
    "register",
    "rmsprop",
    "scale_by",
    "schedule_free_adamw",
    "schedules",
    "sgd",
    "soap",
    "stable_adamw",
    "wd_mask",
]

# These load JAX, so they load on first use: `optx_torch` and the command line import this module.
_JAX_MODULES = {
    "alias": (
        *("adafactor", "adam", "adamw", "adamw_scale", "ademamix", "lamb", "lion", "muon"),
        *("nadamw", "normuon", "rmsprop", "scale_by", "schedule_free_adamw", "sgd", "soap"),
        "stable_adamw",
    ),
    "clipping": ("clip_grad_norm",),
    "engine": ("build", "eval_params", "explain"),
    "masks": ("wd_mask",),
    "migration": ("migrate_state",),
    "rounding": ("kahan",),
    "state": ("ExtendedRecipeState", "GroupMetricsState", "KahanState", "RecipeState", "metrics"),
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
