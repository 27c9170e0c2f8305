"""The fast path: an algorithm runs on each leaf as it is stored, with no change of layout.

One pass notes the arrays whose means or orthogonalisations the update asks for. Those are worked
out across a block's leaves, and across blocks for Muon. A second pass is handed the results.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optx.spec.algorithms import Muon, reach
from optx.spec.algorithms.ops import Array, Axes, Ops
from optx.transforms import leaf_inputs, muon
from optx.transforms.leaf_inputs import LeafInputs, Rule
from optx.transforms.tasks import Task, layer_sums, spread

Result = tuple[jax.Array, dict[str, jax.Array]]
"""A leaf's update and its new state."""


class _TwoPassOps(Ops):
    def __init__(
        self, inputs: LeafInputs, answers: Sequence[jax.Array] | None, size: int = 1
    ) -> None:
        super().__init__(jnp)
        self._inputs, self._answers, self._size = inputs, answers, size
        self.operands: list[jax.Array] = []

    def mean(self, x: Array, axis: Axes = None) -> Array:
        self.operands.append(x)
        return x if self._answers is None else self._answers[len(self.operands) - 1]

    def sum(self, x: Array, axis: Axes = None) -> Array:
        return self.mean(x) * float(self._size)

    def _gradient_again(self, g: Array) -> Array:
        if self._inputs.clip is None:
            return g
        # The same factor in another spelling: XLA would store a product that two kernels share.
        return self._inputs.g.astype(g.dtype) * jnp.minimum(self._inputs.clip, 2).astype(g.dtype)

    def _muon_direction(self, u: Array, muon: Muon) -> Array:
        return self.mean(u)


def step(
    tasks: Sequence[Task], rules: Sequence[Rule], inputs: Sequence[Sequence[LeafInputs]]
) -> list[list[Result]]:
    """For each task, the result for each of its block's leaves."""
    answers: list[list[list[jax.Array]]] = []
    for task, rule, leaves in zip(tasks, rules, inputs, strict=True):
        if reach(task.algorithm) == "elements":
            answers.append([[] for _ in leaves])
            continue
        operands = [_operands(rule, leaf) for leaf in leaves]
        answers.append(_means(task, operands) if reach(task.algorithm) == "means" else operands)
    jobs = {
        i: muon.Job(
            task.algorithm,
            task.dtype,
            task.block,
            [u for (u,) in answers[i]],
            [leaf.g if leaf.p is None else leaf.p for leaf in inputs[i]],
            inputs[i][0].settings.get("ns_steps"),
        )
        for i, task in enumerate(tasks)
        if reach(task.algorithm) == "matrix" and isinstance(task.algorithm, Muon)
    }
    for i, arrays in zip(jobs, muon.orthogonalize(list(jobs.values())), strict=True):
        answers[i] = [[x] for x in arrays]
    return [
        [
            _update(rule, task.block.tensors[0].size, leaf, own)
            for leaf, own in zip(leaves, answered, strict=True)
        ]
        for task, rule, leaves, answered in zip(tasks, rules, inputs, answers, strict=True)
    ]


def _means(task: Task, operands: list[list[jax.Array]]) -> list[list[jax.Array]]:
    """From each leaf's operands to their means over each logical tensor, shaped for each leaf."""
    views, size = task.block.views, float(max(task.block.tensors[0].size, 1))
    means = [
        functools.reduce(jnp.add, map(layer_sums, views, parts)) / size
        for parts in zip(*operands, strict=True)
    ]
    return [[spread(view, mean) for mean in means] for view in views]


# These two are jitted so that leaves of one shape share a trace.
@functools.partial(jax.jit, static_argnums=0)
def _operands(rule: Rule, inputs: LeafInputs) -> list[jax.Array]:
    ops = _TwoPassOps(inputs, None)
    leaf_inputs.run(rule, ops, leaf_inputs.widened(rule, inputs))
    return ops.operands


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(rule: Rule, size: int, inputs: LeafInputs, answers: list[jax.Array]) -> Result:
    wide, ops = leaf_inputs.widened(rule, inputs), _TwoPassOps(inputs, answers, size)
    return leaf_inputs.finish(inputs, *leaf_inputs.run(rule, ops, wide))
