"""One training run in torch and one in Flax, from the same weights and on the same batches."""

import copy
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
import torch
from numpy.typing import NDArray

import optx_torch
from optx import parity
from optx.demo.models import LAYOUT, FlaxModel, Size, TorchModel
from optx.progress import Progress
from optx.spec import contract
from optx.spec.layout.blocks import resolve
from optx.spec.recipe import Recipe
from optx.transforms.engine import build
from optx.transforms.trees import describe

BATCH = 16
CARRIED, DROPPED = "torch, then Flax with its state", "torch, then Flax without"


@dataclass
class Result:
    """What the runs measured at each step.

    Attributes:
        losses: Each run's, by its name. A run that was moved to Flax has only its later steps.
        rates: The learning rates that each framework applied.
        errors: The worst tensor's relative error so far, when both optimizers get the same
            gradients in float64.
        within_contract: Whether that error, less the rounding of the weights, stayed in tolerance.
    """

    losses: dict[str, list[float]] = field(default_factory=dict)
    rates: dict[str, list[float]] = field(default_factory=lambda: {"Flax": [], "torch": []})
    errors: list[float] = field(default_factory=list)
    within_contract: bool = True

    @property
    def rate_mismatches(self) -> int:
        in_flax, in_torch = (np.array(rates, np.float32) for rates in self.rates.values())
        return int(np.sum(in_flax != in_torch))

    @property
    def ok(self) -> bool:
        finite = all(np.isfinite(losses).all() for losses in self.losses.values())
        return finite and self.within_contract and not self.rate_mismatches


class _Replay:
    """Both optimizers in float64, fed the same gradients."""

    def __init__(self, recipe: Recipe, model: TorchModel, params: Any) -> None:
        self.model = copy.deepcopy(model).double()
        self.optimizer, self.scheduler = optx_torch.build(recipe, self.model)
        self.start = {name: p.detach().numpy().copy() for name, p in self.model.named_parameters()}
        self.blocks = resolve(describe(params), LAYOUT)
        tx = build(recipe, layout=LAYOUT)

        def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.update = jax.jit(update)
        with jax.enable_x64():
            self.params = jax.device_put(self._in_float64(params))
            self.state = tx.init(self.params)

    def _in_float64(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)

    def _by_name(self, tree: Any) -> dict[str, NDArray[np.float64]]:
        leaves = jax.tree.leaves(self._in_float64(tree))
        return {
            block.tensors[0].name: block.to_logical(
                np, [leaves[view.index] for view in block.views]
            )[0]
            for block in self.blocks
        }

    def step(self, grads: Any, result: Result) -> None:
        with jax.enable_x64():
            self.params, self.state = self.update(self.params, self.state, self._in_float64(grads))
        for name, g in self._by_name(grads).items():
            self.model.get_parameter(name).grad = torch.from_numpy(g.copy())
        self.optimizer.step()
        self.scheduler.step()
        worst, steps = 0.0, len(result.errors) + 1
        for name, ours in self._by_name(self.params).items():
            start = self.start[name]
            changes = ours - start, self.model.get_parameter(name).detach().numpy() - start
            worst = max(worst, contract.update_error(*changes, start, steps=steps, eps=0))
            error = contract.update_error(*changes, start, steps=steps, eps=2.0**-52)
            result.within_contract &= error <= contract.FLOAT64
        result.errors.append(worst)


def draw_batches(
    rng: np.random.Generator, tokens: NDArray[np.int32], context: int, count: int
) -> NDArray[np.int32]:
    """Random stretches of the text, each with one more token than the model reads."""
    starts = rng.integers(len(tokens) - context, size=(count, BATCH, 1))
    return np.asarray(tokens[starts + np.arange(context + 1)])


def flax_loss_of(params: Any, model: FlaxModel, batch: jax.Array) -> Any:
    """The cross-entropy of each next token, in float32 whatever the weights' dtype."""
    logits = jax.numpy.asarray(model.apply(params, batch[:, :-1]), "float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def train(
    recipe: Recipe,
    tokens: NDArray[np.int32],
    steps: int,
    switch_at: int | None,
    progress: Progress,
) -> Result:
    """Train the demo's model in both frameworks.

    Args:
        recipe: What both runs follow.
        tokens: The text.
        steps: The number of updates.
        switch_at: The step at which two more Flax runs start from torch's weights: one with its
            optimizer's state, and one with a new state.
        progress: It is called after each step.
    """
    size, rng = Size(vocabulary=int(tokens.max()) + 1), np.random.default_rng(0)
    torch.manual_seed(0)
    model, twin = TorchModel(size), FlaxModel(size)
    shapes = jax.eval_shape(twin.init, jax.random.key(0), np.zeros((1, size.context), np.int32))
    params = parity.weights_to_flax(model, shapes, layout=LAYOUT)

    optimizer, scheduler = optx_torch.build(recipe, model)
    tx = build(recipe, layout=LAYOUT)

    @jax.jit
    def flax_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array, Any]:
        loss, grads = jax.value_and_grad(flax_loss_of)(params, twin, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    runs = {"Flax": (params, tx.init(params))}
    replay, result = _Replay(recipe, model, params), Result()
    for step, batch in enumerate(draw_batches(rng, tokens, size.context, steps)):
        if step == switch_at:
            moved = parity.weights_to_flax(model, shapes, layout=LAYOUT)
            state = parity.to_optax(model, optimizer, moved, tx, scheduler=scheduler, layout=LAYOUT)
            runs |= {CARRIED: (moved, state), DROPPED: (moved, tx.init(moved))}

        for name, run in runs.items():
            params, state, flax_loss, grads = flax_step(*run, batch)
            runs[name] = params, state
            result.losses.setdefault(name, []).append(float(flax_loss))
            if name == "Flax":
                result.rates["Flax"].append(float(state.learning_rate))
                replay.step(grads, result)

        text = torch.from_numpy(batch).long()
        loss = torch.nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        result.losses.setdefault("torch", []).append(loss.item())
        result.rates["torch"].append(optimizer.learning_rate)
        progress("training", (step + 1) / steps)
    return result
