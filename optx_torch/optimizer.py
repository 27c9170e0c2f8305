"""One real `Optimizer` with an algorithm per parameter group."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optx.spec import checks, review
from optx.spec.algorithms import SGD, Algorithm, Settings, reach, running
from optx.spec.errors import OptxError, listing
from optx.spec.plan import Entry, assign
from optx.spec.recipe import Recipe, scheduled_settings, try_out
from optx.spec.schedule import Schedule
from optx_torch import checkpoint, shards
from optx_torch.buckets import GRADIENT, PARAMETER, Bucket
from optx_torch.groups import UPDATES_KEY, Origin, follow, from_settings, to_settings
from optx_torch.model import Roles, bare, describe_for_rules
from optx_torch.state import Stored, stored_slots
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
        self.recipe = try_out(recipe)
        self.learning_rate = 0.0
        self.grad_norm = torch.zeros(())
        self._tensors = describe_for_rules(model, roles)
        self._frozen: list[torch.Tensor] = []
        self._origins: dict[str, Origin] = {}
        """By the name of each group's first parameter."""
        self._updates = 0
        self._applied: list[tuple[Origin, float, dict[str, float]]] = []
        entries = assign(recipe, list(self._tensors.values()))
        review.warn_of_float16_state(recipe)
        review.warn_of_surprises(recipe, entries)
        groups = self._sort_into_groups(zip(self._tensors, entries, strict=True), {})
        if not groups:
            raise OptxError("the model has no parameter that the recipe trains")
        defaults: dict[str, Any] = {"lr": recipe.schedule.peak}
        # Schedulers that cycle momentum look here.
        if all("betas" in group for group in groups):
            defaults["betas"] = groups[0]["betas"]
        elif all(isinstance(from_settings(group), SGD) for group in groups):
            defaults["momentum"] = groups[0]["momentum"]
        super().__init__(groups, defaults)

    def _sort_into_groups(
        self, entries: Iterable[tuple[torch.Tensor, Entry]], overrides: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        groups: dict[tuple[int, bool, float], dict[str, Any]] = {}
        for p, entry in entries:
            if entry.group is None or not entry.is_trained:
                self._frozen.append(p)
                continue
            decays = bool(overrides.get("weight_decay", entry.weight_decay))
            key = (entry.group, not decays, entry.lr_scale)
            if key not in groups:
                groups[key] = {"params": [], **self._settings(entry, entry.group, overrides)}
            groups[key]["params"].append((entry.name, p))
        return [groups[key] for key in sorted(groups)]

    def _settings(self, entry: Entry, index: int, overrides: Mapping[str, Any]) -> dict[str, Any]:
        peak = (entry.schedule or self.recipe.schedule).peak
        scale = overrides.get("lr_scale", entry.lr_scale)
        if "lr" in overrides and peak:
            scale = checks.non_negative("lr", overrides["lr"]) / peak
        fixed = {*overrides, *(("b1", "b2") if "betas" in overrides else ())}
        if not isinstance(entry.weight_decay, Schedule):
            fixed.add("weight_decay")
        curves = scheduled_settings(self.recipe.groups[index])
        curves = {name: curve for name, curve in curves.items() if name not in fixed}
        self._origins[entry.name] = Origin(index, entry.algorithm, entry.schedule, curves)
        newer = {"start_step": entry.start_step, "cautious_decay": entry.cautious_decay}
        settings = {
            **to_settings(entry.algorithm),
            "weight_decay": entry.weight_decay,
            **{key: value for key, value in newer.items() if value},
            **overrides,
            "lr": peak * scale,
            "initial_lr": peak * scale,
            "peak_lr": peak * scale,
            "lr_scale": checks.non_negative("lr_scale", scale),
        }
        if curves or entry.schedule or settings.get("start_step"):
            settings[UPDATES_KEY] = self._updates
        follow(settings, curves, self._updates)
        checks.non_negative("weight_decay", settings["weight_decay"])
        from_settings(settings)
        return settings | {checkpoint.VERSION_KEY: checkpoint.version_of(settings)}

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
                own = self._origin(group).rate
                group["lr"] = (own(self._updates) if own else self._shared_rate()) * group[
                    "lr_scale"
                ]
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
        return list(
            zip(
                tensors,
                assign(optional, list(tensors.values()), list(self._tensors.values())),
                strict=True,
            )
        )

    def _origin(self, group: Mapping[str, Any]) -> Origin:
        first = group["param_names"][0] if "param_names" in group else group["params"][0][0]
        return self._origins.get(first) or Origin(-1, from_settings(group), None, {})

    def _shared_rate(self) -> float:
        """The recipe's own curve, as the groups that follow it have it."""
        for group in self.param_groups:
            if group["lr_scale"] and not self._origin(group).rate:
                return float(group["lr"]) / float(group["lr_scale"])
        return self.recipe.schedule(self._updates)

    def _scheduled_keys(self, group: Mapping[str, Any]) -> set[str]:
        return {name if name in group else "betas" for name in self._origin(group).curves}

    def _follow(self, step: int) -> None:
        """Set the scheduled settings, other than the rates, for update number `step`."""
        for group in self.param_groups:
            if UPDATES_KEY in group:
                follow(group, self._origin(group).curves, step)

    def _go_to(self, updates: int) -> None:
        """Note how many updates have been made, and prepare the next."""
        self._updates = updates
        for group in self.param_groups:
            if UPDATES_KEY in group:
                group[UPDATES_KEY] = updates
        self._follow(updates)

    def metrics(self) -> dict[str, Any]:
        """The last step's figures for logging, under the names that `optx.metrics` gives them."""
        found: dict[str, Any] = {"learning_rate": self.learning_rate, "grad_norm": self.grad_norm}
        for origin, rate, values in self._applied:
            prefix = f"group{origin.position}/"
            found[prefix + "learning_rate"] = rate * self.recipe.groups[origin.position].lr_scale
            found |= {prefix + name: value for name, value in values.items()}
        return found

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
            self._applied = []
            buckets: list[Bucket] = []
            for group in self.param_groups:
                algorithm, origin = from_settings(group), self._origin(group)
                started = self._updates >= group.get("start_step", 0)
                if origin.position >= 0 and group["lr_scale"]:
                    rate = float(group["lr"]) / group["lr_scale"] if started else 0.0
                    values = {
                        n: group[n] if n in group else getattr(algorithm, n) for n in origin.curves
                    }
                    self._applied.append((origin, rate, values))
                if started:
                    buckets += self._buckets(group, algorithm)
            if buckets:
                self.grad_norm = take_step(buckets, self.recipe.clip_norm, self.recipe.clip_eps)
                self.learning_rate = self._shared_rate()
        for bucket in buckets:
            for p in bucket.params:
                self.state[p]["step"] = bucket.h.t
        self._go_to(self._updates + 1)
        return loss

    def _buckets(self, group: dict[str, Any], algorithm: Algorithm) -> Iterable[Bucket]:
        members: dict[tuple[Any, ...], tuple[list[Any], list[Any], list[Any]]] = {}
        is_generic, by_shape = reach(algorithm) == "anything", reach(algorithm) != "elements"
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
                getattr(next(reversed(state.values())), "dtype", None),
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
            slots = {}
            for slot, stored in self._stored(group, params[0], algorithm).items():
                if stored.key not in states[0] and slot != running.RESIDUE:
                    # An edited setting may call for new state, as SGD's momentum does.
                    for p, state in zip(params, states, strict=True):
                        state[stored.key] = stored.fresh(p)
                if stored.key in states[0]:
                    slots[slot] = [state[stored.key] for state in states]
            if split is not None and not is_generic:
                grads = list(map(shards.local, grads, params))
                slots = {n: list(map(shards.local, xs, params)) for n, xs in slots.items()}
            own = params if split is None or is_generic else list(map(shards.local, params, params))
            h = _settings_in_force(group, algorithm, done + 1)
            yield Bucket(algorithm, h, split, params, {PARAMETER: own, GRADIENT: grads, **slots})

    def _stored(
        self, group: Mapping[str, Any], p: torch.Tensor, algorithm: Algorithm | None = None
    ) -> dict[str, Stored]:
        origin = self._origin(group)
        # A scheduled momentum needs its state even at a step where it is 0.
        if origin.curves.keys() - {"weight_decay"}:
            algorithm = origin.algorithm
        return stored_slots(self.recipe, algorithm or from_settings(group), p)

    def _fresh_state(self, group: dict[str, Any], p: torch.Tensor) -> dict[str, Any]:
        return {"step": 0, **{x.key: x.fresh(p) for x in self._stored(group, p).values()}}

    def state_dict(self) -> dict[str, Any]:
        """torch's usual format, with names. Every parameter has state, even before a step."""
        states = {
            p: self.state[p] if self.state[p].get("step") else self._fresh_state(group, p)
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
        settings, states = checkpoint.fit(
            self.param_groups, state_dict, self._stored, self._scheduled_keys
        )
        for group, restored in zip(self.param_groups, settings, strict=True):
            group.update(restored)
        self.state.clear()
        self.state.update(states)
        counts = [group[UPDATES_KEY] for group in settings if UPDATES_KEY in group]
        self._go_to(max(counts or [state["step"] for state in states.values()]))
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        own = ("recipe", "learning_rate", "grad_norm", "_tensors", "_frozen")
        newer = ("_origins", "_updates", "_applied")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own + newer}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_origins": {}, "_updates": 0, "_applied": []} | state)


def _settings_in_force(group: Mapping[str, Any], algorithm: Algorithm, t: int) -> Settings:
    rate = checks.non_negative("lr", float(group["lr"]))
    decay = group["weight_decay"]
    if algorithm.decays_by_schedule:
        decay = decay / group["peak_lr"] if group["peak_lr"] else 0.0
    cautious = group.get("cautious_decay", False)
    return running.settings_on_host(algorithm, t, rate, float(decay), cautious)
