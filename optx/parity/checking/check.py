"""The migration check."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import optax
import torch

from optx.parity.adapters.optax_state import length_of_recipes
from optx.parity.adapters.torch_setup import MakeOptimizer
from optx.parity.adapters.user_code import UserCodeError, in_float64_on_the_cpu
from optx.parity.arrays import spans_processes
from optx.parity.checking.proxies import MOST_ELEMENTS, Inputs, uniform_lengths
from optx.parity.checking.verdict import reach_verdict
from optx.parity.comparing.compare import compare
from optx.parity.pairing.matching import Forward, Pairing, pair
from optx.parity.pairing.models import read_params
from optx.parity.report import Evidence, Report
from optx.progress import Progress
from optx.spec import checks
from optx.spec.errors import OptxError, listing
from optx.spec.layout import Layout, check_layout
from optx_torch.model import describe


@checks.checked_keywords
def check(
    model: torch.nn.Module,
    make_optimizer: MakeOptimizer,
    params: Any,
    tx: Any,
    *,
    layout: Layout | None = None,
    total_steps: int | None = None,
    torch_clip_norm: float | None = None,
    progress: Progress | None = None,
    loss: Forward | None = None,
    variables: Any = None,
) -> Report:
    """Run a torch optimizer and an Optax chain on the same gradients, and name what differs.

    Both are black boxes, and run on the CPU: in float64, and then as they are, from the model's
    weights and in its dtypes. That needs no data and no forward pass. With `loss`, the models are
    compared too. The model, the random state and JAX's settings stay as they were.

    Args:
        model: The torch model. It may be on any device, `meta` included.
        make_optimizer: Takes a copy of the model, and returns an optimizer or
            `(optimizer, scheduler)`. Either may be a list, or home-made with only `step`. The
            scheduler may also be timm's, or a function `fn(step)` that is called before update
            number `step`, from 0. It is called several times, and must start afresh each time.
        params: The Flax parameters, or their `jax.eval_shape`.
        tx: The Optax transformation.
        layout: How the two pair up, where `match` cannot tell.
        total_steps: The run's length. Every step of it is compared. By default it is that of a
            recipe or a scheduler that states one. A run of unknown length is never `same`.
        torch_clip_norm: The limit, if the torch loop calls `clip_grad_norm_` itself.
        progress: Called with the name of a stage and the share of it that is done. By default
            a terminal shows a progress bar.
        loss: The two functions that `compare` takes. The report then covers the models and their
            gradients too, and the optimizers are checked under the layout that it finds.
        variables: The tree that the second of those takes, if that is more than `params`.

    Returns:
        A report whose `verdict` is `"same"`, `"different"` or `"inconclusive"`.

    Raises:
        OptxError: If the parameters cannot be paired, or if either side raises. The message then
            names the side and the step.

    Examples:
        >>> import numpy as np, optax
        >>> model, params = torch.nn.Linear(2, 3, bias=False), {"kernel": np.ones((2, 3))}
        >>> def make_optimizer(model):
        ...     return torch.optim.AdamW(model.parameters(), 1e-3)
        >>> (finding,) = check(model, make_optimizer, params, optax.adamw(1e-3)).findings
        >>> finding.cause, finding.torch_value, finding.jax_value
        ('weight_decay', 0.01, 0.0001)
    """
    total = None if total_steps is None else checks.integer("total_steps", total_steps, least=1)
    clip_norm = checks.optional(checks.positive)("torch_clip_norm", torch_clip_norm)
    checks.transformation("tx", tx)
    if complex_ones := [
        t.name for t in describe(model).values() if t.trainable and "complex" in t.dtype
    ]:
        raise OptxError(
            f"the check cannot compare complex parameters, such as {listing(complex_ones, 3)}. "
            "Expect them to differ: torch's optimizers treat the real and imaginary parts as two "
            "numbers, and Optax's as one, unless wrapped in optax.contrib.split_real_and_imaginary"
        )
    # Reading an array that spans processes would wait for all of them, and one may check alone.
    params = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if spans_processes(x) else x, params
    )
    if loss is None:
        if variables is not None:
            raise OptxError("variables is only for the JAX function of loss, which is missing")
        params, tx = _split(params, tx, check_layout(layout))
        pairing = pair(model, params, layout, buffers=True)
        return _check(
            Inputs(model, make_optimizer, params, tx, pairing, total, clip_norm, progress)
        )

    models = compare(model, params if variables is None else variables, loss=loss, layout=layout)
    params, tx = _split(params, tx, check_layout(models.layout))
    try:
        pairing = pair(model, params, models.layout, buffers=True)
    except OptxError as error:
        doubt = f"The optimizers were not compared, since {str(error).partition('. Pass')[0]}."
        return Report([], [], Evidence(doubt=doubt))._with_models(models)
    tx = _without_gradients(tx, pairing, models._without_gradient)
    inputs = Inputs(model, make_optimizer, params, tx, pairing, total, clip_norm, progress)
    return _check(inputs)._with_models(models)


def _check(inputs: Inputs) -> Report:
    if not any(tensor.size for block in inputs.pairing.blocks for tensor in block.tensors):
        raise OptxError("the model has no parameters")
    with in_float64_on_the_cpu(), inputs.showing_progress() as progress:
        inputs = replace(inputs, total_steps=inputs.total_steps or _known_length(inputs))
        return reach_verdict(inputs, progress)


def _split(params: Any, tx: Any, layout: Layout) -> tuple[Any, Any]:
    """A tree of the parts of each leaf that the layout splits, and `tx` as it acts on that tree."""
    twin = read_params(params).split(layout)
    if not twin.cuts:
        return params, tx
    keys = [leaf.path for leaf in twin.leaves]

    def joined(parts: Any) -> Any:
        return twin.with_arrays({index: parts[key] for index, key in enumerate(keys)})

    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, state = tx.update(joined(grads), state, joined(params))
        # Proxies have other sizes than the real parts.
        cuts, ends = {}, dict.fromkeys(twin.positions, 0)
        for index in twin.cuts:
            start = ends[twin.positions[index]]
            ends[twin.positions[index]] += grads[keys[index]].shape[-1]
            cuts[index] = slice(start, ends[twin.positions[index]])
        return dict(zip(keys, replace(twin, cuts=cuts).arrays_in(updates), strict=True)), state

    on_parts = optax.GradientTransformation(lambda parts: tx.init(joined(parts)), update)
    return dict(zip(keys, twin.arrays, strict=True)), on_parts


def _without_gradients(tx: Any, pairing: Pairing, names: Collection[str]) -> Any:
    """`tx` with zeros for the gradients of those named tensors that are frozen in torch."""
    frozen = {
        name for name in names if name in pairing.tensors and not pairing.tensors[name].trainable
    }
    stopped = {
        view.index
        for block in pairing.blocks
        if all(tensor.name in frozen for tensor in block.tensors)
        for view in block.views
    }

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        leaves, structure = jax.tree.flatten(grads)
        leaves = [jax.numpy.zeros_like(x) if i in stopped else x for i, x in enumerate(leaves)]
        return tx.update(jax.tree.unflatten(structure, leaves), state, params)

    return optax.GradientTransformation(tx.init, update) if stopped else tx


def _known_length(inputs: Inputs) -> int | None:
    """The longest run that torch's set-up or the chain is made for, if either states one."""
    space, lengths = inputs.real_space, []
    if space.size > MOST_ELEMENTS:
        space = inputs.proxy_space(uniform_lengths(inputs.pairing))
    # The runs report a failure, if it is not due to the shapes.
    with suppress(UserCodeError):
        lengths.append(inputs.torch_side(space).set_up().known_length())
    with suppress(OptxError):
        lengths.append(length_of_recipes(inputs.tx, inputs.real_space.abstract_tree()))
    return max(filter(None, lengths), default=None)
