"""The half of `RecipeOptimizer` that decides which parameters it has, and in which groups."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optx.spec import review
from optx.spec.algorithms import SGD
from optx.spec.errors import OptxError, listing
from optx.spec.plan import Entry, assign, decide
from optx.spec.recipe import Recipe, try_out
from optx.spec.tensors import Tensor
from optx_torch.groups import (
    UPDATES_KEY,
    VERSION_KEY,
    Origin,
    ParamGroup,
    follow,
    from_settings,
    is_flattened,
    names_of,
    sort_into_groups,
)
from optx_torch.model import Roles, bare
from optx_torch.parallel import flattened, ranks
from optx_torch.watch import ModelWatch

Decisions = list[tuple[torch.Tensor, Entry]]


class GroupedByRecipe(torch.optim.Optimizer):
    """Sorts a model's parameters into groups, and keeps that true while the model changes."""

    def __init__(
        self, recipe: Recipe, model: nn.Module, roles: Roles | None, norm_group: Any
    ) -> None:
        self.recipe = try_out(recipe)
        self._norm_group = ranks.process_group(norm_group)
        self._watch = ModelWatch(model, roles)
        self._origins: dict[str, Origin] = {}
        """By the name of each parameter that has ever been in a group."""
        self._unfrozen: set[str] = set()
        self._updates = 0
        described = self._tensors
        self._has_flat_pieces = flattened.check_fsdp1(recipe, model, described, roles)
        if self._has_flat_pieces and self._norm_group is None:
            flattened.refuse_clipping("FSDP1", recipe)
        self._other_stages: list[Tensor] = []
        if recipe.layer_decay and self._norm_group is not None:
            self._other_stages = ranks.other_stages(list(described.values()), self._norm_group)
        entries = assign(recipe, list(described.values()), self._other_stages)
        review.warn_of_float16_state(recipe)
        review.warn_of_surprises(recipe, entries)
        groups = self._sort(list(zip(described, entries, strict=True)), {})
        if not groups:
            raise OptxError("the model has no parameter that the recipe trains")
        defaults: dict[str, Any] = {"lr": recipe.schedule.peak}
        # Schedulers that cycle momentum look here.
        if all("betas" in group for group in groups):
            defaults["betas"] = groups[0]["betas"]
        elif all(isinstance(from_settings(group), SGD) for group in groups):
            defaults["momentum"] = groups[0]["momentum"]
        super().__init__(groups, defaults)
        self._watch.waiting = [entry.name for entry in entries if entry.group is None]

    @property
    def param_groups(self) -> list[ParamGroup]:
        """A parameter that is unfrozen is here by the time `GradScaler` looks for its gradient."""
        waiting = self._watch.parameters(self._watch.waiting).values()
        if any(p.requires_grad and p.grad is not None for p in waiting):
            self._admit_the_unfrozen()
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        self._groups = groups

    @property
    def _tensors(self) -> dict[torch.Tensor, Tensor]:
        """The model's parameters, as rules saw them when the optimizer was built."""
        tensors = self._watch.tensors
        return {p: tensors[name] for name, p in self._watch.parameters(tensors).items()}

    def _held(self) -> dict[str, torch.Tensor]:
        pairs = (zip(names_of(group), group["params"], strict=True) for group in self._groups)
        return {name: p for members in pairs for name, p in members}

    def _origin(self, group: Mapping[str, Any]) -> Origin:
        known = self._origins.get(group["param_names"][0]) if group["param_names"] else None
        return known or Origin(-1, from_settings(group), None, {})

    def _shared_rate(self) -> float:
        """The recipe's own curve, as the groups that follow it have it."""
        for group in self._groups:
            if group["lr_scale"] and not self._origin(group).rate:
                return float(group["lr"]) / float(group["lr_scale"])
        return self.recipe.schedule(self._updates)

    def _follow(self, step: int) -> None:
        """Set the scheduled settings, other than the rates, for update number `step`."""
        for group in self._groups:
            if UPDATES_KEY in group:
                follow(group, self._origin(group).curves, step)

    def _sort(self, decisions: Decisions, overrides: Mapping[str, Any]) -> list[ParamGroup]:
        groups = sort_into_groups(self.recipe, decisions, overrides, self._updates)
        for group, origin in groups:
            self._origins |= dict.fromkeys(group["param_names"], origin)
        for p, entry in decisions:
            self._watch.keep(entry.name, p)
            if entry.group is not None and not entry.is_trained:
                self._watch.frozen.append(entry.name)
        return [group for group, _ in groups]

    def _decide(self, tensors: Mapping[torch.Tensor, Tensor]) -> Decisions:
        """For parameters that join later."""
        groups = [replace(group, required=False) for group in self.recipe.groups]
        trainable = [replace(tensor, trainable=True) for tensor in tensors.values()]
        others = [*self._watch.tensors.values(), *self._other_stages]
        entries = assign(replace(self.recipe, groups=groups), trainable, others)
        return list(zip(tensors, entries, strict=True))

    def _join(self, decisions: Decisions, overrides: Mapping[str, Any], *, merge: bool) -> None:
        """With `merge` they join the groups of their like, so that stock schedulers go on."""
        groups = self._sort(decisions, overrides)
        joined = {entry.name for _, entry in decisions}
        self._watch.waiting = [name for name in self._watch.waiting if name not in joined]
        self._watch.look_again()
        by_kind = {self._origin(group).kind: group for group in reversed(self._groups)}
        for group in groups:
            origin = self._origin(group)
            if merge and (like := by_kind.get(origin.kind)):
                like["params"] += group["params"]
                like["param_names"] = like["param_names"] + group["param_names"]
                continue
            rate = origin.rate(self._updates) if origin.rate else self._shared_rate()
            super().add_param_group(group | {"lr": rate * group["lr_scale"]})

    def _admit(self, names: Iterable[str]) -> None:
        """Train parameters that did not require gradients when the optimizer was built."""
        found = self._watch.parameters(names)
        if found:
            decisions = self._decide({p: self._watch.tensors[name] for name, p in found.items()})
            self._unfrozen.update(found)
            self._join(decisions, {}, merge=True)

    @contextlib.contextmanager
    def _admitting(self, names: Sequence[str]) -> Iterator[None]:
        """`_admit`, undone if the block fails."""
        waiting = self._watch.waiting
        self._admit(names)
        try:
            yield
        except OptxError:
            self._remove(set(names))
            self._watch.waiting = waiting
            raise

    def _admit_the_unfrozen(self) -> None:
        waiting = self._watch.parameters(self._watch.waiting)
        self._admit(name for name, p in waiting.items() if p.requires_grad)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters from outside the model, or give unfrozen ones settings of their own.

        The recipe decides their algorithm and decay, so they may become several groups. The
        group's own settings win; its `lr` is its peak. Give parameters from outside the model as
        `(name, parameter)` pairs, so that rules can read their names.
        """
        if VERSION_KEY in param_group:
            super().add_param_group(param_group)
            return
        overrides = {key: value for key, value in param_group.items() if key != "params"}
        decisions = self._decide_on_added(param_group["params"])
        frozen = [entry.name for _, entry in decisions if not entry.is_trained]
        reason = (
            f"the recipe puts {listing(frozen)} in a Frozen group, so they are not trained: "
            "change the recipe, or give their group a start_step"
        )
        if frozen and len(frozen) == len(decisions):
            raise OptxError(reason)
        sort_into_groups(self.recipe, decisions, overrides, self._updates)  # Fail before changing.
        if frozen:
            warnings.warn(reason, stacklevel=2)
        self._remove({entry.name for _, entry in decisions} & self._unfrozen)
        self._join(decisions, overrides, merge=False)

    def _decide_on_added(self, params: Any) -> Decisions:
        built, now = self._tensors, self._watch.described_now()
        held = {name: p for name, p in self._held().items() if name not in self._unfrozen}
        tensors, names, members = {}, [], set(held.values())
        for index, item in enumerate([params] if isinstance(params, torch.Tensor) else params):
            name, p = item if isinstance(item, tuple) else (f"added.{len(held) + index}", item)
            if p not in tensors:
                known = built.get(p)
                is_new = known is None or held.get(known.name, p) is not p
                names.append(name if known is None or is_new else known.name)
                tensors[p] = (now.get(p) if is_new else known) or bare(name, p)
        pairs = zip(tensors, names, strict=True)
        if again := [tensors[p].name for p, name in pairs if p in members or name in held]:
            raise OptxError(f"the optimizer already has {listing(again)}")
        decisions = zip(self._decide(tensors), names, strict=True)
        return [(p, replace(entry, name=name)) for (p, entry), name in decisions]

    def _remove(self, names: set[str]) -> None:
        self._unfrozen -= names
        for group in self._groups if names else ():
            kept = [index for index, name in enumerate(names_of(group)) if name not in names]
            for key in ("params", "param_names"):
                group[key] = [group[key][index] for index in kept]
        self._groups[:] = [group for group in self._groups if group["param_names"]]

    def _check_the_model(self) -> None:
        """Before a step: take in what was unfrozen, and object to what would go wrong."""
        self._admit_the_unfrozen()
        if self._watch.has_changed():
            self._watch.compare(self.recipe, self._held(), self._origins)
            for group in self._groups:
                self._check_shapes(group, range(len(group["params"])))
        self._watch.report_newcomers()

    def _check_shapes(self, group: ParamGroup, indices: Sequence[int]) -> None:
        """The recipe's decisions must still hold for these of a group's parameters."""
        names, watch = names_of(group), self._watch
        for name, p in ((names[index], group["params"][index]) for index in indices):
            wrapper = flattened.wrapper_of(p, watch.shapes.get(name), watch.parameter(name) is p)
            if wrapper or is_flattened(group):
                self._check_flat_pieces(group, wrapper or "a wrapper such as DeepSpeed")
            elif p.ndim != len(watch.shapes.get(name, p.shape)):
                old = replace(watch.tensors[name], trainable=True)
                entries = [decide(self.recipe, replace(old, shape=s)) for s in (old.shape, p.shape)]
                if len({entry and entry.treatment for entry in entries}) > 1:
                    raise OptxError(
                        f"{name} had shape {old.shape} when the optimizer was built, and the "
                        f"recipe decides otherwise for {tuple(p.shape)}: build it again"
                    )

    def _check_flat_pieces(self, group: ParamGroup, wrapper: str) -> None:
        flattened.refuse_whole_tensor_algorithm(wrapper, from_settings(group), group["param_names"])
        if self._norm_group is None or wrapper != "FSDP1":
            flattened.refuse_clipping(wrapper, self.recipe)
        if wrapper != "FSDP1" and UPDATES_KEY in group:
            raise OptxError(
                f"{wrapper} steps flat groups one at a time, so the optimizer cannot count the "
                f"updates for the schedules or start_step of {listing(group['param_names'], 3)}"
            )
        self._has_flat_pieces = True
