"""One real `Optimizer` with an algorithm per parameter group."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from optx.spec import checks
from optx.spec.algorithms import Algorithm
from optx.spec.errors import OptxError, listing
from optx.spec.recipe import Recipe
from optx_torch import checkpoint
from optx_torch.groups import (
    UPDATES_KEY,
    VERSION_KEY,
    Origin,
    ParamGroup,
    from_settings,
    names_of,
    refuse_ignored_settings,
    version_of,
)
from optx_torch.membership import GroupedByRecipe
from optx_torch.model import Roles
from optx_torch.pace import Pace
from optx_torch.parallel import ranks
from optx_torch.state import ParameterState, States, Stored, conform, stored_slots
from optx_torch.step.bucketing import Members, make_buckets
from optx_torch.step.buckets import Bucket
from optx_torch.step.stepping import take_step
from optx_torch.watch import ModelWatch

SettingsFrom = Literal["checkpoint", "recipe"]


class RecipeOptimizer(GroupedByRecipe):
    """Carries out a recipe, clipping included. `optx_torch.build` makes it, and has the arguments.

    It reads its rates and settings from `param_groups`, so stock schedulers work on it.

    Attributes:
        recipe: The recipe it was built from.
        learning_rate: The rate that the last step applied, before any `lr_scale`.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        *,
        roles: Roles | None = None,
        settings_from: SettingsFrom = "checkpoint",
        norm_group: Any = None,
    ) -> None:
        checks.choice("settings_from", settings_from, ("checkpoint", "recipe"))
        super().__init__(recipe, model, roles, norm_group)
        self.state = States(self._template_of)
        self.learning_rate = 0.0
        self._grad_norm = torch.zeros(())
        self._settings_from = settings_from
        self._applied: list[tuple[Origin, float, dict[str, float]]] = []
        self._keys: dict[str, torch.Tensor] = {}
        """By name, the tensor under which `state` has a parameter. Sharding replaces tensors."""
        self._pace = Pace(rates=[group["lr"] for group in self._groups])
        self._on_load: Callable[[], None] | None = None
        """Set by a scheduler that was loaded first, whose rates must not be overwritten."""

    @property
    def grad_norm(self) -> torch.Tensor:
        """The last gradients' global norm before clipping, as a tensor on their device."""
        if self._has_flat_pieces and self._norm_group is None:
            warnings.warn("grad_norm covers only this process's flat pieces", stacklevel=2)
        return self._grad_norm

    @grad_norm.setter
    def grad_norm(self, norm: torch.Tensor) -> None:
        self._grad_norm = norm

    def metrics(self) -> dict[str, Any]:
        """The last step's figures for logging, under the names that `optx.metrics` gives them."""
        found: dict[str, Any] = {"learning_rate": self.learning_rate, "grad_norm": self.grad_norm}
        for origin, rate, values in self._applied:
            prefix = f"group{origin.position}/"
            found[prefix + "learning_rate"] = rate * self.recipe.groups[origin.position].lr_scale
            found |= {prefix + name: value for name, value in values.items()}
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also clears the gradients of `Frozen` parameters, which would otherwise pile up."""
        super().zero_grad(set_to_none)
        for p in self._watch.parameters(self._watch.frozen).values():
            p.grad = None

    # A step is a few fused calls already, and its Python step counts would recompile every time.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip the gradients and update the parameters that have one."""
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            raise OptxError(
                "optimizer.step() cannot be captured in a CUDA graph, since each replay would "
                "repeat this step's learning rate and count: capture only forward and backward"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._check_the_model()
            if isinstance(self.state, States):
                self.state.stop_borrowing()
            buckets = list(self._buckets())
            self._check_the_pace()
            norm = None
            if self._norm_group is not None:
                like = self._groups[0]["params"][0]
                norm = self._grad_norm = ranks.norm_over_stages(buckets, like, self._norm_group)
            if buckets:
                recipe = self.recipe
                self._grad_norm = take_step(buckets, recipe.clip_norm, recipe.clip_eps, norm)
                self.learning_rate = self._shared_rate()
        for bucket in buckets:
            for state in bucket.states:
                state["step"] = bucket.h.t
        self._on_load = None
        self._go_to(self._updates + 1)
        return loss

    def _buckets(self) -> Iterator[Bucket]:
        self._applied = []
        started = [g for g in self._groups if self._updates >= g.get("start_step", 0)]
        zeros = ranks.gradients_from_elsewhere(
            pair for group in started for pair in zip(names_of(group), group["params"], strict=True)
        )
        for group in self._groups:
            algorithm, origin = from_settings(group), self._origin(group)
            refuse_ignored_settings(group, algorithm)
            has_started = self._updates >= group.get("start_step", 0)
            if origin.position >= 0 and group["lr_scale"]:
                rate = float(group["lr"]) / group["lr_scale"] if has_started else 0.0
                values = {
                    n: group[n] if n in group else getattr(algorithm, n) for n in origin.curves
                }
                self._applied.append((origin, rate, values))
            if has_started:
                slots_of = functools.partial(self._stored, group, algorithm=algorithm)
                yield from make_buckets(group, algorithm, self._members(group, zeros), slots_of)

    def _members(self, group: ParamGroup, zeros: Mapping[torch.Tensor, torch.Tensor]) -> Members:
        names, params = names_of(group), group["params"]
        grads = [zeros.get(p, p.grad) for p in params] if zeros else [p.grad for p in params]
        states: list[Any] = list(map(self.state.get, params))
        indices = [index for index, g in enumerate(grads) if g is not None]
        # Only now, in case the model was moved, cast or sharded since.
        if fresh := [i for i in indices if not states[i] or not states[i].get("step")]:
            self._check_shapes(group, fresh)
        for index in fresh:
            name, p = names[index], params[index]
            states[index] = self.state[p] = self._stepped_state(name, p) or {"step": 0}
            self._keys[name] = p
        members = Members(names, params, grads, states, [p.shape for p in params])
        return members if len(indices) == len(params) else members.take(indices)

    def _stepped_state(self, name: str, p: torch.Tensor) -> ParameterState | None:
        """A parameter's state if it has taken a step, also under a tensor that `p` replaced."""
        if (old := self._keys.pop(name, p)) is not p and old in self.state:
            orphan = self.state.pop(old)
            if not self.state.get(p, {}).get("step"):
                self.state[p] = orphan
        if not self.state.get(p, {}).get("step"):
            return None
        self._keys[name] = p
        state: ParameterState = self.state[p]
        return state

    def _check_the_pace(self) -> None:
        if len(self._groups) >= len(self._pace.rates):  # DeepSpeed steps one group at a time.
            curves = [self._origin(group).rate or self.recipe.schedule for group in self._groups]
            self._pace.note_update([group["lr"] for group in self._groups], curves, self._updates)

    def _go_to(self, updates: int) -> None:
        """Note how many updates have been made, and prepare the next."""
        self._updates = updates
        for group in self._groups:
            if UPDATES_KEY in group:
                group[UPDATES_KEY] = updates
        self._follow(updates)

    def _stored(
        self, group: Mapping[str, Any], p: torch.Tensor, algorithm: Algorithm | None = None
    ) -> dict[str, Stored]:
        origin = self._origin(group)
        # A scheduled momentum needs its state even at a step where it is 0.
        if origin.curves.keys() - {"weight_decay"}:
            algorithm = origin.algorithm
        return stored_slots(self.recipe, algorithm or from_settings(group), p)

    def _template(self, group: ParamGroup, p: torch.Tensor) -> ParameterState:
        return {"step": 0, **{x.key: x.template(p) for x in self._stored(group, p).values()}}

    def _template_of(self, p: torch.Tensor) -> ParameterState:
        owners = (group for group in self._groups if any(p is other for other in group["params"]))
        return self._template(group, p) if (group := next(owners, None)) else {}

    def state_dict(self) -> dict[str, Any]:
        """torch's usual format, with names.

        Every parameter has state, so that a distributed checkpoint can be read into it. Before a
        parameter's first step that state takes no memory, unless it is sharded or used.
        """
        self._admit_the_unfrozen()
        stepped, templates, names = {}, {}, []
        for group in self._groups:
            group[VERSION_KEY] = version_of(group)
            names.append(group["param_names"])
            for name, p in zip(names_of(group), group["params"], strict=True):
                if state := self._stepped_state(name, p):
                    conform(name, p, state, self._stored(group, p))
                    stepped[p] = state
                else:
                    templates[p] = self._template(group, p)
            group["param_names"] = list(names_of(group))
        self.state.clear()
        self.state.update({p: stepped.get(p) or templates[p] for p in self._held_in_order()})
        try:
            return super().state_dict()
        finally:
            for p in templates:
                self.state.pop(p, None)
            for group, own in zip(self._groups, names, strict=False):
                group["param_names"] = own

    def _held_in_order(self) -> list[torch.Tensor]:
        return [p for group in self._groups for p in group["params"]]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state by parameter name. `settings_from` decides whose settings then hold.

        State that does not fit is refused, and the optimizer stays as it was.
        """
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        saved = checkpoint.by_name(state_dict, list(self._held()))
        keep_settings = self._settings_from == "recipe"
        with self._admitting(self._unfrozen_in(saved)):
            settings, states = checkpoint.fit(
                self._groups,
                saved,
                self._stored,
                keep_settings=keep_settings,
                kahan=self.recipe.kahan,
            )
        for group, restored in zip(self._groups, settings, strict=True):
            origin = self._origin(group)
            scheduled = {name if name in group else "betas" for name in origin.curves}
            checkpoint.warn_of_changes(group, restored, scheduled)
            if restored.get("lr_scale", group["lr_scale"]) != group["lr_scale"]:
                group["peak_lr"] = (origin.rate or self.recipe.schedule).peak * restored["lr_scale"]
            group.update(restored)
        if not isinstance(self.state, States):
            self.state = States(self._template_of)
        self.state.load(states)
        self._keys = {name: p for name, p in self._held().items() if p in states}
        counts = [group[UPDATES_KEY] for group, _ in saved.values() if UPDATES_KEY in group]
        updates = max(counts or [int(state["step"]) for _, state in saved.values() if state])
        if keep_settings and updates != self._updates:
            for group in self._groups:
                curve = self._origin(group).rate or self.recipe.schedule
                group["lr"] = curve(updates) * group["lr_scale"]
        self._go_to(updates)
        if self._on_load:
            self._on_load()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _unfrozen_in(self, saved: checkpoint.Saved) -> list[str]:
        """The parameters that the saved run had unfrozen, and that this one has not yet."""
        waiting = self._watch.parameters(self._watch.waiting)
        groups = {id(group): group for group, _ in saved.values()}.values()
        listed = {name for group in groups for name in group.get("param_names", ())}
        if lost := [name for name in waiting if name in listed and name not in saved]:
            raise OptxError(
                f"the checkpoint trains {listing(lost)}, but their state was not read: a "
                "distributed checkpoint reads only what requires gradients, so unfreeze them first"
            )
        return [name for name in waiting if name in saved]

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("recipe", "learning_rate", *_private_state())}
        return {"defaults": self.defaults, "state": self.state, "_groups": self._groups, **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_tensors" in state:
            state["_watch"] = ModelWatch.of_version_1(state.pop("_tensors"), state.pop("_frozen"))
            state["_groups"] = state.pop("param_groups")
            state["_grad_norm"] = state.pop("grad_norm")
        super().__setstate__(_private_state() | state)
        self.state = States(self._template_of)
        self.state.update(state["state"])


def _private_state() -> dict[str, Any]:
    """What a pickle holds besides torch's own fields, with the values for one that lacks it."""
    return {
        "_watch": None,
        "_grad_norm": None,
        "_origins": {},
        "_unfrozen": set(),
        "_updates": 0,
        "_applied": [],
        "_keys": {},
        "_settings_from": "checkpoint",
        "_norm_group": None,
        "_other_stages": [],
        "_has_flat_pieces": False,
        "_pace": Pace(),
        "_on_load": None,
    }
