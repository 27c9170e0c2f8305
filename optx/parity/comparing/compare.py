"""The comparison of two models, from pairing them to the report."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from optx.parity.comparing import initialization
from optx.parity.comparing.losses import TracedLoss, trace_loss
from optx.parity.comparing.paired_models import PairedModels
from optx.parity.comparing.runs import Runs, record_loss
from optx.parity.pairing.jax_run import make_program
from optx.parity.pairing.layouts import unpaired, write_layout
from optx.parity.pairing.matching import (
    Forward,
    check_functions,
    pairings_by_use,
    read_for_running,
    running_both,
)
from optx.parity.pairing.torch_run import TorchRunner
from optx.parity.report import ModelEvidence, Report
from optx.spec import checks
from optx.spec.errors import listing
from optx.spec.layout import Layout

_CAUSES = ("forward", "loss", "gradient", "statistics", "initialization")


@checks.checked_keywords
def compare(
    model: torch.nn.Module, variables: Any, *, loss: Forward, layout: Layout | None = None
) -> Report:
    """Run a torch model and its JAX twin on one batch, and name the places where they differ.

    The two are paired as in `match`, and get the same weights. Their activations, their loss, every
    gradient and the statistics after one step are compared. Where both hold real values, so is the
    way they start. Copies run, in float64 on the CPU and with dropout off; neither model changes.

    Args:
        model: The torch model, on any device and in the mode that you train it in.
        variables: The Flax parameters, linen's variables with all their collections, or NNX state.
            They may come from `jax.eval_shape`.
        loss: Two functions that compute the loss on the same batch: one of the torch model, and
            one of a tree like `variables`. The second may return `(loss, changed collections)`.
        layout: What is known already of how the two pair up.

    Returns:
        A report whose findings have the causes `"forward"`, `"loss"`, `"gradient"`, `"statistics"`
        and `"initialization"`. Its `layout` is the best that was found, even if the models differ.

    Raises:
        OptxError: If either function raises, or returns no loss.

    Examples:
        >>> import jax
        >>> model, x = torch.nn.Linear(2, 3, bias=False), torch.tensor([[1.0, 2.0], [3.0, -1.0]])
        >>> shapes = {"kernel": jax.ShapeDtypeStruct((2, 3), "float32")}
        >>> loss = (lambda model: model(x).exp().mean(),
        ...         lambda p: jax.numpy.exp(x.numpy() @ p["kernel"]).sum())
        >>> (finding,) = compare(model, shapes, loss=loss).findings
        >>> finding.cause, finding.jax_value / finding.torch_value
        ('loss', 6.0)
    """
    check_functions("loss", loss)
    models = read_for_running(model, variables, layout)
    traced = trace_loss(loss[1], models.flax)
    with running_both():
        return Report(
            [],
            [],
            _models=_compare(TorchRunner(model, torch.enable_grad()(loss[0]), models), traced),
        )


def _compare(runner: TorchRunner, traced: TracedLoss) -> ModelEvidence:
    models, random, program = runner.models, runner.random_weights(), make_program(traced.loss)
    recording, attempts = record_loss(runner, random), []
    for pairing in pairings_by_use(models, program, recording, random, overwrites=True):
        attempts.append(pairing)
        if not pairing.misses:
            break
    chosen, proved, unproved, _ = min(attempts, key=lambda pairing: pairing.misses)
    pair = PairedModels(models, chosen, program)
    runs = Runs(runner, pair, traced)
    weights = runs.paired(random)
    if not all(np.isfinite(x).all() for x in (*recording.outputs, *recording.gradients.values())):
        runs.doubt = (
            "Under random weights, torch's loss or its gradient is not finite. Try another batch."
        )
    elif left := _left_alike(pair):
        runs.doubt = (
            f"No layout was found for {listing(left)}, though both sides have as many parameters "
            "left. The models may well be the same: pass layout=, or store those as torch does."
        )
    else:
        runs.run(weights, recording if weights is random else record_loss(runner, weights))
    if runs.doubt or any(x.cause in ("forward", "loss") for x in runs.findings):
        proved, unproved = set(), set(chosen)
    layout, _ = write_layout(models, chosen, proved)
    return ModelEvidence(
        sorted(
            [*runs.findings, *initialization.findings(pair)],
            key=lambda x: _CAUSES.index(x.cause),
        ),
        runs.notes,
        runs.doubt,
        replace(layout, unproved=[models.flax.labels[leaf] for leaf in sorted(unproved)]),
        [name for name in models.torch.parameters if name in pair.leaves_of],
        runs.activation_gaps,
        runs.gradient_gaps,
        runs.stopped,
    )


def _left_alike(pair: PairedModels) -> list[str]:
    """The parameters without a twin, if the same number of weights is left on each side."""
    model, twin = pair.models.torch, pair.models.flax
    ours = sum(
        x.size for name, x in model.parameters.items() if x.trainable and name not in pair.leaves_of
    )
    theirs = [x for i, x in enumerate(twin.leaves) if i not in pair.chosen and i not in twin.state]
    has_a_matrix = any(len(leaf.shape) > 1 for leaf in theirs)
    if has_a_matrix and ours == sum(math.prod(leaf.shape) for leaf in theirs):
        return unpaired(pair.models, pair.chosen, only_required=True)
    return []
