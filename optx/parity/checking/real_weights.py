"""Run both sides from the model's weights: in float64, and then in their own dtypes.

The other runs start from made-up values, on gradients that average out. These push each weight one
way for many steps, and compare where it gets to. That shows a bound that only real weights reach,
and updates that rounding loses: neither shows in a single step of a float64 copy.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx.parity.adapters.torch_precision import default_dtype
from optx.parity.arrays import Array, from_leaves, has_values, to_numpy
from optx.parity.checking import gradients, tolerances, traces
from optx.parity.checking.comparison import Sides
from optx.parity.checking.jax_side import JaxSide, trace_unchanged, with_its_own_parameters
from optx.parity.checking.proxies import Equivalence, Inputs
from optx.parity.checking.space import NARROW_FLOATS, Representatives
from optx.parity.checking.trial import Trial
from optx.parity.report import Finding
from optx.spec.errors import listing
from optx.spec.text import counted
from optx_torch.model import describe
from optx_torch.parallel import shards

_MOST_STEPS, _MOST_WORK = 1000, 10**7
"""The longest of these runs, and its elements × steps."""
_LARGEST_WEIGHT = 1e4
"""A tensor with a larger one is taken for memory that was never filled."""
_FLOAT32_STEP = 2 * float(np.finfo(np.float32).eps)
"""The share of a parameter that one step in float32 may round away."""


class Bias(NamedTuple):
    """Gradients whose mean is not 0. Their size changes tenfold from step to step."""

    mean: float
    noise: float


_UP, _DOWN = Bias(-3.0, 1.5), Bias(3.0, 1.5)
_FAINT = Bias(2.5e-5, 1e-4)
"""As in real training: near the dtypes' ε, and so noisy that Adam's step is 1/4 of its rate."""


class Gap(NamedTuple):
    """Where a tensor first is too far apart, and its element that is furthest apart at the end."""

    first_step: int
    last_step: int
    start: float
    in_torch: float
    in_jax: float


def length(trial: Trial) -> int:
    """The number of steps in these runs."""
    affordable = max(gradients.SHORT_RUN_STEPS, _MOST_WORK // trial.representatives.size)
    return min(trial.steps, _MOST_STEPS, affordable)


def find_differences(trial: Trial) -> list[Finding]:
    """What differs between two sides that agree in the trial's runs."""
    inputs, dtypes = trial.inputs, {}
    for name, block in trial.space.blocks.items():
        in_jax = block.views[0].leaf.dtype
        in_jax = in_jax if inputs.has_x64 else in_jax.replace("float64", "float32")
        dtypes[name] = inputs.pairing.tensors.get(name, block.tensors[0]).dtype, in_jax
    # A tensor's extremes stand for those of its like, so a single number must stand for itself.
    alike = trial.representatives.of
    tensors = Representatives.by(
        trial.space, lambda name: (alike[name], dtypes[name], trial.space.count(name) > 1 or name)
    )
    values = _starting_values(inputs, tensors)
    for biases in [(_UP, _DOWN)] if trial.dry_run.independent else [(_UP,), (_DOWN,)]:
        trial.progress("comparing from the model's weights", (biases[0] is _DOWN) / 2)
        if gaps := _gaps(trial.sides, trial, tensors, values, biases, None):
            fix = "Look for a bound on the weights, or another rule that depends on their values."
            return [_finding("unexplained", "From the model's weights", gaps, fix)]

    for name, where in tensors.slices.items():  # Both sides must hold the very same numbers.
        for dtype in dtypes[name]:
            values[where] = values[where].astype(_float_type(dtype))
    with default_dtype(inputs.default_dtype):
        sides = _in_their_own_dtypes(trial)
        for bias in (_UP, _FAINT):
            trial.progress("comparing in the model's dtypes", (bias is _FAINT) / 2)
            if gaps := _gaps(sides, trial, tensors, values, [bias], dtypes):
                return list(_precision_findings(gaps, dtypes, bias))
    return []


def _float_type(dtype: str) -> np.dtype[np.generic]:
    return jnp.dtype(dtype if dtype in NARROW_FLOATS else "float64")


def _weights(inputs: Inputs) -> Iterator[tuple[str, Array]]:
    """torch's weights, or Flax's if torch has none. Of a sharded one, this process's part."""
    real = {t.name: p.detach() for p, t in describe(inputs.model).items() if has_values(p)}
    for name, p in real.items():
        if p.is_floating_point() and p.dtype.itemsize > 1:
            yield name, to_numpy(shards.local(p, p))
    leaves = jax.tree.leaves(inputs.params)
    for block in inputs.pairing.blocks if not real else ():
        if all(has_values(leaves[view.index]) for view in block.views):
            yield from from_leaves(block, leaves)


def _starting_values(inputs: Inputs, tensors: Representatives) -> Array:
    """The weights. A proxy has the first of them, and the extremes of all that it stands for."""
    values = gradients.starting_values(np.random.default_rng(13), tensors.size)
    extremes: dict[str, list[float]] = {}
    for name, weights in _weights(inputs):
        if name not in tensors.of or not weights.size:
            continue
        bounds, first = [float(weights.min()), float(weights.max())], tensors.of[name]
        if np.abs(bounds).max() < _LARGEST_WEIGHT:
            extremes.setdefault(first, []).extend(bounds)
            if name == first:
                count = tensors.space.count(name)
                values[tensors.slices[name]] = np.resize(weights.flat[:count], count)
    for name, bounds in extremes.items():
        own = values[tensors.slices[name]]
        order = np.argsort(own)
        own[order[[0, -1]]] = min(bounds), max(bounds)
    return values


def _in_their_own_dtypes(trial: Trial) -> Sides:
    inputs, shapes = trial.inputs, trial.shapes
    space, tx = trial.space, with_its_own_parameters(inputs.tx)
    # Masks by size hold only where the chain is traced at the real sizes, as it was in float64.
    is_resized = shapes.equivalence is Equivalence.SAME_OPERATIONS
    with jax.enable_x64(inputs.has_x64):
        params = (inputs.real_space if is_resized else space).abstract_tree(own_dtypes=True)
        chain = trace_unchanged(tx, params)
    if chain and is_resized:
        chain = traces.on_other_lengths(chain, shapes.lengths)
    jax_side = JaxSide(tx, space, chain, own_dtypes=True)
    jax_side.micro_steps = trial.sides.jax.micro_steps
    real_groups = trial.sides.torch.real_groups
    torch_side = inputs.torch_side(space, real_groups=real_groups, own_dtypes=True)
    torch_side.is_stock = trial.dry_run.stock
    return Sides(torch_side, jax_side)


def _gaps(
    sides: Sides,
    trial: Trial,
    tensors: Representatives,
    values: Array,
    biases: Sequence[Bias],
    dtypes: dict[str, tuple[str, str]] | None,
) -> dict[str, Gap]:
    """The tensors that get too far apart.

    Args:
        sides: Those to run.
        trial: The runs in which they agreed.
        tensors: Those that get weights and gradients of their own.
        values: Their weights.
        biases: One for each run.
        dtypes: Each tensor's in torch and in JAX, or `None` if the sides are in float64.
    """
    rng, steps = np.random.default_rng(14), length(trial)
    noise, sizes = rng.standard_normal((steps, tensors.size)), 10 ** -rng.random((steps, 1))
    grads = np.stack([sizes * (bias.mean + bias.noise * noise) for bias in biases])
    starts = np.stack([values] * len(biases))
    torch_run = sides.torch.start(tensors, starts)
    found: dict[str, Gap] = {}
    for own, before, torch_moves in zip(grads, *torch_run.advance(grads), strict=True):
        # Stochastic rounding reads the gradient's bits, which a mean of unequal ones would change.
        is_exact = dtypes is not None and torch_run.rounds_stochastically
        jax_run = sides.jax.start(tensors, values, equal_micro_batches=is_exact)
        jax_moves, columns = jax_run.advance(own, before), jax_run.columns
        bits = min(sides.jax.precision, torch_run.widening.narrowest if dtypes else 64)
        share = tolerances.OWN_DTYPES if dtypes or bits < 64 else tolerances.FROM_REAL_WEIGHTS
        share = tolerances.OWN_16_BIT_STATE if bits <= 16 else share
        for names, where in zip(columns.names, columns.slices, strict=True):
            sources = columns.sources[where]
            moves = np.stack([torch_moves[:, sources], jax_moves[:, where]])
            types = map(_float_type, dtypes[names[0]] if dtypes else ["float64"])
            coarsest = max(types, key=lambda dtype: float(jnp.finfo(dtype).eps))
            if gap := _gap(values[sources], moves, coarsest, share, trial.negligible(names[0])):
                found = dict.fromkeys(names, gap) | found
    return found


def _gap(
    start: Array, moves: Array, dtype: np.dtype[np.generic], share: float, negligible: float
) -> Gap | None:
    """Compare one tensor's two paths, less what rounding accounts for.

    Args:
        start: Its elements.
        moves: For each side, each step's change of each.
        dtype: The coarser of its two dtypes.
        share: How far the sides may be apart, as a share of the way that they have come.
        negligible: The norm of a gap that does not matter, for each step.
    """
    # From a step at which both sides overflow, there is nothing to compare.
    overflows = (~np.isfinite(moves).all(axis=2)).all(axis=0)
    if not (steps := int(np.argmax(np.append(overflows, True)))):
        return None
    moves, counts = moves[:, :steps], np.arange(1, steps + 1)
    paths = start + np.cumsum(moves, axis=1)
    sizes, largest = np.fmax.reduce(np.abs(paths)), np.fmax.reduce(np.abs(moves))
    eps = float(jnp.finfo(dtype).eps)
    rounding = min(2 * eps, _FLOAT32_STEP) * np.cumsum(sizes, axis=0)
    if dtype.itemsize == 2:
        share = tolerances.OWN_16_BIT_PARAMETERS
        rounding += eps * 2 ** np.floor(np.log2(sizes))
    if share > tolerances.OWN_DTYPES:  # 16 bits may turn one step around, as under Lion.
        rounding += 2 * np.maximum.accumulate(largest * (moves[0] * moves[1] < 0))
    excess = np.maximum(np.abs(paths[0] - paths[1]) - rounding, 0)
    way = np.fmax.reduce(np.linalg.norm(np.cumsum(np.abs(moves), axis=1), axis=2))
    is_close = np.linalg.norm(excess, axis=1) <= share * way + negligible * counts
    is_close &= np.isfinite(paths).all(axis=(0, 2))
    if is_close.all():
        return None
    worst = int(np.argmax(np.nan_to_num(excess[-1], nan=np.inf)))
    return Gap(int(np.argmin(is_close)), steps, float(start[worst]), *paths[:, -1, worst].tolist())


def _finding(cause: str, setting: str, gaps: dict[str, Gap], fix: str) -> Finding:
    """`setting` begins the message, and says how the sides were run."""
    name = min(gaps, key=lambda name: gaps[name].first_step)
    gap = gaps[name]
    message = (
        f"{setting}, the sides move {listing(gaps, 3)} apart. In {counted(gap.last_step, 'step')}, "
        f"an element of {name} goes from {gap.start:.6g} to {gap.in_torch:.6g} in torch, and to "
        f"{gap.in_jax:.6g} in JAX."
    )
    return Finding(cause, tuple(gaps), message, None, None, fix, gap.first_step)


def _precision_findings(
    gaps: dict[str, Gap], dtypes: dict[str, tuple[str, str]], bias: Bias
) -> Iterator[Finding]:
    """One finding for each pair of dtypes."""
    for in_torch, in_jax in sorted({dtypes[name] for name in gaps}):
        own = {name: gap for name, gap in gaps.items() if dtypes[name] == (in_torch, in_jax)}
        if not all(np.isfinite([gap.in_torch, gap.in_jax]).all() for gap in own.values()):
            fix = (
                "Look for a setting or state that is too narrow: optax.inject_hyperparams rounds "
                "a β₂ of 0.999 to 1 in bfloat16, unless it gets hyperparam_dtype=jnp.float32."
            )
        elif "16" in in_torch + in_jax:
            fix = (
                "Give both sides the same dtypes, and Kahan summation or stochastic rounding on "
                "both or on neither: optx.kahan() at the end of a chain adds the first."
            )
        else:
            fix = "Look for 16-bit state, or for a setting such as ε that follows the dtype."
        setting = (
            f"The sides agree in float64, but with {in_torch} in torch and {in_jax} in JAX, on "
            f"gradients of about {bias.noise:g}"
        )
        finding = _finding("precision", setting, own, fix)
        yield dataclasses.replace(finding, torch_value=in_torch, jax_value=in_jax)
