"""The probe steps, with which a conversion verifies the state and the settings.

Both sides take three steps on copies, with a constant gradient for each leaf. Their updates and the
changes of their moments are compared on a few elements of each tensor.

1. From the converted state. The update shows the state and the rate, and the changes show the βs.
2. From moments of zero, with no gradient. This shows the weight decay alone.
3. From moments and weights of zero, with a gradient below ε. This shows ε alone.

torch's update is read from the parameter, so it steps in float64. In float32, rounding the
parameter would hide the decay at the rates that are usual in fine-tuning.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from optx.parity.adapters.optax_state import MOST_MICRO_STEPS, OptaxState, state_shapes
from optx.parity.adapters.torch_optimizers import State
from optx.parity.adapters.torch_precision import AtLeast
from optx.parity.adapters.torch_setup import is_stock
from optx.parity.adapters.torch_state import TrainedParameter, form_factor
from optx.parity.adapters.user_code import failure, undisturbed
from optx.parity.arrays import Array, device_of, from_leaves, to_numpy, to_tensor
from optx.parity.conversion.placement import PlacedBlock, Placement, read_moments, write_moments
from optx.parity.identify.replay import traits
from optx.spec import contract
from optx.spec.algorithms import Algorithm, Slot, reach, running, soap
from optx.spec.errors import OptxError, listing
from optx.spec.layout.blocks import Block
from optx_torch import RecipeOptimizer
from optx_torch.parallel import shards
from optx_torch.state import COMPENSATION_KEY

_SAMPLES = 512
_TOLERANCE = 3e-3
"""A wrong conversion is off by 0.26 or more; float32 schedules early in a long warm-up, by 1e-3."""
_NARROW_MUON = 0.25
"""Real momenta are not of full rank, so bfloat16 products move Muon's update by up to 0.15."""
_SAMPLES_PER_OUTLIER = 128
"""Rounding may flip the sign that Lion or cautious decay takes of an element that is nearly 0."""
_BLIND_NORM = 1e-2
"""The gradient's global norm, where the state does not tell how large gradients are."""
_SMALLEST_GRADIENT = 1e-15
"""The second moment of a smaller one is subnormal, which XLA flushes to 0 and torch does not."""
_MOMENTA = ("mu", "momentum", "momentum_sum")
_UPDATE = "the update"

_Failures = dict[str, dict[str, float]]
"""By what was compared, the relative error of each tensor on which the two sides disagree."""
_Samples = dict[tuple[str, str], Array]
"""By the tensor's name, and the slot or `_UPDATE`."""
_Steps = dict[tuple[str, str], tuple[Array, Array]]
"""The same, before a step and after it."""


class _Step(NamedTuple):
    """One probe step, with a gradient for each block."""

    gradients: Sequence[float]
    keeps_moments: bool = True
    keeps_weights: bool = True
    description: str = ""


def verified_placement(
    candidates: Sequence[Placement], state: OptaxState, count: int, *, from_torch: bool
) -> Placement:
    """Return the first placement under which both sides take the same probe steps.

    Args:
        candidates: The ways in which the Optax state's arrays might be torch's slots.
        state: The Optax state.
        count: The number of updates made.
        from_torch: Whether torch holds the run. Its moments are then written into `state`.
            Otherwise copies of the torch optimizer are given those of `state`.
    """
    results = []
    for placement in candidates:
        if not (failures := _probe(placement, state, count, from_torch)):
            return placement
        results.append(failures)
    parts = []
    for what, errors in min(results, key=lambda each: sum(map(len, each.values()))).items():
        worst = sorted(errors, key=errors.__getitem__, reverse=True)
        parts.append(f"{what}: {listing((f'{name} ({errors[name]:.2g})' for name in worst), 3)}")
    raise OptxError(
        f"nothing was converted: a probe step differs in {'; and in '.join(parts)}. So the Optax "
        "chain and the torch optimizer do not do the same at this step, or keep their state in "
        "different ways: optx.parity.check names any difference in their updates"
    )


def _probe(placement: Placement, state: OptaxState, count: int, from_torch: bool) -> _Failures:
    if from_torch:
        write_moments(placement, state, count)
        states = (own.state for placed in placement.blocks for own in placed.trained.values())
    else:
        states = (own.state_from(x, count) for own, x in read_moments(placement, state, count))
    tiny = list(map(_tiny_gradient, placement.blocks))
    steps = [
        _Step(_ordinary_gradients(placement, state, count)),
        _Step([0.0] * len(tiny), False, True, " without a gradient, where the decay shows"),
        _Step(tiny, False, False, " under a tiny gradient, where ε shows"),
    ][: 3 if any(tiny) else 2]
    in_torch: list[_Steps] = [{} for _ in steps]
    weights = jax.tree.leaves(state.params)
    tensors = (
        (number, placed.trained[name], values)
        for number, placed in enumerate(placement.blocks)
        for name, values in from_leaves(placed.block, weights)
        if name in placed.trained
    )
    for (number, own, values), held in zip(tensors, states, strict=True):
        for step, expected in zip(steps, in_torch, strict=True):
            if step.keeps_moments or own.adapter.age(count):
                expected |= _torch_step(own, held, values, count, step, step.gradients[number])

    jax_step = _jax_step(placement, state)
    for step, expected in zip(steps, in_torch, strict=True):
        got, calls = jax_step(step)
        failures = _compare(placement, state, got, expected, step)
        if failures and calls > 1:
            # A `MultiSteps` may sum its micro-batches, and not average them.
            got, _ = jax_step(step._replace(gradients=[g / calls for g in step.gradients]))
            failures = failures if _compare(placement, state, got, expected, step) else {}
        if failures:
            return failures
    return {}


def _ordinary_gradients(placement: Placement, state: OptaxState, count: int) -> list[float]:
    """For each block, a constant that matters beside the moments, yet is not clipped."""
    weights, gradients, limit = jax.tree.leaves(state.params), [], math.inf
    sizes = [sum(tensor.size for tensor in placed.block.tensors) for placed in placement.blocks]
    for block, trained, places in placement.blocks:
        slot = next((name for name in (*_MOMENTA, "nu", "nu_rows") if name in places), None)
        started = [own for own in trained.values() if slot in own.slots and own.adapter.age(count)]
        size = _BLIND_NORM / math.sqrt(max(sum(sizes), 1))
        if slot and started:
            own, (moment, held_as) = started[0], places[slot]
            size = _root_mean(moment, state.leaves, 2 if slot in _MOMENTA else 1) / 2
            if held_as == "momentum_sum":
                size *= 1 - (getattr(own.algorithm, "momentum", None) or 0)
            if running.decays_by_gradient(own.algorithm):
                # L2 decay joined the gradients after they were clipped.
                size -= own.adapter.weight_decay() * _root_mean(block, weights, 2) / 2
            # Our optimizer may hold a foreign checkpoint's momentum, which it never clipped.
            if isinstance(own.adapter.optimizer, RecipeOptimizer):
                limit = min(limit, own.adapter.optimizer.recipe.clip_norm or math.inf)
        # A stack with a frozen layer gets 0, as that layer would.
        gradients.append(max(float(size), 0.0) if len(trained) == len(block.tensors) else 0.0)
    norm = math.hypot(*(g * size**0.5 for g, size in zip(gradients, sizes, strict=True)))
    return [g * limit / (2 * norm) if 2 * norm > limit else g for g in gradients]


def _root_mean(block: Block, leaves: Sequence[Any], power: int) -> float:
    arrays = [to_numpy(leaves[view.index]).ravel("K") for view in block.views]
    wide = (x.astype(np.float32, copy=False) for x in arrays)
    total = sum(float(x @ x if power == 2 else abs(x.sum())) for x in wide)
    return math.sqrt(total / max(sum(x.size for x in arrays), 1))


def _tiny_gradient(placed: PlacedBlock) -> float:
    """It is 0 where there is no ε to show."""
    algorithms = (own.algorithm for own in placed.trained.values())
    epsilons = [getattr(x, "eps", None) for x in algorithms if not _orthogonalizes(x)]
    numbers = [eps for eps in epsilons if isinstance(eps, float)]
    if len(numbers) < len(placed.block.tensors):
        return 0.0
    return max(min(numbers) / 100, _SMALLEST_GRADIENT)


@functools.lru_cache(64)
def _orthogonalizes(algorithm: Algorithm) -> bool:
    return traits(algorithm, (2,) * max(2, algorithm.min_ndim)).orthogonalizes


@functools.lru_cache(256)
def _sample_positions(size: int) -> Array:
    """The elements of a logical tensor that are compared."""
    if size <= _SAMPLES:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLES)


def _sampled(x: Any) -> Array:
    array = to_numpy(x)
    return np.asarray(array.flat[_sample_positions(array.size)], np.float64)


def _is_compared(key: str, own: TrainedParameter) -> bool:
    """Only the update shows a scalar, which Optax may share, and what has a basis's open signs."""
    slot = own.slots.get(key, Slot())
    return (
        key not in (running.COMPENSATION, soap.ROTATED_MU)
        and slot.shape != ()
        and not callable(slot.start)
    )


def _torch_step(
    own: TrainedParameter, state: State, values: Array, count: int, step: _Step, g: float
) -> _Steps:
    """Samples of a parameter and of its moments, before a step of its real optimizer and after."""
    p, state = _working_copies(own, state, values)
    keys = (own.adapter.key(name, x) for name, x in own.slots.items() if x.shape != ())
    for key in (*keys, running.AVERAGE):
        if not step.keeps_moments and state.get(key) is not None:
            state[key].zero_()
    if not step.keeps_weights:
        p.detach().zero_()
    # A rate that is a float32 tensor would round 1 - ηλ.
    rate = {"lr": own.adapter.rate()} if torch.is_tensor(own.adapter.group.get("lr")) else {}

    def samples(count: int) -> dict[str, Array]:
        arrays = {_UPDATE: p, **own.adapter.moments(state, tuple(p.shape), count)}
        return {key: _sampled(x) for key, x in arrays.items() if _is_compared(key, own)}

    before, p.grad = samples(count), torch.full_like(p, g)
    with _blaming("the torch optimizer"), undisturbed(), AtLeast(p.dtype):
        own.adapter.step(p, state, count, **own.adapter.group_from(count), **rate)
    after = samples(count + 1)
    return {(own.name, key): (x, after[key]) for key, x in before.items()}


def _working_copies(
    own: TrainedParameter, state: State, values: Array
) -> tuple[torch.nn.Parameter, dict[str, Any]]:
    """A parameter with these values and its state: unsharded, and in float64."""
    like, optimizer = own.p, own.adapter.optimizer
    dtype = torch.float32 if like.device.type == "mps" else torch.float64  # It has no float64.
    if isinstance(optimizer, RecipeOptimizer):
        state = {key: x for key, x in state.items() if key != COMPENSATION_KEY}
    # A count stays as it is, since its dtype and device matter to the kernel that reads it.
    arrays = {
        key: shards.full_tensor(x)
        for key, x in state.items()
        if key != "step" and torch.is_tensor(x) and x.is_floating_point()
    }
    whole = {key: x for key, x in arrays.items() if x.shape == like.shape}
    # Where each element goes its own way, the samples alone need to take the step.
    is_elementwise = is_stock(optimizer) and reach(own.algorithm) == "elements"
    if is_elementwise and own.shape and all(x.stride() == like.stride() for x in whole.values()):
        arrays |= {key: torch.from_numpy(_sampled(x)) for key, x in whole.items()}
        p = torch.from_numpy(_sampled(values)).to(like.device, dtype)
    elif shards.split_of(like) is None:  # In the parameter's strides, as its state is.
        p = torch.empty_like(like, dtype=dtype, requires_grad=False).copy_(to_tensor(values))
    else:
        p = to_tensor(values).to(like.device, dtype)
    return torch.nn.Parameter(p), {
        key: arrays[key].to(p.device, dtype, copy=True) if key in arrays else copy.deepcopy(x)
        for key, x in state.items()
    }


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except OptxError:
        raise
    except Exception as error:
        raise failure(culprit, "in the probe step", error) from error


def _jax_step(placement: Placement, state: OptaxState) -> Callable[[_Step], tuple[_Samples, int]]:
    """The chain's step, as a function that also returns the number of calls that it took.

    It gives only samples of the updates and of the new moments, so XLA computes no more than those.
    """
    numbers = {v.index: n for n, placed in enumerate(placement.blocks) for v in placed.block.views}
    moments = {
        view.index
        for _, trained, places in placement.blocks
        for name, place in places.items()
        if all(x.slots.get(name, Slot()).shape != () for x in trained.values())
        for view in place.block.views
    }

    @jax.jit
    def call(leaves: Any, params: Any, gradients: Any, kept: Any) -> Any:
        params, leaves = _widened(state, params, leaves)
        params = jax.tree.map(lambda x: x * kept[1], params)
        flat, structure = jax.tree.flatten(params)
        grads = [jnp.full_like(p, gradients[numbers[i]]) for i, p in enumerate(flat)]
        leaves = [x + 1 if i in placement.idle else x for i, x in enumerate(leaves)]
        leaves = [x * kept[0] if i in moments else x for i, x in enumerate(leaves)]
        updates, new = state.update(jax.tree.unflatten(structure, grads), leaves, params)
        samples = {}
        for number, (block, _, places) in enumerate(placement.blocks):
            samples[number, _UPDATE] = _traced_samples(block, updates)
            for slot in places.keys() - {running.COMPENSATION}:
                samples[number, slot] = _traced_samples(places[slot].block, new)
        return samples, {i: new[i] for i in state.micro_steps + state.accumulators}

    def take(step: _Step) -> tuple[_Samples, int]:
        leaves, kept = state.leaves, (float(step.keeps_moments), float(step.keeps_weights))
        for calls in range(1, MOST_MICRO_STEPS + 1):
            with _blaming("the Optax chain in JAX"), jax.default_matmul_precision("highest"):
                samples, carried = call(leaves, state.params, step.gradients, kept)
            if not any(to_numpy(carried[i]) for i in state.micro_steps):
                return {
                    (placement.blocks[number].block.tensors[layer].name, key): x
                    for (number, key), layers in samples.items()
                    for layer, x in enumerate(to_numpy(layers))
                }, calls
            leaves = [carried.get(i, x) for i, x in enumerate(leaves)]
        raise OptxError(f"MultiSteps made no update in {MOST_MICRO_STEPS:,} calls")

    return take


def _traced_samples(block: Block, leaves: Sequence[jax.Array]) -> Any:
    """For each of the block's tensors, the elements that `_sampled` takes of torch's."""
    shape = block.shape or (1,)
    indices = np.unravel_index(_sample_positions(math.prod(shape)), shape)

    def sample(*arrays: jax.Array) -> Any:
        shaped = [x.reshape(view.leaf.shape) for view, x in zip(block.views, arrays, strict=True)]
        return block.to_logical(jnp, shaped).reshape(len(block.tensors), *shape)[:, *indices]

    arrays = [leaves[view.index] for view in block.views]
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if not mesh.explicit_axes:
        return sample(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):  # Explicit axes refuse to be merged or indexed.
        return jax.sharding.auto_axes(sample, out_sharding=jax.sharding.PartitionSpec())(*arrays)


def _widened(state: OptaxState, params: Any, leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The parameters in at least 32 bits, and the state in the dtypes that it has for those."""
    if all(x.dtype.itemsize > 2 for x in jax.tree.leaves(params)):
        return params, list(leaves)
    params = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), params)
    wanted = state.aligned(state_shapes(state.tx, params), leaves)
    pairs = zip(leaves, wanted, strict=True)
    return params, [x if x.dtype == like.dtype else x.astype(like.dtype) for x, like in pairs]


def _compare(
    placement: Placement, state: OptaxState, got: _Samples, expected: _Steps, step: _Step
) -> _Failures:
    """Compare JAX's samples after a step with torch's before and after it."""
    failures: _Failures = {}
    from_zero = not step.keeps_moments
    is_accelerated = device_of(state.params).platform != "cpu"
    for block, trained, places in placement.blocks:
        old = {slot: dict(from_leaves(p.block, state.leaves)) for slot, p in places.items()}
        widths = [state.leaves[p.block.views[0].index].itemsize for p in places.values()]
        for name, key in itertools.product((t.name for t in block.tensors), (_UPDATE, *places)):
            own = trained.get(name)
            if not own and key == _UPDATE and got[name, key].any():
                failures.setdefault("the update of what torch does not train", {})[name] = math.inf
            if not own or (name, key) not in expected:
                continue
            change, (before, after) = got[name, key], expected[name, key]
            if from_zero and not np.isfinite(after).all():
                continue  # Not every algorithm is defined where its moments are 0.
            if key == _UPDATE:
                rounds = any(_ends_in_float32(before, x) for x in (after, before + change))
                eps = 2.0**-23 if rounds else 2.0**-52
            else:
                eps = 2.0**-52 if own.p.dtype == torch.float64 else 2.0**-23
                eps = max(eps, float(jnp.finfo(change.dtype).eps))
                change = change.astype(np.float64) - (0 if from_zero else _sampled(old[key][name]))
                change *= form_factor(own.algorithm, places[key].held_as, key)
            dtypes = own.adapter.dtypes(own.p).values()
            is_narrow = 2 in (*widths, *(dtype.itemsize for dtype in dtypes))
            tolerance = contract.BFLOAT16 if is_narrow else _TOLERANCE
            if key not in _MOMENTA and _orthogonalizes(own.algorithm):
                tolerance = _NARROW_MUON if is_accelerated or is_narrow else contract.BFLOAT16
            if not (error := _error(change, after - before, before, eps, is_narrow)) <= tolerance:
                what = key if key == _UPDATE else f"the change of {key}"
                failures.setdefault(what + step.description, {})[name] = error
    return failures


def _ends_in_float32(before: Array, after: Array) -> bool:
    """Whether a side has rounded the parameter, as a chain does that subtracts old from new."""
    return bool((after != before).any() and (after == after.astype(np.float32)).all())


def _error(got: Array, expected: Array, values: Array, eps: float, is_narrow: bool) -> float:
    """The relative error of a change to `values`, without the worst few samples."""
    outliers = got.size // _SAMPLES_PER_OUTLIER or int(is_narrow and got.size > 2)
    kept = np.argsort(np.abs(got - expected))[: got.size - outliers]
    return contract.update_error(got[kept], expected[kept], values[kept], steps=4, eps=eps)
