"""Compile for four TPU chips without having any. Only `make tpu-test` runs this."""

import math
import os
import re

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from optx.spec.algorithms import reach, registry
from parity_tests.support.compiling import (
    compile_step,
    mesh_of,
    only,
    optax_muon,
    scanned,
    unrolled,
)
from parity_tests.support.twins import REGISTERED

# Large enough that the temporaries do not all fit a chip's fast memory, which is not counted.
SHAPE = (2048, 8192)
MATRIX = 4 * math.prod(SHAPE)
MUON = {
    "one chip": (scanned, 32, (1,), P(), "automatic"),
    "scanned": (scanned, 32, (4,), P(None, "x"), "automatic"),
    "two axes": (scanned, 30, (2, 2), P(None, "x", "y"), "explicit"),
    "unrolled": (unrolled, 8, (4,), P(None, "x"), "automatic"),
}


@pytest.fixture(scope="module", params=["v5e", "v6e"])
def chips(request):
    assert os.environ.get("TPU_SKIP_MDS_QUERY"), "libtpu would go online: use make tpu-test"
    return topologies.get_topology_desc(f"{request.param}:2x2", "tpu").devices


@pytest.mark.parametrize("axes", ["automatic", "explicit"])
@pytest.mark.parametrize("name", [name for name in REGISTERED if name in registry.ALGORITHMS])
def test_every_algorithm_stays_sharded(name, axes, chips):
    algorithm, mesh = REGISTERED[name], mesh_of(chips, (4,), axes)
    step = compile_step(only(algorithm), scanned(8, SHAPE, mesh, P(None, None, "x")))
    assert step.keeps_shardings
    assert step.temporaries <= 2 * step.share + 8 * MATRIX
    if reach(algorithm) in ("elements", "means"):
        assert step.collectives.keys() == {"all-reduce"}
        assert step.temporaries <= step.share


@pytest.mark.parametrize("case", MUON)
def test_muon_is_exchanged_in_bfloat16_and_in_bounded_memory(case, chips):
    make, count, grid, spec, axes = MUON[case]
    params = make(count, SHAPE, mesh_of(chips, grid, axes), spec)
    step = compile_step(only(optx.Muon()), params)
    assert step.keeps_shardings
    assert step.temporaries <= 2 * step.share + 8 * MATRIX
    assert "all-gather" not in step.collectives
    exchanged = set(re.findall(r"= \(?(\w+)\[\S* all-to-all(?:-start)?\(", step.text))
    assert exchanged == ({"bf16"} if any(spec) else set())
    if case == "scanned":
        assert step.temporaries <= compile_step(optax_muon(), params).temporaries


def test_a_frozen_leaf_is_neither_read_nor_written(chips):
    mesh = mesh_of(chips, (4,))
    frozen = jax.ShapeDtypeStruct((4096, 384), "float32", sharding=NamedSharding(mesh, P("x")))
    params = unrolled(1, (512, 512), mesh, P("x")) | {"frozen": frozen}
    groups = [
        optx.Group(optx.Frozen(), where=optx.Name("frozen")),
        optx.Group(optx.AdamW(), weight_decay=0),
    ]
    step = compile_step(optx.build(optx.Recipe(groups, optx.schedules.constant(0.1))), params)
    mentions = [line for line in step.text.splitlines() if "= f32[1024,384]" in line]
    assert mentions and all(" parameter(" in line for line in mentions), mentions
