"""What an algorithm is given for one leaf, and how its answer becomes that leaf's update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx.spec.algorithms import Algorithm, Settings, running
from optx.spec.algorithms.ops import Array, Ops
from optx.spec.errors import OptxError
from optx.spec.tensors import Form
from optx.transforms.rounding import compensate, round_state


class Rule(NamedTuple):
    """The part of a task that is fixed when it is traced. Leaves that share it share a trace."""

    algorithm: Algorithm
    dtype: str
    cautious: bool
    direction_only: bool
    form: Form


class LeafInputs(NamedTuple):
    p: jax.Array | None
    g: jax.Array
    clip: jax.Array | None
    state: dict[str, jax.Array]
    settings: dict[str, Array]
    """The values of `Settings`, but for the algorithm's fixed ones. They broadcast against `g`."""


def widened(rule: Rule, inputs: LeafInputs) -> LeafInputs:
    """In the dtype to compute in, with the gradient clipped."""
    wide: LeafInputs = jax.tree.map(lambda x: jnp.asarray(x, rule.dtype), inputs)
    return wide if wide.clip is None else wide._replace(g=wide.g * wide.clip, clip=None)


def run(rule: Rule, ops: Ops, wide: LeafInputs) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Call the algorithm on widened inputs."""
    algorithm = rule.algorithm
    fixed = {name: getattr(algorithm, name) for name in running.hypers(type(algorithm))}
    h = Settings(**fixed | wide.settings, cautious=rule.cautious)
    state = {name: x for name, x in wide.state.items() if name != running.RESIDUE}
    p = _NoParameter(algorithm) if wide.p is None else wide.p
    return running.run(algorithm, ops, wide.g, state, p, h, direction_only=rule.direction_only)


class _NoParameter:
    """Stands in where `scale_by` gets no `params`, which most algorithms do not read."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._name = type(algorithm).__name__

    def _refuse(self, *_: Any) -> Any:
        raise OptxError(
            f"{self._name} needs params, got None: call tx.update(grads, state, params)"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __jax_array__ = _refuse
    shape = property(_refuse)


def finish(
    inputs: LeafInputs, delta: jax.Array, new: dict[str, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Apply Kahan compensation, and go back to the stored dtypes."""
    # `apply_if_finite` wants updates in the gradients' dtype, and Equinox in the parameters'.
    sent = jnp.result_type(inputs.g if inputs.p is None else inputs.p, inputs.g)
    if running.RESIDUE in inputs.state and inputs.p is not None:
        p, residue = (
            jnp.asarray(x, delta.dtype) for x in (inputs.p, inputs.state[running.RESIDUE])
        )
        delta, residue = compensate(p, delta, residue, stored=inputs.p.dtype, sent=sent)
        new = new | {running.RESIDUE: residue}
    t = inputs.settings["t"]
    stored = {
        # A slot with a shape of its own has its layers first, unlike a `t` for each layer.
        name: round_state(x, inputs.state[name].dtype, t if x.shape == delta.shape else jnp.max(t))
        for name, x in new.items()
    }
    return delta.astype(sent), stored
