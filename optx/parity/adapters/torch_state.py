"""A torch run's optimizer state, parameter by parameter, whatever optimizer keeps it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from optx.parity.adapters.torch_groups import identify_group
from optx.parity.adapters.torch_optimizers import GroupAdapter, Moments, State
from optx.parity.adapters.torch_schedulers import moving, with_our_own
from optx.parity.adapters.torch_setup import real_optimizers
from optx.parity.adapters.user_code import as_list
from optx.spec import checks
from optx.spec.algorithms import Algorithm, Muon, Slot
from optx.spec.algorithms.running import AVERAGE, COMPENSATION
from optx.spec.errors import OptxError, listing
from optx_torch.state import COMPENSATION_KEY

_OTHER_FORM = {"momentum": "momentum_sum", "momentum_sum": "momentum"}


@dataclass(frozen=True)
class TrainedParameter:
    """A parameter, its name in the model, and the adapter of its group."""

    name: str
    p: torch.Tensor
    adapter: GroupAdapter

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.p.shape)

    @property
    def algorithm(self) -> Algorithm:
        return self.adapter.algorithm

    @property
    def slots(self) -> Mapping[str, Slot]:
        return self.adapter.slots(self.shape)

    @property
    def state(self) -> State:
        return self.adapter.gathered(
            self.adapter.optimizer.state.get(self.p, {}), self.adapter.group
        )

    def moments(self, count: int) -> dict[str, torch.Tensor]:
        return self.adapter.moments(self.state, self.shape, count)

    def state_from(self, moments: Moments, count: int) -> dict[str, Any]:
        """Its optimizer's own form of `moments`, after `count` updates."""
        if not self.adapter.age(count):
            return self.adapter.unstarted_state()
        dtypes = self.adapter.dtypes(self.p)
        refuse_loss(self.name, moments, dtypes, "the torch optimizer")
        return self.adapter.state_from(moments, count, self.p, dtypes)


def refuse_loss(name: str, moments: Moments, kept: Collection[str], receiver: str) -> None:
    """Refuse a tensor's compensation or average, unless it is among the slots that are `kept`."""
    if COMPENSATION in moments and COMPENSATION not in kept and moments[COMPENSATION].any():
        raise OptxError(
            f"{name} has a Kahan compensation that {receiver} would lose: leave out kahan=False, "
            "or end a stock chain with optx.kahan()"
        )
    if AVERAGE in moments and AVERAGE not in kept:
        raise OptxError(
            f"{name} has an average that {receiver} would lose: give its recipe the same ema"
        )


def other_form(algorithm: Algorithm, slot: str) -> str | None:
    """The slot that can stand for this one: Muon's momentum may be an average or a sum."""
    return _OTHER_FORM.get(slot) if isinstance(algorithm, Muon) else None


def form_factor(algorithm: Algorithm, source: str, target: str) -> float:
    """What turns the array of the slot `source` into that of `target`: itself or its other form."""
    if source == target:
        return 1.0
    share = 1 - cast(float, cast(Muon, algorithm).momentum)
    return share if source == "momentum_sum" else 1 / share


def optimizers_in(optimizer: Any) -> list[torch.optim.Optimizer]:
    if found := real_optimizers(optimizer):
        return found
    wanted = "a torch optimizer, a list of them or a wrapper (load_checkpoint reads saved state)"
    raise checks.refuse("optimizer", optimizer, wanted)


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return [group for real in optimizers_in(optimizer) for group in real.param_groups]


def trained_parameters(
    parameters: Mapping[str, torch.Tensor], optimizer: Any
) -> dict[str, TrainedParameter]:
    """The trained parameters, found by identity and so never by position."""
    names = {p: name for name, p in parameters.items()}
    found: dict[str, TrainedParameter] = {}
    for real in optimizers_in(optimizer):
        for group in real.param_groups:
            adapter_of_group = identify_group(group, real)
            for p in group["params"]:
                if p not in names:
                    raise OptxError(
                        f"the optimizer holds a parameter {tuple(p.shape)} that is not the model's"
                    )
                if names[p] in found:
                    raise OptxError(
                        f"{names[p]} is in the optimizer twice, so it takes two steps at a time"
                    )
                if p.requires_grad:
                    found[names[p]] = TrainedParameter(names[p], p, adapter_of_group.for_tensor(p))
    return found


def unread_arrays(optimizer: Any, trained: Mapping[str, TrainedParameter]) -> list[str]:
    """Name the arrays that a subclass or a wrapper keeps besides the algorithm's own."""
    names = []
    for own in trained.values():
        known = {own.adapter.key(name, slot) for name, slot in own.slots.items()}
        carried = own.adapter.dtypes(own.p).keys() & {AVERAGE}
        arrays = (key for key, x in own.state.items() if _is_array(x))
        names += [repr(key) for key in arrays if key not in (*known, COMPENSATION_KEY, *carried)]
    inner = optimizers_in(optimizer)
    shared = {id(part) for real in inner for part in (real.state, real.param_groups)}
    for wrapper in as_list(optimizer):
        if wrapper not in inner:
            held = (key for key, x in vars(wrapper).items() if _holds_arrays(x, set(shared)))
            names += [f"{type(wrapper).__name__}.{key}" for key in held]
    return list(dict.fromkeys(names))


def _is_array(x: Any) -> bool:
    return torch.is_tensor(x) and not isinstance(x, torch.nn.Parameter) and x.numel() > 1


def _holds_arrays(x: Any, seen: set[int]) -> bool:
    if not isinstance(x, Mapping | list | tuple) or id(x) in seen:
        return _is_array(x)
    seen.add(id(x))
    return any(_holds_arrays(part, seen) for part in (x.values() if isinstance(x, Mapping) else x))


def common_count(
    states: Mapping[str, tuple[GroupAdapter, State, tuple[int, ...]]],
    scheduler_steps: Sequence[int],
    step: int | None,
) -> int | None:
    """The one count of updates that JAX keeps, or `None` where nothing in torch counts them.

    Args:
        states: By name, each parameter's adapter, state and shape.
        scheduler_steps: Where the schedulers stand.
        step: What the user says that the count is.

    Raises:
        OptxError: If these disagree.
    """
    by_count: dict[int, list[str]] = {}
    uncounted = []
    for name, (own, state, shape) in states.items():
        if (count := own.count(state, shape)) is not None:
            by_count.setdefault(count, []).append(name)
        elif own.slots(shape):
            uncounted.append(name)
    if len(by_count) > 1 or (0 in by_count and uncounted):
        parts = [f"{count} for {listing(names, 4)}" for count, names in sorted(by_count.items())]
        if uncounted:
            parts.append(f"some for {listing(uncounted, 4)}")
        raise OptxError(
            "the parameters have had different numbers of updates, and JAX keeps one count: "
            f"{'; '.join(parts)}. Freeze those that never get a gradient"
        )
    count = next(iter(by_count), next(iter(scheduler_steps), None) if step is None else step)
    if step is not None and step != count:
        raise OptxError(f"step is {step}, but the optimizer has made {count} updates")
    if off := [at for at in scheduler_steps if at != count]:
        raise OptxError(
            f"the scheduler is at step {off[0]}, but the optimizer has made {count} updates"
        )
    if count == 0 and uncounted:
        raise OptxError(f"the run is said to be at step 0, but {uncounted[0]} has had an update")
    return count


@contextmanager
def at_step(
    parameters: Mapping[str, torch.Tensor], optimizer: Any, scheduler: Any, count: int
) -> Iterator[dict[str, TrainedParameter]]:
    """Bring the settings to those of update number `count`, unless the block raises."""
    before = trained_parameters(parameters, optimizer).values()
    counts = {own.adapter.count(own.state, own.shape) for own in before}
    uncounted = count if any(own.state for own in before) else 0
    made = max((n for n in counts if n is not None), default=uncounted)
    schedulers = with_our_own(scheduler, optimizers_in(optimizer))
    with moving(schedulers, count, groups_of(optimizer), since=made):
        yield trained_parameters(parameters, optimizer)


def install(incoming: Iterable[tuple[TrainedParameter, Moments]], count: int) -> None:
    """Replace each parameter's state with its moments after `count` updates."""
    for own, moments in incoming:
        states = own.adapter.optimizer.state
        states.pop(own.p, None)  # First, so that the old arrays are freed.
        own.adapter.group.update(own.adapter.group_from(count))
        state, held = own.adapter.scattered(own.state_from(moments, count))
        own.adapter.group.update(held)
        if state:
            states[own.p] = state
