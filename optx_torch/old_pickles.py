"""Open the pickled optimizers of the releases in which the scheduler kept the count."""

import sys
from dataclasses import replace
from typing import Any

from optx_torch.clock import Clock
from optx_torch.groups import (
    VERSION,
    VERSION_KEY,
    Origin,
    algorithm_name,
    from_settings,
    settings_of,
)
from optx_torch.membership import Membership
from optx_torch.model import bare
from optx_torch.surroundings import Surroundings
from optx_torch.watch import ModelWatch


class Pace:
    """Pickles of the second release name this class, in the module `optx_torch.pace`."""

    step: int


sys.modules["optx_torch.pace"] = sys.modules[__name__]


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """What `RecipeOptimizer.__getstate__` gives now, from what it gave then."""
    members = Membership(old["recipe"], ModelWatch(None, None))
    (_fill_from_version_1 if "_tensors" in old else _fill_from_version_2)(members, old)
    # Muon took every tensor as one matrix, and these pickles do not say which are convolutions.
    tensors = members.watch.tensors
    for name, tensor in tensors.items():
        tensors[name] = replace(tensor, is_convolution=len(tensor.shape) > 2)
    for group in members.groups:
        group.pop("updates_done", None)
        group["algorithm"], group[VERSION_KEY] = algorithm_name(group), VERSION
        names = group["param_names"]
        origin = members.origins.get(names[0]) or Origin(-1, from_settings(group), None, {})
        rate = origin.rate or members.recipe.schedule
        settings = settings_of(group) | ({"lr": group["peak_lr"]} if rate.is_constant else {})
        members.origins |= dict.fromkeys(names, origin._replace(settings=settings))
    clock = Clock()
    clock.guess(max((int(own.get("step", 0)) for own in old["state"].values()), default=0))
    if "_pace" in old:
        clock.offer(old["_pace"].step or clock.updates)
    return {
        **{key: old[key] for key in ("defaults", "state", "recipe", "learning_rate")},
        "_members": members,
        "_clock": clock,
        "_keys": old.get("_keys", {}),
        "_applied": {},
        "_grad_norm": old.get("_grad_norm", old.get("grad_norm")),
        "_settings_from": "recipe" if old.get("_settings_from") == "recipe" else None,
        "_missing_gradients": "zero",
        "_surroundings": Surroundings(members),
    }


def _fill_from_version_1(members: Membership, old: dict[str, Any]) -> None:
    members.groups = old["param_groups"]
    for p, tensor in old["_tensors"].items():
        members.watch.keep(p, tensor)
    for tensor in filter(None, map(old["_tensors"].get, old["_frozen"])):
        (members.frozen if tensor.trainable else members.waiting).append(tensor.name)


def _fill_from_version_2(members: Membership, old: dict[str, Any]) -> None:
    watch = vars(old["_watch"])
    members.groups, members.joined = old["_groups"], old["_unfrozen"]
    members.waiting, members.frozen = watch["waiting"], watch["frozen"]
    members.watch.tensors, members.watch.places = watch["tensors"], watch["_places"]
    for group in members.groups:
        for name, p in zip(group["param_names"], group["params"], strict=True):
            members.watch.keep(p, watch["tensors"].get(name) or bare(name, p))
            members.origins[name] = old["_origins"][name]
