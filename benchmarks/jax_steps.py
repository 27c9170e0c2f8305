"""Ours and its peers in JAX: jitted, with donation and the same clipping."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks.recipes import DECAY, MOMENTUM, RATE, clip_norm, recipe
from benchmarks.shapes import Shapes, is_matrix
from benchmarks.timing import Contender


def _peer(algorithm: str, shapes: Shapes) -> tuple[str, Any]:
    if algorithm == "Muon":
        numbers = {
            name: optax.contrib.MuonDimensionNumbers() if is_matrix(name, shape) else None
            for name, shape in shapes.items()
        }
        return "optax.contrib.muon", optax.contrib.muon(
            RATE,
            weight_decay=DECAY,
            adam_weight_decay=DECAY,
            muon_weight_dimension_numbers=lambda _: numbers,
        )
    if algorithm == "SGD":
        return "optax.sgd", optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE, MOMENTUM))
    if algorithm == "RMSprop":
        rule = optax.rmsprop(RATE, 0.99, eps_in_sqrt=False)
        return "optax.rmsprop", optax.chain(optax.add_decayed_weights(DECAY), rule)
    if name := {"AdEMAMix": "ademamix", "schedule-free": "schedule_free_adamw"}.get(algorithm):
        return f"optax.contrib.{name}", getattr(optax.contrib, name)(RATE, weight_decay=DECAY)
    if algorithm == "Adafactor":
        return "optax.adafactor", optax.adafactor(RATE, weight_decay_rate=DECAY)
    name = algorithm.lower() if algorithm in ("NAdamW", "Lion", "Lamb") else "adamw"
    return f"optax.{name}", getattr(optax, name)(RATE, weight_decay=DECAY)


def transformations(algorithm: str, shapes: Shapes, dtype: str) -> dict[str, Any]:
    name, peer = _peer(algorithm, shapes)
    if limit := clip_norm(algorithm):
        peer = optax.chain(optax.clip_by_global_norm(limit), peer)
    return {"optx": optx.build(recipe(algorithm, dtype)), name: peer}


def compile_step(tx: Any, shapes: Shapes, dtype: str) -> tuple[Any, float]:
    """The step, and the seconds that tracing and compiling it took from cold."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    jax.clear_caches()
    start = time.perf_counter()
    state = jax.eval_shape(tx.init, params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    return compiled, time.perf_counter() - start


def _contender(name: str, tx: Any, shapes: Shapes, dtype: str, grads: Any) -> Contender:
    compiled, seconds = compile_step(tx, shapes, dtype)
    params = jax.tree.map(jnp.copy, grads)
    carry = [params, tx.init(params)]

    def step() -> None:
        carry[:] = jax.block_until_ready(compiled(*carry, grads))

    def state_bytes() -> int:
        return sum(x.nbytes for x in jax.tree.leaves(carry[1]))

    return Contender(
        name, step, state_bytes, lambda: compiled.memory_analysis().temp_size_in_bytes, seconds
    )


def contenders(algorithm: str, shapes: Shapes, dtype: str, peers: bool = True) -> list[Contender]:
    rng = np.random.default_rng(0)
    grads = {
        name: jnp.asarray(rng.random(shape, np.float32) / 5 - 0.1, dtype)
        for name, shape in shapes.items()
    }
    return [
        _contender(name, tx, shapes, dtype, grads)
        for name, tx in transformations(algorithm, shapes, dtype).items()
        if peers or name == "optx"
    ]
