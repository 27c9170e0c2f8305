"""One real `Optimizer` with an algorithm per parameter group."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optx.spec import checks
from optx.spec.algorithms import Adam, Algorithm, Step
from optx.spec.errors import OptxError, listing
from optx.spec.plan import Entry, assign
from optx.spec.recipe import Recipe, state_slots
from optx_torch import checkpoint, shards
from optx_torch.buckets import Bucket
from optx_torch.groups import STATE_KEYS, from_settings, to_settings
from optx_torch.model import Roles, bare, describe, dtype_name
from optx_torch.stepping import take_step


class RecipeOptimizer(torch.optim.Optimizer):
    """Carries out a recipe, clipping included. `optx_torch.build` makes it.

    It reads its rates and settings from `param_groups`, so stock schedulers work on it.

    Attributes:
        recipe: The recipe it was built from.
        learning_rate: The rate that the last step applied, before any `lr_scale`.
        grad_norm: The last gradients' global norm before clipping, as a tensor on their device.
    """

    def __init__(self, recipe: Recipe, model: nn.Module, *, roles: Roles | None = None) -> None:
        self.recipe = recipe
        self.learning_rate = 0.0
        self.grad_norm = torch.zeros(())
        self._tensors = describe(model, roles)
        self._frozen: list[torch.Tensor] = []
        entries = assign(recipe, list(self._tensors.values()))
        groups = self._sort_into_groups(zip(self._tensors, entries, strict=True), {})
        if not groups:
            raise OptxError("the model has no parameter that the recipe trains")
        defaults: dict[str, Any] = {"lr": recipe.schedule.peak}
        if all(isinstance(from_settings(group), Adam) for group in groups):
            defaults["betas"] = groups[0]["betas"]  # Schedulers that cycle momentum look here.
        super().__init__(groups, defaults)

    def _sort_into_groups(
        self, entries: Iterable[tuple[torch.Tensor, Entry]], overrides: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        groups: dict[tuple[int, float], dict[str, Any]] = {}
        for p, entry in entries:
            if entry.group is None or not entry.algorithm.slots:
                self._frozen.append(p)
                continue
            key = (entry.group, -overrides.get("weight_decay", entry.weight_decay))
            if key not in groups:
                groups[key] = {"params": [], **self._settings(entry, overrides)}
            groups[key]["params"].append((entry.name, p))
        return [groups[key] for key in sorted(groups)]

    def _settings(self, entry: Entry, overrides: Mapping[str, Any]) -> dict[str, Any]:
        peak, scale = self.recipe.schedule.peak, overrides.get("lr_scale", entry.lr_scale)
        if "lr" in overrides and peak:
            scale = checks.non_negative("lr", overrides["lr"]) / peak
        settings = {
            **to_settings(entry.algorithm),
            "weight_decay": entry.weight_decay,
            **overrides,
            "lr": peak * scale,
            "initial_lr": peak * scale,
            "peak_lr": peak * scale,
            "lr_scale": checks.non_negative("lr_scale", scale),
            checkpoint.VERSION_KEY: checkpoint.VERSION,
        }
        checks.non_negative("weight_decay", settings["weight_decay"])
        from_settings(settings)
        return settings

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, such as ones that were frozen until now.

        The recipe decides their algorithm and decay, so they may become several groups. The
        group's own settings win; its `lr` is its peak. Give parameters from outside the model as
        `(name, parameter)` pairs, so that rules can read their names.
        """
        if checkpoint.VERSION_KEY in param_group:
            groups = [param_group]
        else:
            overrides = {key: value for key, value in param_group.items() if key != "params"}
            groups = self._sort_into_groups(self._entries(param_group["params"]), overrides)
            for group in groups:
                group["lr"] = self._shared_rate() * group["lr_scale"]
        for group in groups:
            super().add_param_group(group)
            # With empty state, torch.distributed.checkpoint would take a step to create some.
            self.state.update({p: {"step": 0} for p in group["params"]})

    def _entries(self, params: Any) -> list[tuple[torch.Tensor, Entry]]:
        tensors = {}
        taken = {name for group in self.param_groups for name in group["param_names"]}
        for index, item in enumerate([params] if isinstance(params, torch.Tensor) else params):
            name, p = item if isinstance(item, tuple) else (f"added.{len(taken) + index}", item)
            tensors[p] = replace(self._tensors.get(p) or bare(name, p), trainable=True)
        if again := [t.name for p, t in tensors.items() if p in self.state or t.name in taken]:
            raise OptxError(f"the optimizer already has {listing(again)}")
        optional = replace(
            self.recipe, groups=[replace(g, required=False) for g in self.recipe.groups]
        )
        return list(zip(tensors, assign(optional, list(tensors.values())), strict=True))

    def _shared_rate(self) -> float:
        scaled = (g for g in self.param_groups if g["lr_scale"])
        return next((float(g["lr"]) / float(g["lr_scale"]) for g in scaled), 0.0)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also clears the gradients of `Frozen` parameters, which would otherwise pile up."""
        super().zero_grad(set_to_none)
        for p in self._frozen:
            if p not in self.state:
                p.grad = None

    # A step is a few fused calls already, and its Python step counts would recompile every time.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip the gradients and update the parameters that have one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            buckets = [bucket for group in self.param_groups for bucket in self._buckets(group)]
            if buckets:
                self.grad_norm = take_step(buckets, self.recipe.clip_norm, self.recipe.clip_eps)
                self.learning_rate = self._shared_rate()
        for bucket in buckets:
            for p in bucket.params:
                self.state[p]["step"] = bucket.count
        return loss

    def _buckets(self, group: dict[str, Any]) -> Iterable[Bucket]:
        algorithm = from_settings(group)
        members: dict[tuple[Any, ...], tuple[list[Any], list[Any], list[Any]]] = {}
        first, by_shape = STATE_KEYS[algorithm.slots[0]], algorithm.sees != "elements"
        for name, p in zip(group["param_names"], group["params"], strict=True):
            if (g := p.grad) is None:
                continue
            if g.layout is not torch.strided or g.is_complex():
                kind = "complex" if g.is_complex() else f"sparse ({g.layout})"
                raise OptxError(f"the gradient of {name} must be dense and real, got a {kind} one")
            state = self.state[p]
            if not state.get("step"):  # Only now, in case the model was moved or cast since.
                state = self.state[p] = self._fresh_state(group, p)
            key = (
                state["step"],
                p.device,
                p.dtype,
                g.dtype,
                state[first].dtype,
                len(state),
                p.shape if by_shape else None,
                shards.split_of(p),
            )
            if key not in members:
                members[key] = ([], [], [])
            params, grads, states = members[key]
            params.append(p)
            grads.append(g)
            states.append(state)
        for (done, *_, split), (params, grads, states) in members.items():
            arrays = {"p": params, "g": grads}
            for slot, stored in STATE_KEYS.items():
                if stored in states[0]:
                    arrays[slot] = [state[stored] for state in states]
            if split is not None:
                arrays = {name: list(map(shards.local, xs, params)) for name, xs in arrays.items()}
            yield Bucket(
                algorithm, _scalars(group, algorithm, done + 1), done + 1, split, params, arrays
            )

    def _wanted(self, group: dict[str, Any], p: torch.Tensor) -> dict[str, torch.dtype]:
        slots = state_slots(self.recipe, from_settings(group), dtype_name(p.dtype))
        return {STATE_KEYS[slot]: getattr(torch, dtype) for slot, dtype in slots.items()}

    def _fresh_state(self, group: dict[str, Any], p: torch.Tensor) -> dict[str, Any]:
        wanted = self._wanted(group, p)
        return {
            "step": 0,
            **{key: torch.zeros_like(p, dtype=dtype) for key, dtype in wanted.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        """torch's usual format, with names. Every parameter has state, even before a step."""
        states = {
            p: self.state[p] if len(self.state[p]) > 1 else self._fresh_state(group, p)
            for group in self.param_groups
            for p in group["params"]
        }
        self.state.clear()  # accelerate swaps the groups' parameters when it shards a model.
        self.state.update(states)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state by parameter name, in its own dtype, with its groups' saved settings.

        State that does not fit is refused, and the optimizer stays as it was.
        """
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        settings, states = checkpoint.fit(self.param_groups, state_dict, self._wanted)
        for group, restored in zip(self.param_groups, settings, strict=True):
            group.update(restored)
        self.state.clear()
        self.state.update(states)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        own = ("recipe", "learning_rate", "grad_norm", "_tensors", "_frozen")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}


def _scalars(group: Mapping[str, Any], algorithm: Algorithm, t: int) -> Step:
    rate = checks.non_negative("lr", float(group["lr"]))
    decay = group["weight_decay"]
    if algorithm.decays_by_schedule:
        decay = decay / group["peak_lr"] if group["peak_lr"] else 0.0
    return Step(rate, decay, *algorithm.corrections(math, t))
