"""A torch set-up as a black box: gradients in, and updates read from the parameters."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from optx.parity.adapters.torch_precision import REQUESTS, AtLeast
from optx.parity.adapters.torch_setup import (
    MakeOptimizer,
    Setup,
    call_hooks,
    copy_hooks,
    has_hooks,
    is_stock,
    real_optimizers,
    set_up,
    skeleton,
)
from optx.parity.adapters.user_code import UserCodeError, as_list
from optx.parity.arrays import Array, to_numpy
from optx.parity.checking.space import HeldRun, Representatives, Side, Space
from optx.parity.checking.tolerances import CLIPPING_EPSILON
from optx.progress import Progress
from optx.spec.algorithms import reach, running
from optx.spec.algorithms.ops import Ops
from optx_torch import RecipeScheduler
from optx_torch.groups import from_settings, settings_in_force
from optx_torch.model import describe

_SIZE_READS = {
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.nbytes.__get__,  # type: ignore[attr-defined]
    torch.Tensor.size,
    torch.Tensor.numel,
    torch.Tensor.__len__,
    torch.numel,
}
_WATCHED = _SIZE_READS | REQUESTS
TRACED_STEPS = 2
"""How many of an optimizer's steps are compared between real sizes and proxies."""


class Widening(AtLeast):
    """Keeps everything on the CPU and in `dtype` or wider, and notes where a size is read.

    Attributes:
        step: The step that is being taken. Whoever takes it sets this.
        size_reads: For each place in the code that reads a size, the first step at which it did.
    """

    def __init__(self, dtype: torch.dtype = torch.float64) -> None:
        super().__init__(dtype, on_cpu=True)
        self.step = 0
        self.size_reads: dict[tuple[object, int], int] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not kwargs and func not in _WATCHED:  # Nearly all of a long run's millions of calls.
            return func(*args)
        if func in _SIZE_READS:
            caller = sys._getframe(1)
            self.size_reads.setdefault((caller.f_code, caller.f_lasti), self.step)
        return super().__torch_function__(func, types, args, kwargs)


Parameters = Mapping[str, torch.Tensor]


class TorchRun:
    """Runs on one fresh set-up, in which only the representatives get gradients.

    Arrays have an axis for the runs first, then one for the steps.

    Attributes:
        values: The parameters as they are now.
        widening: It has noted the dtypes and the sizes that the set-up asked for.
    """

    def __init__(
        self, side: "TorchSide", setup: Setup, tensors: Representatives, values: Array
    ) -> None:
        self._side, self._setup, self._tensors = side, setup, tensors
        self.values, self._step = values, 0
        self.widening, self._needs_widening = Widening(side.narrowest), True
        self._group_of = setup.group_of(side.parameters)
        self._rates: list[Array] = []
        # A buffer that is a leaf in Flax is no parameter here, and stays as it is.
        own = {name: side.parameters[name] for name in tensors.slices if name in side.parameters}
        self._runs = [own, *(self._copies(own, others) for others in values[1:])]
        self._trained = [name for name, p in own.items() if p.requires_grad]
        self._norm_carriers = _norm_carriers(setup, side.parameters, tensors)
        self._members: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        """Groups, with the members that their schedulers see and those that are stepped."""
        if side.is_stock:
            self._keep_to_the_runs(may_fuse=not side.own_dtypes)

    def _copies(self, parameters: Parameters, values: Array) -> dict[str, torch.Tensor]:
        return {
            name: torch.tensor(values[self._tensors.slices[name]])
            .reshape(p.shape)
            .requires_grad_(p.requires_grad)
            for name, p in parameters.items()
        }

    def _keep_to_the_runs(self, *, may_fuse: bool) -> None:
        """Have a stock optimizer step the runs' tensors alone, since each idle one costs time."""
        twins = {p: [run[name] for run in self._runs] for name, p in self._runs[0].items()}
        twins |= {p: [p] for p, _ in self._norm_carriers.values()}
        for optimizer in self._setup.ours:  # Nothing changes the model, and looking costs time.
            vars(optimizer._members)["is_behind"] = lambda: False
        for optimizer in self._setup.optimizers:
            for p in twins.keys() & optimizer.state.keys():
                optimizer.state.update({x: copy.deepcopy(optimizer.state[p]) for x in twins[p]})
            for group in optimizer.param_groups:
                own = {key: group[key] for key in ("params", "param_names") if key in group}
                kept = [(i, x) for i, p in enumerate(own["params"]) for x in twins.get(p, ())]
                stepped = {key: [members[i] for i, _ in kept] for key, members in own.items()}
                self._members.append((group, own, stepped | {"params": [x for _, x in kept]}))
                is_adam = may_fuse and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
                if (
                    is_adam
                    and not optimizer.state
                    and not any(map(torch.is_tensor, group["betas"]))
                ):
                    group["fused"] = True  # The same updates, from one call.

    @property
    def rounds_stochastically(self) -> bool:
        return any(optimizer.recipe.stochastic_rounding for optimizer in self._setup.ours)

    def declared_rates(self) -> dict[str, Array]:
        """Each tensor's learning rate at each step so far, where its group states one."""
        width = min(chunk.shape[1] for chunk in self._rates)
        columns = list(np.concatenate([chunk[:, :width] for chunk in self._rates]).T)
        stated = {i: rates for i, rates in enumerate(columns) if np.isfinite(rates).all()}
        return {name: stated[i] for name, i in self._group_of.items() if i in stated}

    def advance(self, grads: Array, *, hold: bool = False) -> tuple[Array, Array]:
        """Take the next steps, and return the parameters before each and its update.

        With `hold`, the parameters go back to their starting values after every step.
        """
        steps, width = grads.shape[1], len(self._setup.groups)
        after, rates = np.repeat(self.values[:, None], steps, axis=1), []
        if self._side.is_stock and (limit := self._side.clip_norm):
            grads = self._clipped(grads, dict.fromkeys(self._trained, 1), limit, CLIPPING_EPSILON)
        updates = self._updates(grads.copy(), after, hold)  # An optimizer may overwrite them.
        for _ in range(steps):
            if self._setup.schedulers:
                with self.widening:
                    self._setup.schedule(self._step)
            # Ours shows the next rate after a step, and some others state theirs only in it.
            ahead = self._setup.rates() if self._setup.ours else None
            next(updates)
            rates.append(((ahead or self._setup.rates()) + [math.nan] * width)[:width])
            self._step = self.widening.step = self._step + 1
        self._rates.append(np.array(rates).reshape(steps, width))
        before = np.broadcast_to(self.values[:, None], after.shape)
        if not hold:
            before, self.values = np.concatenate([before[:, :1], after[:, :-1]], 1), after[:, -1]
        return before, after - before

    def _clipped(self, grads: Array, counted: Mapping[str, Any], limit: float, eps: float) -> Array:
        """Clip all steps at once, by a norm that counts the tensors which get no gradient too.

        `counted` says whether each representative is in the norm: at all steps, or at each.
        """
        squares = self._tensors.norms(grads) ** 2
        total = np.zeros(grads.shape[:-1])
        for index, (name, count) in enumerate(self._tensors.counts.items()):
            total += squares[..., index] * count * counted.get(name, 0)
        return np.asarray(grads * np.minimum(1, limit / (np.sqrt(total) + eps))[..., None])

    def _updates(self, grads: Array, after: Array, hold: bool) -> Iterator[None]:
        """Make one update for each item that is asked for, and write its result into `after`."""
        slices, steps = self._tensors.slices, grads.shape[1]
        views = [
            {n: own[:, slices[n]].reshape(steps, *p.shape).unbind() for n, p in run.items()}
            for own, run in zip(torch.from_numpy(grads), self._runs, strict=True)
        ]
        for row in range(steps):
            for index, run in enumerate(self._runs):
                self._set_gradients(run, {name: views[index][name][row] for name in run})
            self._update()
            for index, run in enumerate(self._runs):
                for name, p in run.items():
                    values = to_numpy(p) if p.dtype == torch.bfloat16 else p.detach().numpy()
                    after[index, row, slices[name]] = values.ravel()
                    if hold:
                        values[...] = self.values[index, slices[name]].reshape(p.shape)
            yield

    def _set_gradients(self, run: Parameters, grads: Parameters) -> None:
        """Do as the user's loop does: a backward pass with its hooks, then `clip_grad_norm_`."""
        for name, p in run.items():
            p.grad = grads[name].to(p.dtype) if p.requires_grad else None
        for name, (p, factor) in self._norm_carriers.items():
            p.grad = (grads[name] * factor).to(p.dtype) if p.requires_grad else None
        if not self._side.is_stock:  # That has no hooks, and its gradients are clipped already.
            with self.widening:
                call_hooks(run.values(), self._step)
            if self._side.clip_norm:
                torch.nn.utils.clip_grad_norm_(run.values(), self._side.clip_norm)

    def _update(self) -> None:
        changes = self.widening.changes
        for group, _, stepped in self._members:
            group.update(stepped)
        with self.widening if self._needs_widening else contextlib.nullcontext():
            self._setup.update(self._step)
        for group, own, _ in self._members:
            group.update(own)
        if self._side.is_stock and self._step == 1:  # Its later steps cast no more than this one.
            self._needs_widening = self.widening.changes > changes


class _LongRecipeRun(TorchRun):
    """Several runs of our own optimizer at once, on NumPy.

    In float64 its step calls each algorithm's own function with the settings in `param_groups`, and
    so does this, in a tenth of the time. Shorter runs take the real step.
    """

    def __init__(
        self, side: "TorchSide", setup: Setup, tensors: Representatives, values: Array
    ) -> None:
        super().__init__(side, setup, tensors, values)
        (self._optimizer,) = setup.ours
        self._optimizer._clock.has_begun = True
        self._parts: list[list[tuple[Any, Ops, dict[str, Array]]]] = []
        """For each group: each call's place in the runs' vectors, its `Ops` and its state."""
        flat = np.arange(values.size).reshape(values.shape)
        for index, group in enumerate(setup.groups):
            names = [name for name in self._trained if self._group_of.get(name) == index]
            algorithm = self._optimizer._members.origin(group).algorithm
            places = [
                (run[tensors.slices[name]].reshape(side.space.shape(name)), side.space.form(name))
                for name in names
                for run in flat
            ]
            if places and reach(algorithm) == "elements":
                places = [(np.concatenate([where.ravel() for where, _ in places]), places[0][1])]
            self._parts.append(
                [
                    (where, Ops(np, form), running.fresh_state(algorithm, values.take(where), form))
                    for where, form in places
                ]
            )

    def _updates(self, grads: Array, after: Array, hold: bool) -> Iterator[None]:
        optimizer, values = self._optimizer, self.values.copy()
        groups = list(zip(self._setup.groups, self._parts, strict=True))
        if (limit := optimizer.recipe.clip_norm) is not None:
            steps = self._step + np.arange(grads.shape[1])
            counted = {  # A tensor counts in the norm once it is trained.
                name: steps >= self._setup.groups[self._group_of[name]].get("start_step", 0)
                for name in self._group_of.keys() & self._trained
            }
            grads = self._clipped(grads, counted, limit, optimizer.recipe.clip_eps)
        for row in range(grads.shape[1]):
            g = grads[:, row]
            for group, parts in groups:
                if (t := self._step - group.get("start_step", 0) + 1) < 1:
                    continue
                algorithm = from_settings(group)
                h = settings_in_force(group, algorithm, t)
                for where, ops, state in parts:
                    p = values.take(where)
                    change, new = running.run(algorithm, ops, g.take(where), state, p, h)
                    values.put(where, p + change)
                    state.update(new)
            optimizer._go_to(self._step + 1)
            after[:, row] = values
            yield


def _norm_carriers(
    setup: Setup, parameters: Parameters, tensors: Representatives
) -> dict[str, tuple[torch.Tensor, float]]:
    """For each representative, one tensor that it stands for and a factor for its gradient.

    Our optimizer clips by itself, so that tensor brings it the norm of all those that are idle.
    """
    if not any(optimizer.recipe.clip_norm for optimizer in setup.ours):
        return {}
    return {
        first: (parameters[name], math.sqrt(tensors.counts[first] - 1))
        for name, first in tensors.of.items()
        if name != first and name in parameters
    }


def set_up_for_the_cpu(
    make: MakeOptimizer, model: torch.nn.Module, narrowest: torch.dtype = torch.float64
) -> Setup:
    """Call `make` on a copy of the model, with no float below `narrowest` and no accelerator."""
    with Widening(narrowest):
        setup = set_up(make, model)
    for optimizer in setup.ours:
        # A tensor that another one stands for gets no gradient. And this copy is in no trainer.
        optimizer._missing_gradients, optimizer._surroundings.is_checked = "skip", True
    for group in setup.groups:
        for key in ("capturable", "triton"):  # They choose kernels that only a GPU has.
            if group.get(key):
                group[key] = False
    return setup


class TorchSide(Side):
    """A copy of the model in the space's shapes, and the user's way to set up its optimizer.

    Args:
        model: The user's model, which stays as it is.
        make: Their `make_optimizer`.
        space: The shapes to run it in.
        clip_norm: The limit, if their loop clips.
        real_groups: Whether `make` sees the real shapes, and the proxies take their place after.
        own_dtypes: Whether it runs in the model's dtypes, and not in float64.

    Attributes:
        is_stock: As `DryRun.stock`, once that is known. Runs are then quicker, and need not give
            every tensor a gradient.
    """

    label = "torch"

    def __init__(
        self,
        model: torch.nn.Module,
        make: MakeOptimizer,
        space: Space,
        clip_norm: float | None,
        *,
        real_groups: bool = False,
        own_dtypes: bool = False,
    ) -> None:
        self.make, self.space, self.clip_norm = make, space, clip_norm
        self.real_groups, self.own_dtypes = real_groups, own_dtypes
        self.is_stock = False
        self.narrowest = torch.float8_e5m2 if own_dtypes else torch.float64

        def without_memory(_: str, p: torch.Tensor) -> torch.Tensor:
            widens = (p.is_floating_point() or p.is_complex()) and not (
                own_dtypes and p.itemsize > 1
            )
            return torch.ones((), dtype=torch.float64 if widens else p.dtype).expand(p.shape)

        self._model, self.parameters = skeleton(model, without_memory)
        originals = zip(self.parameters.values(), describe(model), strict=True)
        self._as_built = [(p, p.data, p.requires_grad, original) for p, original in originals]

    def set_up(self, values: Callable[[str], Array | float] = lambda name: 1.0) -> Setup:
        """A fresh optimizer. `values` gives each parameter's elements, from its name."""

        def fill() -> None:
            for name in self.space.slices.keys() & self.parameters.keys():
                own = np.full(self.space.count(name), values(name)).reshape(self.space.shape(name))
                p = self.parameters[name]
                p.data = torch.tensor(own, dtype=p.dtype if p.is_floating_point() else None)

        for p, real_shape, requires_grad, original in self._as_built:
            p.grad, p.data = None, real_shape
            copy_hooks(original, p.requires_grad_(requires_grad))
        if not self.real_groups:
            fill()
        setup = set_up_for_the_cpu(self.make, self._model, self.narrowest)
        if self.real_groups:
            fill()
        return setup

    def start(self, tensors: Representatives, values: Array) -> TorchRun:
        """Start a run from each row of `values`. That ends earlier ones, which share the model.

        Several runs at once need `DryRun.independent`.
        """
        setup = self.set_up(lambda name: values[0, tensors.slices[tensors.of[name]]])
        kind = _LongRecipeRun if setup.ours and len(values) > 1 else TorchRun
        return kind(self, setup, tensors, values)

    def hold(self, tensors: Representatives, values: Array) -> HeldRun:
        run = self.start(tensors, values[None])
        places = {name: tensors.slices[own] for name, own in tensors.of.items()}
        return HeldRun(places, lambda grads: run.advance(grads[None], hold=True)[1][0])


_LONG_RUN = 200
"""Steps, above which our own optimizer runs on NumPy."""


@dataclass(frozen=True)
class DryRun:
    """What one update and a whole run of the schedulers show of a set-up."""

    representatives: Representatives
    """One for each group and shape if the set-up is stock, and else every tensor."""
    stock: bool
    """Whether the optimizers are stock, and the schedulers keep to the groups' settings."""
    independent: bool
    """Whether, besides, several runs can share a set-up."""
    reads_sizes: bool
    """Whether a scheduler looks at the size of a parameter."""
    setup: Setup
    """It has been stepped, and serves only to tell what it is made of."""


class _Watch(TorchFunctionMode):
    """Notes whether anything uses the tensors whose ids are in `watched`, or reads their size."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: set[int] = set()
        self.touches = self.reads_sizes = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not self.watched.isdisjoint(map(id, as_list([args, list((kwargs or {}).values())]))):
            self.touches = True
            self.reads_sizes = self.reads_sizes or func in _SIZE_READS
        return func(*args, **(kwargs or {}))


def _members(setup: Setup) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in setup.groups]


def _state(setup: Setup) -> list[Any]:
    states = [
        s for optimizer in real_optimizers(setup.optimizers) for s in optimizer.state.values()
    ]
    return [x for state in states if isinstance(state, dict) for x in state.values()]


def make_dry_run(side: TorchSide, steps: int, progress: Progress) -> DryRun:
    """Step the optimizers once, and watch what the schedulers do in `steps` steps."""
    space, watch, setup = side.space, _Watch(), side.set_up()
    members = _members(setup)
    groups: dict[int, list[int]] = {}
    for index, group in enumerate(members):
        for parameter in group:
            groups.setdefault(parameter, []).append(index)
    kinds = {
        name: (p.requires_grad, tuple(groups.get(id(p), ()))) for name, p in side.parameters.items()
    }

    watch.watched = set(map(id, side.parameters.values()))
    with Widening(), watch:
        setup.schedule(0)
    with Widening():  # One update, so that there is state for a scheduler to meddle with.
        for name in space.slices.keys() & side.parameters.keys():
            if (p := side.parameters[name]).requires_grad:
                p.grad = torch.ones_like(p)
        setup.update(0)
    state = _state(setup)
    watch.watched |= {id(x) for x in state if torch.is_tensor(x)}
    stock = all(map(is_stock, setup.optimizers)) and _members(setup) == members
    stock = stock and not has_hooks(side.parameters.values())
    has_schedulers = not all(type(scheduler) is RecipeScheduler for scheduler in setup.schedulers)
    try:
        with Widening(), watch:
            for step in range(1, steps if has_schedulers else 0):
                setup.schedule(step)
                stock = stock and _members(setup) == members
                if step % 1000 == 0:
                    progress("stepping torch's schedulers", step / steps)
    except UserCodeError:
        if stock and not watch.touches:  # Or it may only have missed the optimizer's steps.
            raise
    same_state = list(map(id, state)) == list(map(id, _state(setup)))
    stock = stock and same_state and not watch.touches and all(map(is_stock, setup.optimizers))
    tensors = Representatives.by(space, kinds.get) if stock else space.everyone
    independent = stock and (not setup.ours or (len(setup.optimizers) == 1 and steps > _LONG_RUN))
    return DryRun(tensors, stock, independent, watch.reads_sizes, setup)
