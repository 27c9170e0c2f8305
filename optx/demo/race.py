"""Several recipes on the demo's model in Flax, from the same weights and on the same batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import NDArray

import optx
from optx.demo.models import LAYOUT, FlaxModel, Size
from optx.demo.training import draw_batches, flax_loss_of
from optx.spec.recipe import Recipe
from optx.spec.schedule import External, Schedule

_HELD_OUT, _EVALUATION_BATCHES = 0.1, 32


class Run(NamedTuple):
    """One recipe's run.

    Attributes:
        factor: What its rates were multiplied by.
        losses: The training loss at each step.
        held_out: The loss of `optx.eval_params` at the end, on text that it was not trained on.
    """

    factor: float
    losses: NDArray[np.float32]
    held_out: float


def dtype_of(recipe: Recipe) -> str:
    """A recipe that says how to round 16-bit weights is given such weights."""
    return "bfloat16" if recipe.kahan or recipe.stochastic_rounding else "float32"


def _scaled(recipe: Recipe, factor: jax.Array) -> Recipe:
    """The factor is traced, so that a sweep compiles once."""

    def scaled(rate: Schedule) -> Schedule:
        return External(lambda count: factor * rate(count), factor * rate.peak)

    groups = [replace(g, schedule=g.schedule and scaled(g.schedule)) for g in recipe.groups]
    return replace(recipe, groups=groups, schedule=scaled(recipe.schedule))


def best_run(
    recipe: Recipe, tokens: NDArray[np.int32], steps: int, factors: Sequence[float]
) -> Run:
    """Train once with each multiple of the recipe's rates, and keep the best on held-out text."""
    size, rng = Size(vocabulary=int(tokens.max()) + 1), np.random.default_rng(0)
    cut = len(tokens) - max(int(_HELD_OUT * len(tokens)), size.context + 1)
    training = draw_batches(rng, tokens[:cut], size.context, steps)
    held_out = draw_batches(rng, tokens[cut:], size.context, _EVALUATION_BATCHES)
    model = FlaxModel(size)
    start = jax.jit(model.init)(jax.random.key(0), training[0, :, :-1])
    start = optax.tree.cast(start, dtype_of(recipe))

    @jax.jit
    def train(factor: jax.Array, params: Any, batches: jax.Array) -> tuple[jax.Array, jax.Array]:
        tx = optx.build(_scaled(recipe, factor), layout=LAYOUT)

        def step(carry: tuple[Any, Any], batch: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
            params, state = carry
            loss, grads = jax.value_and_grad(flax_loss_of)(params, model, batch)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), loss

        (params, state), losses = jax.lax.scan(step, (params, tx.init(params)), batches)
        params = optx.eval_params(state, params, recipe, layout=LAYOUT)
        return losses, jax.lax.map(
            lambda batch: flax_loss_of(params, model, batch), held_out
        ).mean()

    results = ((factor, *train(factor, start, training)) for factor in factors)
    runs = [Run(factor, np.asarray(losses), float(last)) for factor, losses, last in results]
    return min(runs, key=lambda run: np.nan_to_num(run.held_out, nan=np.inf))
