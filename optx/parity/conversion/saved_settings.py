"""Compare the settings that a checkpoint was saved with to those that the recipe has there."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optx.parity.adapters.torch_optimizers import GroupAdapter, TorchAdam
from optx.parity.adapters.torch_schedulers import visiting, with_our_own
from optx.parity.adapters.torch_state import Member
from optx.spec.algorithms import Muon, running
from optx.spec.errors import OptxError, listing
from optx_torch import RecipeOptimizer

_TOLERANCE = 1e-5
"""A scheduler may compute its rate in float32."""


def compare_settings(
    saved: Mapping[str, GroupAdapter],
    trained: Mapping[str, Member],
    optimizer: RecipeOptimizer,
    scheduler: Any,
    count: int,
) -> str:
    """Say which settings differ, with both values. Moments mean nothing under other βs: an error.

    A checkpoint holds the settings of the coming update or of the last, as its loop ordered things.
    """
    schedulers, readings = with_our_own(scheduler, [optimizer]), []
    with visiting(schedulers, count, optimizer.param_groups):
        readings.append({name: _settings(m.adapter) for name, m in trained.items()})
    # Most schedulers cannot go back.
    with suppress(OptxError), visiting(schedulers, max(count - 1, 0), optimizer.param_groups):
        readings.append({name: _settings(m.adapter) for name, m in trained.items()})

    changes: dict[str, list[str]] = {}
    for name, member in trained.items():
        theirs, ours = _settings(saved[name]), readings[0][name]
        if isinstance(saved[name], TorchAdam) and ours.get("decay_by") == "schedule":
            # A checkpoint of Composer's DecoupledAdamW looks like one of torch's AdamW.
            theirs = {key: x for key, x in theirs.items() if (key, x) != ("decay_by", "lr")}
        differing = [
            key
            for key in theirs.keys() & ours.keys()
            if not any(_same(theirs[key], reading[name].get(key)) for reading in readings)
        ]
        ranges = running.hypers(type(member.algorithm))
        if any(ranges.get(key) == "beta" for key in differing):
            raise OptxError(
                f"the checkpoint has {_betas(theirs, ranges)} for {name}, "
                f"and the recipe {_betas(ours, ranges)}"
            )
        for key in sorted(differing):
            old, new = _shown(theirs[key]), _shown(ours[key])
            text = f"{key} is {old} in the checkpoint and {new} in the recipe"
            changes.setdefault(text, []).append(name)
    return listing((f"{text} ({listing(names, 2)})" for text, names in changes.items()), 6)


def _settings(adapter: GroupAdapter) -> dict[str, Any]:
    algorithm = adapter.read_algorithm()
    settings = {f.name: getattr(algorithm, f.name) for f in dataclasses.fields(algorithm)}
    if isinstance(algorithm, Muon) and algorithm.form == "sum":
        settings["form"] = "torch"  # The same updates, and the momentum is converted.
    if not (decay := adapter.weight_decay()):
        settings.pop("decay_by", None)
    return settings | {"lr": adapter.rate(), "weight_decay": decay}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return bool(a == b)


def _shown(value: Any) -> str:
    return repr(float(f"{value:.6g}") if isinstance(value, float) else value)


def _betas(settings: Mapping[str, Any], ranges: Mapping[str, str]) -> str:
    betas = {key: settings[key] for key, within in ranges.items() if within == "beta"}
    if betas.keys() == {"b1", "b2"}:
        return f"betas={tuple(betas.values())}"
    return ", ".join(f"{key}={value}" for key, value in betas.items())
