"""Let automatic shardings spread through a value in one direction only.

Shardy, XLA's partitioner, has an operation for this, and JAX has no function that emits it.
"""

from typing import Any, Literal

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

Direction = Literal["FORWARD", "BACKWARD"]

_CODES = {"FORWARD": 1, "BACKWARD": 2}
_barrier = Primitive("propagation_barrier")


def one_way(x: jax.Array, direction: Direction) -> jax.Array:
    """`x`. Shardings pass only from what made it to what uses it, or only the other way."""
    result: jax.Array = _barrier.bind(x, direction=direction)
    return result


def _lower(_: Any, x: Any, *, direction: Direction) -> list[Any]:
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return [x]
    allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _CODES[direction])
    return [sdy.propagation_barrier(x, allowed)]


_barrier.def_impl(lambda x, direction: x)
_barrier.def_abstract_eval(lambda x, direction: x)
mlir.register_lowering(_barrier, _lower)
batching.defvectorized(_barrier)
ad.deflinear2(_barrier, lambda cotangent, x, direction: [cotangent])
