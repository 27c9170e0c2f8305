"""One real `Optimizer` that carries out a recipe."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from optx.spec import checks
from optx.spec.algorithms import SGD, Algorithm, running
from optx.spec.algorithms.registry import check_registered
from optx.spec.errors import OptxError
from optx.spec.recipe import Recipe, group_names, shared_scale, try_out
from optx.spec.schedule import Schedule
from optx.spec.tensors import Form
from optx_torch import checkpoint, evaluation, old_pickles
from optx_torch.checkpoint import SettingsFrom
from optx_torch.clock import Clock
from optx_torch.group_metrics import measured
from optx_torch.groups import (
    ParamGroup,
    follow_curves,
    from_settings,
    names_of,
    refuse_ignored_settings,
    settings_in_force,
    settings_of,
    write_settings,
)
from optx_torch.membership import Membership
from optx_torch.model import Roles
from optx_torch.parallel import flattened, ranks
from optx_torch.state import ParameterState, States, Stored, conform, stored_slots
from optx_torch.step.bucketing import Members, make_buckets
from optx_torch.step.buckets import Bucket
from optx_torch.step.reductions import squared_norm
from optx_torch.step.stepping import take_step
from optx_torch.surroundings import Surroundings, is_allocating_state, is_stock_scheduler
from optx_torch.watch import ModelWatch

MissingGradients = Literal["zero", "skip"]

_PICKLED = (
    "defaults",
    "state",
    "recipe",
    "learning_rate",
    "_members",
    "_surroundings",
    "_clock",
    "_keys",
    "_applied",
    "_grad_norm",
    "_settings_from",
    "_missing_gradients",
    "group_metrics",
)


class RecipeOptimizer(torch.optim.Optimizer):
    """Carries out a recipe, clipping included. `optx_torch.build` makes it, and has the arguments.

    It counts its updates, and that count decides the rate and every scheduled setting.
    `param_groups` shows the values for the next update, and an edit there takes effect.

    Attributes:
        recipe: The recipe it was built from.
        learning_rate: The rate that the last step applied, before any `lr_scale`.
        group_metrics: Whether a step measures each group for `metrics`. It may be set at any time.
    """

    state: States
    group_metrics = False
    _is_evaluating = False
    _measured: Mapping[str, torch.Tensor] = {}

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        *,
        roles: Roles | None = None,
        settings_from: SettingsFrom = None,
        norm_group: Any = None,
        missing_gradients: MissingGradients = "zero",
        replica_group: Any = None,
        group_metrics: bool = False,
    ) -> None:
        self.recipe = try_out(recipe)
        self.learning_rate = 0.0
        self.group_metrics = checks.flag("group_metrics", group_metrics)
        checks.optional(checks.one_of("checkpoint", "recipe"))("settings_from", settings_from)
        checks.choice("missing_gradients", missing_gradients, ("zero", "skip"))
        self._settings_from, self._missing_gradients = settings_from, missing_gradients
        self._clock = Clock()
        self._grad_norm = torch.zeros(())
        self._applied: dict[int, tuple[float, dict[str, float]]] = {}
        """By the position of a group in the recipe, its last rate and scheduled settings."""
        self._keys: dict[str, torch.Tensor] = {}
        """By name, the tensor under which `state` has a parameter. Sharding replaces tensors."""

        self._members = Membership(recipe, ModelWatch(model, roles))
        stages = ranks.process_group("norm_group", norm_group)
        replicas = ranks.process_group("replica_group", replica_group)
        self._surroundings = Surroundings(self._members, stages, replica_group=replicas)
        described = self._members.watch.describe()
        if recipe.layer_decay and stages is not None:
            self._members.other_stages = ranks.other_stages(list(described.values()), stages)
        if flattened.check_fsdp1(recipe, model, described, roles):
            self._surroundings.note_wrapper(flattened.FSDP1)
        self._members.start(described)

        groups = self._members.groups
        defaults: dict[str, Any] = {"lr": recipe.schedule.peak}
        # Schedulers that cycle momentum look here.
        if all("betas" in group for group in groups):
            defaults["betas"] = groups[0]["betas"]
        elif all(isinstance(from_settings(group), SGD) for group in groups):
            defaults["momentum"] = groups[0]["momentum"]
        # The base class empties the groups and then adds each, and ours are made already.
        super().__init__([{"params": []}], defaults)
        self._members.groups, self.state = groups, States(self._template_of)
        self._clock = Clock(has_old_gradients=self._has_gradients())

    # The groups

    @property
    def param_groups(self) -> list[ParamGroup]:
        """A parameter that has joined the model is here once it has a gradient.

        `GradScaler` looks here for the gradients to unscale, before the step.
        """
        if self._members.groups and self._members.newcomer_has_a_gradient():
            self._follow_the_model()
        self._has_begun()
        self._surroundings.has_stock_scheduler |= is_stock_scheduler()
        return self._members.groups

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        self._members.set_groups(groups, self._clock.updates)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters from outside the model, or give new ones settings of their own.

        The recipe decides their algorithm and decay, so they may become several groups. The
        group's own settings win; its `lr` is its peak. Give parameters from outside the model as
        `(name, parameter)` pairs, so that rules can read their names.
        """
        if not self._members.groups:  # The base class is being built.
            return
        self._follow_the_model()
        overrides = {key: value for key, value in param_group.items() if key != "params"}
        self._members.add(param_group["params"], overrides, self._clock.updates)

    def _follow_the_model(self, also: Collection[str] = ()) -> None:
        if left := self._members.follow(self._clock.updates, also):
            held = self._members.held()
            self._keys = {name: p for name, p in self._keys.items() if name not in left}
            self._keys |= {name: p for name, p in held.items() if p in self.state}
            for p in self.state.keys() - {*held.values(), *self._keys.values()}:
                del self.state[p]

    # The count of updates

    def _follow_curves(self, update: int, groups: Sequence[ParamGroup]) -> None:
        values: dict[int, float] = {}

        def value_of(curve: Schedule) -> float:
            if id(curve) not in values:
                values[id(curve)] = curve(update)
            return values[id(curve)]

        for group in groups:
            follow_curves(group, self._members.origin(group), self.recipe, value_of)

    def _go_to(self, updates: int) -> None:
        self._clock.go_to(updates)
        self._follow_curves(updates, self._members.groups)

    def _begin_at(self, step: int) -> None:
        """Take a scheduler's word for the step, if the optimizer has no count of its own."""
        self._clock.offer(step)
        self._follow_curves(self._clock.updates, self._members.groups)

    def _has_begun(self) -> bool:
        if not self._clock.has_begun:
            self._clock.note_gradients(self._has_gradients())
        return self._clock.has_begun

    def _has_gradients(self) -> bool:
        return any(p.grad is not None for group in self._members.groups for p in group["params"])

    # The step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also clears the gradients of `Frozen` parameters, which would otherwise pile up."""
        super().zero_grad(set_to_none)
        for p in self._members.watch.parameters(self._members.frozen).values():
            p.grad = None

    # A step is a few fused calls already, and its Python step counts would recompile every time.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip the gradients, update the parameters, and count one update."""
        self._refuse_while_evaluating("step")
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            raise OptxError(
                "optimizer.step() cannot be captured in a CUDA graph, since each replay would "
                "repeat this step's learning rate and count: capture only forward and backward"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if loss is None and not self._has_gradients():
                return None  # This is how Lightning skips a batch.
        if self._surroundings.is_checked or not is_allocating_state():
            self._follow_the_model()
            groups = [group for group in self._members.groups if group["params"]]
            with torch.no_grad():
                self._surroundings.check(groups)
                with self._measuring(groups) as self._measured:
                    self._update(groups)
        return loss

    def _update(self, groups: Sequence[ParamGroup]) -> None:
        is_in_pieces, norm_group = self._surroundings.steps_in_pieces, self._surroundings.norm_group
        pieces = [id(p) for group in groups for p in group["params"]] if is_in_pieces else []
        update = self._clock.number_of_update(pieces)
        self._follow_curves(update, groups)

        self.state.stop_borrowing()
        buckets = list(self._buckets(groups, update))
        norm = None
        if norm_group is not None and not is_in_pieces:
            like, watch = groups[0]["params"][0], self._members.watch
            copies = set(watch.parameters(self._surroundings.copies).values())
            norm = self._grad_norm = ranks.norm_over_stages(buckets, copies, like, norm_group)
        if self.recipe.skip_nonfinite:
            norm = self._grad_norm = squared_norm(buckets).sqrt() if norm is None else norm
            if not norm.isfinite():  # The count is on the host, so this must wait for the device.
                self._clock.has_begun = True
                return
        if buckets:
            limit = None if is_in_pieces else self.recipe.clip_norm  # DeepSpeed has clipped.
            replicas = self._surroundings.replica_group
            self._grad_norm = take_step(buckets, limit, self.recipe.clip_eps, norm, replicas)
        for bucket in buckets:
            for state in bucket.states:
                state["step"] = bucket.h.t
        if (ema := self.recipe.ema) is not None:
            states = ((p, self.state.get(p, {})) for group in groups for p in group["params"])
            evaluation.update_averages(states, ema(update) if isinstance(ema, Schedule) else ema)

        self._note_applied(groups, update)
        self._clock.note_update(update, pieces)
        self._follow_curves(update + 1, groups)

    def _buckets(self, groups: Sequence[ParamGroup], update: int) -> Iterator[Bucket]:
        started = [group for group in groups if update >= group.get("start_step", 0)]
        zeros = ranks.gradients_from_elsewhere(
            pair for group in started for pair in zip(names_of(group), group["params"], strict=True)
        )
        for group in groups:
            # A group names its algorithm, and a class that was defined again has taken that name.
            check_registered("algorithm", self._members.origin(group).algorithm)
            algorithm = from_settings(group)
            refuse_ignored_settings(group, algorithm)
            if update >= group.get("start_step", 0):
                slots_of = functools.partial(self._stored, group, algorithm=algorithm)
                members = self._stepping(group, zeros)
                for bucket in make_buckets(group, algorithm, members, slots_of, self._members.form):
                    if self.recipe.stochastic_rounding:
                        bucket.rounds_stochastically = bucket.params[0].itemsize == 2
                    yield bucket

    def _stepping(self, group: ParamGroup, zeros: Mapping[torch.Tensor, torch.Tensor]) -> Members:
        """Those of a group's parameters that take this step, with their gradients and state."""
        names, params = names_of(group), group["params"]
        grads = [zeros.get(p, p.grad) for p in params] if zeros else [p.grad for p in params]
        if self._missing_gradients == "zero":
            grads = [
                torch.zeros_like(p)
                if g is None and p.requires_grad and not flattened.is_elsewhere(p)
                else g
                for p, g in zip(params, grads, strict=True)
            ]
        states: list[Any] = list(map(self.state.get, params))
        indices = [index for index, g in enumerate(grads) if g is not None]
        # Only now, in case the model was moved, cast or sharded since.
        if fresh := [i for i in indices if not states[i] or states[i].get("step", 0) <= 0]:
            self._surroundings.check_pieces(group, fresh)
        for index in fresh:
            name, p = names[index], params[index]
            state = self._state_of(name, p) or {"step": 0}
            if not self._surroundings.steps_in_pieces:  # Pieces share their names.
                self.state.pop(self._keys.get(name, p), None)
                self._keys[name] = p
            states[index] = self.state[p] = state
        members = Members(names, params, grads, states, [p.shape for p in params])
        return members if len(indices) == len(params) else members.take(indices)

    # The weights to evaluate

    @contextlib.contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Put the weights to evaluate in the model, and restore its own afterwards, bit for bit.

        They are the average that the recipe's `ema` keeps, or schedule-free's `x`. Inside the
        block the model may be saved, but the optimizer refuses to step, to be saved and to load.

        Examples:
            >>> import optx
            >>> model = nn.Linear(1, 1, bias=False)
            >>> _ = nn.init.ones_(model.weight)
            >>> recipe = Recipe([optx.Group(optx.SGD())], optx.schedules.constant(1.0), ema=0.75)
            >>> optimizer = RecipeOptimizer(recipe, model)
            >>> model(torch.ones(1)).backward()
            >>> optimizer.step()
            >>> with optimizer.eval_weights():
            ...     model.weight.item()
            0.75
        """
        if self._is_evaluating:
            yield
            return
        self._members.watch.reshard()
        self._follow_the_model()
        makers = dict(self._makers_of_eval_weights())
        with evaluation.swapped(list(makers), (make() for make in makers.values())):
            self._is_evaluating = True
            try:
                yield
            finally:
                self._is_evaluating = False
                self._members.watch.reshard()

    def _makers_of_eval_weights(self) -> Iterator[tuple[torch.Tensor, Callable[[], torch.Tensor]]]:
        """Each parameter that has other weights to evaluate, and a function that gives them."""
        for group in self._members.groups:
            algorithm = from_settings(group)
            if self.recipe.ema is None and not running.has_eval_weights(algorithm):
                continue
            if wrapper := self._surroundings.wrapper:
                flattened.refuse_setting(wrapper, "eval_weights", "the model's own weights")
            for name, p in zip(names_of(group), group["params"], strict=True):
                if state := dict(self._state_of(name, p) or {}):
                    conform(name, p, state, slots := self._stored(group, p))
                    h = settings_in_force(group, algorithm, max(state["step"], 0) + 1)
                    yield (
                        p,
                        functools.partial(evaluation.local_weights, algorithm, h, p, state, slots),
                    )

    def _refuse_while_evaluating(self, action: str) -> None:
        if self._is_evaluating:
            raise OptxError(
                f"the optimizer cannot {action} inside eval_weights(), where the model does not "
                "hold the weights that training goes on from: do it before or after that block"
            )

    # Figures for logging

    @property
    def grad_norm(self) -> torch.Tensor:
        """The last gradients' global norm before clipping, as a tensor on their device."""
        if not self._surroundings.shows_all_gradients:
            raise OptxError(
                f"{self._surroundings.wrapper} shows the optimizer only flat pieces of the "
                "gradients: ask it for their norm"
            )
        return self._grad_norm

    def metrics(self) -> dict[str, Any]:
        """The last step's figures for logging, under the names that `optx.metrics` gives them."""
        found: dict[str, Any] = {"learning_rate": self.learning_rate}
        if self._surroundings.shows_all_gradients:
            found["grad_norm"] = self._grad_norm
        labels = group_names(self.recipe)
        for position, (rate, values) in self._applied.items():
            own = {"learning_rate": rate * shared_scale(self.recipe.groups[position]), **values}
            found |= {f"{labels[position]}/{name}": value for name, value in own.items()}
        return {**found, **self._measured}

    def _measuring(
        self, groups: Sequence[ParamGroup]
    ) -> contextlib.AbstractContextManager[Mapping[str, torch.Tensor]]:
        if not self.group_metrics:
            return contextlib.nullcontext({})
        surroundings, members = self._surroundings, self._members
        surroundings.require_all_gradients("group_metrics")
        copies = set(members.watch.parameters(surroundings.copies).values())
        positions = {
            p: members.origin(group).position
            for group in groups
            for p in group["params"]
            if p not in copies
        }
        return measured(self.recipe, positions, groups[0]["params"][0], surroundings.norm_group)

    def _note_applied(self, groups: Sequence[ParamGroup], update: int) -> None:
        shared = None
        for group in (group for group in groups if group["lr_scale"]):
            origin, rate = self._members.origin(group), float(group["lr"]) / group["lr_scale"]
            values = {name: settings_of(group)[name] for name in origin.curves}
            if "weight_decay" in values:
                values["weight_decay"] /= origin.decay_scale
            has_started = update >= group.get("start_step", 0)
            if origin.position >= 0:  # The first release's pickles do not tell it.
                self._applied[origin.position] = rate if has_started else 0.0, values
            shared = rate if shared is None and origin.rate is None else shared
        self.learning_rate = self.recipe.schedule(update) if shared is None else shared

    # State

    def _state_of(self, name: str, p: torch.Tensor) -> ParameterState | None:
        """A parameter's state if it has taken a step, also under a tensor that `p` replaced."""
        keys = [p] if self._surroundings.steps_in_pieces else [p, self._keys.get(name, p)]
        states = (self.state.get(key, {}) for key in keys)
        return next((state for state in states if state.get("step")), None)

    def _stored(
        self, group: Mapping[str, Any], p: torch.Tensor, algorithm: Algorithm | None = None
    ) -> dict[str, Stored]:
        origin = self._members.origin(group)
        # A scheduled momentum needs its state even at a step where it is 0.
        if origin.curves.keys() - {"weight_decay"}:
            algorithm = origin.algorithm
        algorithm = algorithm or from_settings(group)
        form: Form = "outputs first"
        if algorithm.takes_matrices:
            index = list(map(id, group["params"])).index(id(p))
            form = self._members.form(names_of(group)[index])
        return stored_slots(self.recipe, algorithm, p, form)

    def _template(self, group: ParamGroup, p: torch.Tensor) -> ParameterState:
        return {"step": 0, **{x.key: x.template(p) for x in self._stored(group, p).values()}}

    def _template_of(self, p: torch.Tensor) -> ParameterState:
        owners = (g for g in self._members.groups if any(p is other for other in g["params"]))
        return self._template(group, p) if (group := next(owners, None)) else {}

    def state_dict(self) -> dict[str, Any]:
        """torch's usual format, with names.

        Every parameter has state, so that a distributed checkpoint can be read into it. Before a
        parameter's first step that state takes no memory, unless it is sharded or used.
        """
        self._refuse_while_evaluating("be saved")
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        self._follow_the_model()
        members, updates = self._members, self._clock.updates
        total, keys = len(members.held()), itertools.count()
        saved: dict[str, Any] = {"state": {}, "param_groups": []}
        for group in members.groups:
            own = checkpoint.saved_group(group, members.origin(group), updates, total)
            own["params"] = [next(keys) for _ in group["params"]]
            saved["param_groups"].append(own)
            for key, name, p in zip(own["params"], names_of(group), group["params"], strict=True):
                if state := dict(self._state_of(name, p) or {}):
                    conform(name, p, state, self._stored(group, p))
                if not flattened.is_elsewhere(p):
                    saved["state"][key] = state or self._template(group, p)
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state by parameter name, with the count of updates and any edits by hand.

        State that does not fit is refused, and the optimizer stays as it was.
        """
        self._refuse_while_evaluating("load a state")
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        self._follow_the_model()
        members = self._members
        saved = checkpoint.by_name(state_dict, list(members.held()))
        if members.waiting or self._settings_from != "recipe":
            checkpoint.refuse_partial_read(saved, members.waiting)
        if self._settings_from != "recipe":
            checkpoint.refuse_other_groups(saved)
        recorded = checkpoint.recorded_updates(saved)
        updates = checkpoint.updates_in_state(saved) if recorded is None else recorded
        with members.undone_on_error():
            self._follow_the_model(also=saved.keys() & members.waiting)
            edits, states = checkpoint.fit(
                members, saved, updates, self._stored, self._settings_from
            )

        if not isinstance(self.state, States):
            self.state = States(self._template_of)
        self.state.load(states)
        self._keys = {name: p for name, p in members.held().items() if p in states}
        # accelerate has a new optimizer load its own state, which says nothing about the step.
        if recorded is None or not (states or updates or self._clock.is_known):
            self._clock.guess(updates)
        elif states or updates != self._clock.updates:
            self._clock.go_to(updates)
        for group, own in zip(members.groups, edits, strict=True):
            if self._settings_from != "recipe":
                checkpoint.restore_settings(group, members.origin(group), own)
            self._follow_curves(self._clock.updates, [group])
            write_settings(group, own)  # An edit to a value on a curve holds until that changes.
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_evaluating("be saved")
        return {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_members" not in state and "recipe" in state:
            state = old_pickles.upgraded(state)
        super().__setstate__(state)
        loaded, self.state = self.state, States(self._template_of)
        self.state.update(loaded)
