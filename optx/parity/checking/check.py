"""The migration check."""

from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.adapters.optax_state import check_transformation
from optx.parity.adapters.torch_precision import in_float64
from optx.parity.adapters.torch_setup import MakeOptimizer, undisturbed
from optx.parity.checking.causes.investigation import Investigation, Progress
from optx.parity.checking.real_labels import real_labels
from optx.parity.checking.report import Report
from optx.parity.checking.runners.jax_side import JaxSide
from optx.parity.checking.runners.torch_side import TorchSide
from optx.parity.checking.space import make_space
from optx.parity.pairing.matching import pair
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.layout import Layout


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
) -> Report:
    """Feed a torch optimizer and an Optax chain the same gradients, and name what differs.

    Both are black boxes, and run in float64 on the CPU. There is no data and no forward pass; the
    model, the random state and JAX's settings stay as they were.

    Args:
        model: The torch model. It may be on the `meta` device.
        make_optimizer: Takes a copy of the model, and returns an optimizer or
            `(optimizer, scheduler)`. Either may be a list, or home-made with only `step`.
        params: The Flax parameters, or their `jax.eval_shape`.
        tx: The Optax transformation.
        layout: How the two pair up, where `match` cannot tell.
        total_steps: The run's length. With it, the learning rate is compared at every step.
        torch_clip_norm: The limit, if the torch loop calls `clip_grad_norm_` itself.
        progress: Called with the name of a stage and the share of it that is done.
    """
    total = None if total_steps is None else checks.whole("total_steps", total_steps, least=1)
    clip_norm = checks.optional(checks.positive)("torch_clip_norm", torch_clip_norm)
    check_transformation(tx)
    space = make_space(pair(model, params, layout), params)
    if not space.size:
        raise OptxError("the model has no parameters")
    with ExitStack() as stack:
        cpu = jax.default_device(jax.devices("cpu")[0])
        for context in (
            undisturbed(),
            in_float64(),
            jax.enable_x64(),
            cpu,
            np.errstate(all="ignore"),
        ):
            stack.enter_context(context)
        real = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), "float64"), params)
        if space.shrunk:
            stack.enter_context(real_labels(tx, real))
        sides = TorchSide(model, make_optimizer, space, clip_norm), JaxSide(tx, space)
        investigation = Investigation(sides, total, progress or (lambda stage, done: None))
        if space.shrunk:
            investigation.notes.append(
                "groups and masks come from the real shapes and the numbers from small stand-ins; "
                "not covered: constants that fit the real sizes only, such as a Muon factor"
            )
            if sides[1].depends_on_sizes(real):
                investigation.notes.append(
                    "not covered: the Optax chain does something else on the real shapes than on "
                    "the stand-ins, outside its masks and labels"
                )
        return investigation.report()
