"""Run the check on the tests' twins, and read its advice."""

import functools
import math

import jax.numpy as jnp

import optx
from optx.parity import check
from parity_tests.support import ports
from parity_tests.support.twins import SMALL, Twins


def run(make, tx, twins=SMALL, causes=None, says="", **options):
    params = twins.tree("float32")
    if twins is ports.FUSED:
        parts = jnp.split(params["attn"]["qkv"]["kernel"], 3, axis=1)
        params["attn"] = {name: {"kernel": part} for name, part in zip("qkv", parts, strict=True)}
    report = check(twins.model("float32"), make, params, tx, **{"total_steps": 16, **options})
    assert says in " ".join(str(report).split()), report
    return report


@functools.cache
def report_on(fault):
    return run(**ports.FAULTS[fault])


PAIR = Twins.random({"up.weight": ("linear", (8, 6)), "up.bias": ("linear", (8,))})


def keywords(text):
    return eval(f"dict({text})", {"optx": optx, "math": math})
