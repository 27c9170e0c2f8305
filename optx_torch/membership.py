"""Which parameters an optimizer has, and in which groups, while its model changes."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from optx.spec import review
from optx.spec.errors import OptxError, listing
from optx.spec.plan import Entry, assign, decide
from optx.spec.recipe import Recipe
from optx.spec.tensors import Form, Tensor
from optx_torch.groups import (
    Origin,
    ParamGroup,
    is_flattened,
    names_of,
    sort_into_groups,
)
from optx_torch.model import bare
from optx_torch.parallel import flattened
from optx_torch.watch import ModelWatch

Decisions = list[tuple[torch.Tensor, Entry]]


@dataclass
class Membership:
    """Sorts a model's parameters into groups as a recipe says, and keeps that true."""

    recipe: Recipe
    watch: ModelWatch
    groups: list[ParamGroup] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)
    """By the name of each parameter that is in a group."""
    waiting: list[str] = field(default_factory=list)
    """The parameters that do not require gradients, and that may yet."""
    frozen: list[str] = field(default_factory=list)
    """Those that the recipe freezes."""
    joined: set[str] = field(default_factory=set)
    """Those that came after the optimizer was built, and were given no settings of their own."""
    other_stages: Sequence[Tensor] = ()
    """The parameters of the other pipeline stages, for layer-wise decay to count."""

    def held(self) -> dict[str, torch.Tensor]:
        pairs = (zip(names_of(group), group["params"], strict=True) for group in self.groups)
        return {name: p for members in pairs for name, p in members}

    def origin(self, group: Mapping[str, Any]) -> Origin:
        names = group.get("param_names")
        if not names or names[0] not in self.origins:
            raise OptxError(
                "param_groups has a group that the recipe did not make: use add_param_group"
            )
        return self.origins[names[0]]

    def form(self, name: str) -> Form:
        return self.watch.tensors[name].form if name in self.watch.tensors else "outputs first"

    def start(self, described: Mapping[torch.Tensor, Tensor]) -> None:
        """Sort a whole model."""
        tensors = list(described.values())
        entries = assign(self.recipe, tensors, self.other_stages)
        review.refuse_misses(self.recipe, [*tensors, *self.other_stages])
        self.watch.settle(described)
        self._join(list(zip(described, entries, strict=True)), {}, 0)
        if not self.groups:
            raise OptxError("the model has no parameter that the recipe trains")

    def set_groups(self, groups: list[ParamGroup], updates: int) -> None:
        """Lightning's `BaseFinetuning` resumes by putting back the groups that it had added."""
        self.groups = groups
        for group in groups:
            names = group.get("param_names", ())
            if names and set(names) <= set(self.waiting):
                tensors = (replace(self.watch.tensors[name], trainable=True) for name in names)
                members = dict(zip(group["params"], tensors, strict=True))
                decisions = self._decide(members, self.watch.tensors.keys() - names)
                for _, origin in sort_into_groups(self.recipe, decisions, {}, updates)[:1]:
                    self.origins |= dict.fromkeys(names, origin._replace(kind=None))
                self.waiting = [name for name in self.waiting if name not in names]

    def is_behind(self) -> bool:
        """Whether parameters were unfrozen, added or replaced since the model was last followed."""
        waiting = self.watch.parameters(self.waiting).values()
        return self.watch.has_changed() or any(p.requires_grad for p in waiting)

    def newcomer_has_a_gradient(self) -> bool:
        """Whether the model has a gradient for a parameter that would join."""
        if not self.is_behind():
            return False
        known = {p for group in self.groups for p in group["params"]}
        known.update(self.watch.parameters(self.frozen).values())
        others = (p for p in self.watch.describe() if p not in known and p.is_leaf)
        return any(p.requires_grad and p.grad is not None for p in others)

    def follow(self, updates: int, also: Collection[str] = ()) -> set[str]:
        """Bring the groups into line with the model. If that is refused, nothing changes.

        Args:
            updates: The number of the next update.
            also: Parameters to take in even though they do not require gradients.

        Returns:
            The names that no longer stand for the parameter that they stood for.
        """
        if not (also or self.is_behind()):
            return set()
        watch, held = self.watch, self.held()
        if watch.is_in_a_pass(held):
            return set()
        now = watch.describe()
        if watch.model is not None:
            flattened.check_fsdp1(self.recipe, watch.model, now, watch.roles)
        by_name = {tensor.name: p for p, tensor in now.items()}
        members = set(held.values())
        stale = {
            name: p
            for name, p in held.items()
            if by_name.get(name) is not p and (p in now or watch.was_in_the_model(p))
        }
        # Casting, sharding and loading with assign=True leave a new tensor in the old one's place.
        successors = {
            name: p
            for name in stale
            if (p := by_name.get(name)) is watch.parameter(name)
            and p is not None
            and p not in members
            and now[p].shape == watch.tensors[name].shape
        }
        left = stale.keys() - successors.keys()
        # DeepSpeed shows only one of its groups at a time, so this goes by more than the groups.
        staying = self.origins.keys() - left
        newcomers = {
            p: replace(tensor, trainable=tensor.trainable or tensor.name in also or p in members)
            for p, tensor in now.items()
            if tensor.name not in staying
        }
        decisions = self._decide(newcomers, staying)
        self._refuse_to_join_a_wrapper(decisions)

        watch.settle(now)
        for group in self.groups if successors else ():
            group["params"][:] = [successors.get(name, held[name]) for name in names_of(group)]
        self.waiting, self.frozen = [], []
        self.joined |= {entry.name for _, entry in decisions if entry.is_trained}
        self._join(decisions, {}, updates, leaving=left)
        return left

    def add(self, params: Any, overrides: Mapping[str, Any], updates: int) -> None:
        """Carry out `add_param_group`, after `follow`."""
        held, now, members = self.held(), self.watch.describe(), self._settled()
        tensors: dict[torch.Tensor, Tensor] = {}
        for index, item in enumerate([params] if isinstance(params, torch.Tensor) else params):
            name, p = item if isinstance(item, tuple) else (f"added.{len(held) + index}", item)
            tensors.setdefault(p, replace(now.get(p) or bare(name, p), trainable=True))
        if again := [
            tensor.name
            for p, tensor in tensors.items()
            if p in members or held.get(tensor.name, p) is not p
        ]:
            raise OptxError(f"the optimizer already has {listing(again)}")
        names = {tensor.name for tensor in tensors.values()}
        decisions = self._decide(tensors, self.watch.tensors.keys() - names)
        if frozen := [entry.name for _, entry in decisions if not entry.is_trained]:
            raise OptxError(
                f"the recipe puts {listing(frozen)} in a Frozen group, so they are not trained: "
                "change the recipe, or give their group a start_step"
            )
        self._refuse_to_join_a_wrapper(decisions)
        self._join(decisions, overrides, updates, leaving=names & held.keys(), apart=True)
        self.joined -= names
        self.waiting = [name for name in self.waiting if name not in names]

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Take out again the frozen parameters that `follow` takes in, if the block fails."""
        waiting = set(self.waiting)
        try:
            yield
        except OptxError:
            found = self.watch.parameters(self.held().keys() & waiting)
            admitted = [name for name, p in found.items() if not p.requires_grad]
            self._join([], {}, 0, leaving=admitted)
            self.joined -= set(admitted)
            self.waiting += admitted
            raise

    def _settled(self) -> set[torch.Tensor]:
        """The parameters whose group the user chose, or the optimizer was built with."""
        return {p for name, p in self.held().items() if name not in self.joined}

    def _decide(self, tensors: Mapping[torch.Tensor, Tensor], rest: Collection[str]) -> Decisions:
        others = [*(self.watch.tensors[name] for name in rest), *self.other_stages]
        entries = assign(self.recipe, list(tensors.values()), others)
        return list(zip(tensors, entries, strict=True))

    def _refuse_to_join_a_wrapper(self, decisions: Decisions) -> None:
        names = [entry.name for _, entry in decisions if entry.is_trained]
        if names and any(map(is_flattened, self.groups)):
            raise OptxError(
                f"{listing(names)} cannot join the optimizer, since DeepSpeed has flattened its "
                "groups: unfreeze or add them before DeepSpeed starts"
            )

    def _join(
        self,
        decisions: Decisions,
        overrides: Mapping[str, Any],
        updates: int,
        *,
        leaving: Collection[str] = (),
        apart: bool = False,
    ) -> None:
        """Unless `apart`, they join the groups of their like, so that stock schedulers go on."""
        made = sort_into_groups(self.recipe, decisions, overrides, updates)
        alike = {(o := self.origin(group)).kind: (group, o) for group in reversed(self.groups)}
        factor = self._factor_by_hand()
        for group in self.groups if leaving else ():
            kept = [index for index, name in enumerate(names_of(group)) if name not in leaving]
            for key in ("params", "param_names"):
                group[key] = [group[key][index] for index in kept]
        self.origins = {name: own for name, own in self.origins.items() if name not in leaving}
        for group, origin in made:
            names = group["param_names"]
            if not apart and origin.kind in alike:
                like, origin = alike[origin.kind]
                like["params"] += group["params"]
                like["param_names"] = like["param_names"] + names
            else:
                group["lr"] *= 1.0 if origin.rate else factor
                self.groups.append(group)
            self.origins |= dict.fromkeys(names, origin)
        self.groups[:] = [group for group in self.groups if group["param_names"]]
        for p, entry in decisions:
            self.watch.keep(p, entry.tensor)
            if not entry.is_trained:
                (self.waiting if entry.group is None else self.frozen).append(entry.name)

    def _factor_by_hand(self) -> float:
        """By how much a stock scheduler or an edit has changed the rate of the recipe's curve."""
        for group in self.groups:
            origin = self.origin(group)
            if origin.rate is None and origin.settings["lr"]:
                return float(group["lr"]) / float(origin.settings["lr"])
        return 1.0

    def wrapper_of(self, group: ParamGroup, indices: Sequence[int]) -> str | None:
        """Who has flattened some of a group's tensors. Other changes of rank must be harmless."""
        if is_flattened(group):
            return flattened.DEEPSPEED
        for name, p in ((group["param_names"][i], group["params"][i]) for i in indices):
            old = replace(self.watch.tensors[name], trainable=True)
            if wrapper := flattened.wrapper_of(p, old.shape, self.watch.parameter(name) is p):
                return wrapper
            if p.ndim != len(old.shape) and old.role != "scale":
                entries = [decide(self.recipe, replace(old, shape=s)) for s in (old.shape, p.shape)]
                if len({entry and entry.treatment for entry in entries}) > 1:
                    raise OptxError(
                        f"{name} had shape {old.shape} when the optimizer was built, and the "
                        f"recipe decides otherwise for {tuple(p.shape)}: build it again"
                    )
        return None
