"""Set and read the counts in an Optax state."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optx.parity.adapters.optax_behaviour import Behaviour, is_counter, is_key
from optx.parity.adapters.optax_state import Survey
from optx.parity.arrays import placed_like, to_numpy
from optx.spec.errors import OptxError

_TOLERANCE = 1e-3
"""For a float that follows from the step, such as a power of β that each update multiplies."""


def needs_count(survey: Survey, behaviour: Behaviour) -> bool:
    return bool(survey.counts) or any(i in behaviour.read for i in survey.others)


def set_counts(survey: Survey, behaviour: Behaviour, count: int) -> None:
    """Bring a fresh state's counters to where `count` updates would have left them."""
    values: dict[int, Any] = dict.fromkeys(survey.counts, count)
    if not survey.has_plain_counts:
        values = behaviour.counters_after(count)
    for position, value in values.items():
        like = survey.leaves[position]
        if not is_key(like):
            value = placed_like(np.asarray(to_numpy(value), jnp.result_type(like)), like)
        survey.leaves[position] = value


def read_count(survey: Survey, behaviour: Behaviour | None, step: int | None) -> int | None:
    """The number of updates that the state has seen, or `step` if nothing in it counts them."""
    if any(map(survey.number, survey.micro_steps)):
        raise OptxError(
            "MultiSteps holds gradients that it has not applied: convert right after an update"
        )
    counters = list(survey.counts)
    if behaviour and not survey.has_plain_counts:
        read = [i for i in survey.others if i in behaviour.read]
        counters += [i for i in read if is_counter(survey.leaves[i])]
        # A counter may start anywhere, and run up or down.
        start = behaviour.counters_after(0)
        guesses = {abs(survey.number(i) - int(start[i])) for i in counters}
        guesses |= set() if step is None else {step}
        found = {n for n in guesses if _agrees(survey, behaviour, n, survey.counts + read)}
    else:
        found = set(map(survey.number, counters))
    if step is not None and (step in found or not counters) and len(found) <= 1:
        return step
    if not counters:
        return None
    if len(found) != 1:
        counts = {survey.paths[i]: survey.number(i) for i in counters}
        raise OptxError(f"the Optax state must have one step count, but has {counts}")
    if step is not None:
        raise OptxError(f"step is {step}, but the Optax state has seen {found.pop()} updates")
    return found.pop()


def _agrees(survey: Survey, behaviour: Behaviour, count: int, positions: list[int]) -> bool:
    values = behaviour.counters_after(count)
    return all(
        np.allclose(
            to_numpy(survey.leaves[i]),
            to_numpy(values[i]),
            rtol=0 if is_counter(values[i]) else _TOLERANCE,
        )
        for i in positions
        if not is_key(values[i])
    )
