"""Put the differences in the forward pass into words."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence, Sized

from optx.parity.comparing.forward import Difference
from optx.parity.comparing.gradients import Gradients
from optx.parity.comparing.paired_models import PairedModels, module_of
from optx.parity.pairing.torch_run import Recording
from optx.parity.report import Finding
from optx.spec.errors import listing
from optx.spec.tensors import fold
from optx.spec.text import counted

_USUAL_FAULTS = {
    "inside": "Compare that module's settings and its formula.",
    "between": "Compare what the models compute there: masks, positions, scales, activation "
    "functions, residual connections and the order of axes.",
    "example": "Check that both functions get the same example, and prepare it alike.",
    "loss": "Compare the models' last operations, such as a residual connection, and then the "
    "labels, the masks, the weights of the terms and what is averaged over.",
}


def of_differences(
    pair: PairedModels, differences: Sequence[Difference], moved: Collection[str]
) -> Iterator[Finding]:
    """One for each cause, or for each place in the repeated blocks where none is known.

    Args:
        pair: The two models.
        differences: What the forward passes found.
        moved: The buffers that torch's step changes.
    """
    groups: dict[Hashable, list[Difference]] = {}
    for x in sorted(differences, key=lambda x: x.step):
        own = fold(_explanation(pair, x, moved)[0]) or x.place.kind
        key = next((key for key, (first, *_) in groups.items() if _recurs(first, x)), own)
        groups.setdefault(key, []).append(x)
    for first, *others in groups.values():
        why, theirs, ours, fix = _explanation(pair, first, moved)
        subject = "the activations" if first.place.at else "the losses"
        size = f"by {first.gap:.2g} of their size" if first.gap < math.inf else "and are not finite"
        later = {x.place.at for x in others} - {first.place.at}
        also = f" and at {counted(len(later), 'more such place')}" if later else ""
        message = (
            f"With {first.weights} weights on both sides, {subject} differ {size}, beginning "
            f"{pair.describe(first.place)}{also}. {why}"
        ).strip()
        parameters, gap = pair.parameters_at(x.place for x in (first, *others)), first.gap
        cause = "forward" if first.place.at else "loss"
        yield Finding(cause, parameters, message, theirs, ours, fix, gap=gap)


def _recurs(first: Difference, later: Difference) -> bool:
    """Whether both follow the same module of two blocks, and differ alike.

    A fault at the end of each block shows in the next, and after the last block in another layer.
    """
    places = first.place, later.place
    if any(place.is_inside or not place.after for place in places):
        return False
    a, b = (module_of(place.after[-1]) for place in places)
    values = {x.cause and f"{x.cause.torch_value} {x.cause.jax_value}" for x in (first, later)}
    return a != b and fold(a) == fold(b) and len(values) == 1


def _explanation(
    pair: PairedModels, difference: Difference, moved: Collection[str]
) -> tuple[str, str | float | None, str | float | None, str]:
    """The cause if it is known, both sides' values, and the fix."""
    place, cause = difference.place, difference.cause
    if cause:
        return cause.message, cause.torch_value, cause.jax_value, cause.fix
    mean = f"{module_of(place.at or '')}.running_mean".removeprefix(f"{place.at}.")
    if place.is_inside and mean in pair.leaves_of:
        program = pair.program
        is_read = program.upstream[program.graph.outputs[0]] >> pair.leaves_of[mean][0] & 1
        if is_read == (mean in moved):
            theirs, ours = ("batch", "running") if is_read else ("running", "batch")
            why = f"torch normalises by the {theirs} statistics, and JAX by the {ours} statistics."
            mode = "eval" if is_read else "train"
            fix = f"Pass use_running_average={not is_read}, or call model.{mode}()."
            return why, theirs, ours, fix
    kind = "inside" if place.is_inside else "between" if place.after else "example"
    return "", None, None, _USUAL_FAULTS[kind if place.at else "loss"]


def notes(
    pair: PairedModels,
    recording: Recording,
    gradients: Gradients,
    moved: Collection[str],
    updated: Sized,
) -> Iterator[str]:
    """What was turned off, what was not compared, and differences that are no faults.

    Args:
        pair: The two models.
        recording: torch's run under random weights.
        gradients: Both sides' gradients in that run.
        moved: The buffers that torch's step changes.
        updated: The leaves of state whose new values the JAX function shows.
    """
    tensors = pair.models.torch.tensors
    twins = {module_of(x): pair.in_flax(x, module=True).replace("/", ".") for x in pair.leaves_of}
    if crossed := [f"{x} is Flax's {twin}" for x, twin in twins.items() if x != twin in twins]:
        yield (
            f"The names are crossed: by its use, torch's {listing(crossed, 2)}. Weights that are "
            "copied by name give another function, so copy them with report.layout."
        )
    if recording.dropout or pair.program.dropout:
        theirs, ours = (
            ", ".join(dict.fromkeys(f"{x:.3g}" for x in sorted(rates))) or "none"
            for rates in (recording.dropout, pair.program.dropout)
        )
        yield f"Dropout was turned off. Its rates are {theirs} in torch, and {ours} in JAX."
    if moved and not (updated and all(name in pair.leaves_of for name in moved)):
        left = [name for name in moved if not updated or name not in pair.leaves_of]
        yield (
            f"torch's step changes {listing(left, 2)}, which was not compared. For that, pass all "
            "the variables, and have the JAX function return (loss, changed collections)."
        )
    paired = [name for name in gradients.sums if name in pair.leaves_of]
    if frozen := [x for x in paired if not tensors[x].trainable and gradients.sums[x].jax]:
        yield (
            f"Frozen in torch, with a gradient in JAX: {listing(frozen, 3)}. The Optax chain must "
            "leave them as they are."
        )
    if unused := [name for name in paired if name not in recording.touched]:
        yield f"The batch does not reach {listing(unused, 3)}."
    if summands := pair.models.torch.summands:
        yield (
            f"torch adds {listing(summands, 2)} to another bias, and Flax has one bias for both. "
            "torch trains both, so their sum moves twice as far."
        )
    if pair.program.has_16_bit_constants:
        yield (
            f"JAX's trace has constants in 16 bits, so gaps below {pair.tolerance:g} in "
            f"activations and {gradients.tolerance:g} in gradients were taken for rounding."
        )


def of_unpaired(pair: PairedModels, gradients: Gradients) -> Iterator[Finding]:
    """The parameters that get a gradient, and that only one side has."""
    in_torch = [x for x in gradients.sums if x in pair.models.torch.tensors]
    twin, used = pair.models.flax, {leaf for step in pair.program.steps for leaf in step.leaves}
    # A kernel without a twin is given zeros, which may well take its own gradient away.
    kernels = {twin.labels[leaf] for leaf in used if twin.leaves[leaf].is_kernel}
    in_jax = [x for x in gradients.sums if x not in in_torch]
    in_jax = [x for x in in_jax if x in kernels or not gradients.is_zero(x, "jax")]
    in_torch = [
        x for x in in_torch if x not in pair.leaves_of and not gradients.is_zero(x, "torch")
    ]
    fix = "See whether one side has a bias or a layer that the other lacks, or ties two weights."
    if in_torch:
        message = f"torch trains {listing(in_torch, 4)}, for which no twin was found in JAX."
        yield Finding("forward", tuple(in_torch), message, "present", "missing", fix)
    if in_jax:
        message = f"JAX trains {listing(in_jax, 4)}, for which no twin was found in torch."
        yield Finding("forward", tuple(in_jax), message, "missing", "present", fix)
