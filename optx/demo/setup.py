"""The demo's text and recipes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from optx import presets, schedules
from optx.spec import checks
from optx.spec.algorithms import SOAP, AdamW, Algorithm, Muon, NorMuon, ScheduleFreeAdamW
from optx.spec.errors import OptxError
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import Name, Ndim

_MOST_BYTES = 32 << 20


def read_tokens(path: Path | None, least: int) -> NDArray[np.int32]:
    """The text's bytes, numbered from 0. The default text is Python's own reference manual."""
    if path is None:
        from pydoc_data.topics import topics

        raw = "\n".join(topics.values()).encode()
    else:
        try:
            with path.open("rb") as file:
                raw = file.read(_MOST_BYTES)
        except OSError as error:
            raise OptxError(f"{path}: {error.strerror}") from None
    if len(raw) < least or len(set(raw)) < 2:
        raise OptxError(
            f"{path}: the text needs {least} bytes or more, not all alike; it has {len(raw)}"
        )
    return np.unique(np.frombuffer(raw, np.uint8), return_inverse=True)[1].astype(np.int32)


def demo_recipe(preset: str, steps: int) -> Recipe:
    """Each preset, with its most distinctive algorithm and a rate that suits a short run."""
    warmup = steps // 10
    recipes = {
        "tinyworlds": lambda: presets.tinyworlds(
            learning_rate=0.01, n_updates=steps, optimizer="muon"
        ),
        "irodori": lambda: presets.irodori(
            learning_rate=0.01,
            lr_scheduler="wsd",
            warmup_steps=warmup,
            stable_steps=steps // 2,
            max_steps=steps,
        ),
        "echo": lambda: presets.echo(
            learning_rate=0.01, num_steps=steps, weight_decay=0.1, clip_by_global_norm=1.0
        ),
        "flasht5": lambda: presets.flasht5(
            learning_rate=0.05, max_steps=steps, warmup_steps=warmup, weight_decay=0.01
        ),
        "modernbert": lambda: presets.modernbert(
            optimizer={
                "name": "decoupled_stableadamw",
                "lr": 0.01,
                "betas": [0.9, 0.98],
                "eps": 1e-6,
                "weight_decay": 1e-4,
                "filter_bias_norm_wd": True,
            },
            scheduler={"name": "warmup_stable_decay", "t_warmup": "0.1dur", "t_decay": "0.3dur"},
            max_duration=f"{steps}ba",
        ),
        "blt": lambda: presets.blt(steps=steps, lr=0.01, warmup=warmup),
    }
    return recipes[checks.choice("preset", preset, recipes)]()


_MATRICES = Ndim(min=2) & ~Name("embedding")
RACE_ALGORITHMS: dict[str, tuple[Algorithm, float]] = {
    "adamw": (AdamW(b2=0.95), 0.01),
    "adamw-bfloat16": (AdamW(b2=0.95), 0.01),
    "muon": (Muon(adjust_lr="match_rms_adamw"), 0.02),
    "normuon": (NorMuon(adjust_lr="match_rms_adamw"), 0.02),
    "schedule-free": (ScheduleFreeAdamW(b2=0.95), 0.02),
    "soap": (SOAP(), 0.02),
}
"""The recipes that can race by name, each with its algorithm and its peak rate."""


def race_recipe(name: str, steps: int) -> Recipe:
    """The recipe for a name in `RACE_ALGORITHMS`, or else the one in the file of that name."""
    if name not in RACE_ALGORITHMS:
        if not Path(name).exists():
            raise checks.refuse(
                "--race", name, f"a recipe file or one of {', '.join(RACE_ALGORITHMS)}"
            )
        return Recipe.load(name)
    (algorithm, peak), warmup = RACE_ALGORITHMS[name], steps // 10
    groups = [Group(algorithm, weight_decay=0.1)]
    if algorithm.min_ndim:
        groups = [replace(groups[0], where=_MATRICES), Group(AdamW(b2=0.95))]
    rate = schedules.warmup_cosine(peak, total_steps=steps, warmup_steps=warmup)
    if name == "schedule-free":
        rate = schedules.linear(peak / (warmup + 1), peak, total_steps=max(warmup, 1))
    recipe = Recipe(groups, rate, decay=_MATRICES, clip_norm=1.0)
    if name.endswith("bfloat16"):
        return replace(recipe, stochastic_rounding=True, state_dtype="bfloat16")
    return recipe
