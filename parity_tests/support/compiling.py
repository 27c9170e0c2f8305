"""Compile a step from shapes alone, and read its memory, work and collectives."""

import math
import re
from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optx

AXIS_TYPES = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}
STACKED = optx.Layout(stacked={"blocks": 0})


def mesh_of(devices, shape, axes="automatic"):
    grid = np.array(devices[: math.prod(shape)]).reshape(shape)
    return Mesh(grid, ("x", "y", "z")[: len(shape)], axis_types=(AXIS_TYPES[axes],) * len(shape))


def unrolled(count, shape, mesh, spec):
    leaf = jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))
    return {f"layer{i}/kernel": leaf for i in range(count)}


def scanned(count, shape, mesh, spec):
    sharding = NamedSharding(mesh, spec)
    return {"blocks/kernel": jax.ShapeDtypeStruct((count, *shape), "float32", sharding=sharding)}


def only(algorithm, layout=STACKED):
    recipe = optx.Recipe([optx.Group(algorithm, weight_decay=0.1)], optx.schedules.constant(0.1))
    return optx.build(recipe, layout=layout)


def optax_muon():
    def numbers(params):
        return jax.tree.map(
            lambda p: optax.contrib.MuonDimensionNumbers(p.ndim - 2, p.ndim - 1), params
        )

    return optax.contrib.muon(0.1, weight_decay=0.1, muon_weight_dimension_numbers=numbers)


@dataclass
class Step:
    """All figures are for one device."""

    text: str
    temporaries: int
    share: int
    """The bytes of its part of the parameters."""
    flops: float
    """At most this: XLA counts a loop's body once, so everything is taken to be in the longest."""
    keeps_shardings: bool

    @property
    def collectives(self):
        names = "all-to-all|all-gather|all-reduce|collective-permute|reduce-scatter"
        return Counter(re.findall(rf" ({names})(?:-start)?\(", self.text))


def step_of(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def state_of(tx, params):
    """Shapes in which each slot is sharded like the parameter of its name; the rest is whole."""
    whole = NamedSharding(next(iter(params.values())).sharding.mesh, P())

    def placed(path, x):
        p = params.get(getattr(path[-1], "key", None))
        sharding = p.sharding if p is not None and p.shape == x.shape else whole
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map_with_path(placed, jax.eval_shape(tx.init, params))


def compile_step(tx, params):
    state = state_of(tx, params)
    compiled = step_of(tx).lower(params, state, params).compile()
    text = compiled.as_text()
    trips = map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', text))
    pairs = zip(*map(jax.tree.leaves, ((params, state), compiled.output_shardings)), strict=True)
    shapes = {p.shape for p in params.values()}
    return Step(
        text,
        compiled.memory_analysis().temp_size_in_bytes,
        sum(math.prod(p.sharding.shard_shape(p.shape)) * p.dtype.itemsize for p in params.values()),
        compiled.cost_analysis()["flops"] * max(trips, default=1),
        all(out.is_equivalent_to(x.sharding, x.ndim) for x, out in pairs if x.shape in shapes),
    )
