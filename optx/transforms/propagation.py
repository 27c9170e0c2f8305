"""The primitive behind `sharding.one_way`, through which shardings spread in one direction.

Shardy, XLA's partitioner, has an operation for this, and JAX has no function that emits it.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

_CODES = {"FORWARD": 1, "BACKWARD": 2}
barrier = Primitive("propagation_barrier")


def _lower(_: Any, x: Any, *, direction: str) -> list[Any]:
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return [x]
    allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _CODES[direction])
    return [sdy.propagation_barrier(x, allowed)]


barrier.def_impl(lambda x, direction: x)
barrier.def_abstract_eval(lambda x, direction: x)
mlir.register_lowering(barrier, _lower)
batching.defvectorized(barrier)
ad.deflinear2(barrier, lambda cotangent, x, direction: [cotangent])
