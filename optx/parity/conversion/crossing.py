"""Move the arrays of a run's state between a torch optimizer and the leaves of an Optax state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from optx.parity.adapters.optax_state import Survey
from optx.parity.adapters.torch_optimizers import Moments
from optx.parity.adapters.torch_state import Member, in_other_form
from optx.parity.arrays import Array, device_of, from_leaves, to_leaves, to_numpy, to_tensor
from optx.parity.conversion import verification
from optx.parity.conversion.installing import Incoming
from optx.parity.conversion.jax_probe import JaxProbe
from optx.parity.conversion.places import Place, Placement
from optx.parity.conversion.verification import ProbeResult, sampled
from optx.parity.pairing.matching import Pairing
from optx.spec.algorithms.running import RESIDUE
from optx.spec.errors import OptxError


class TorchStep(NamedTuple):
    gradients: list[float]
    """The constant for each leaf of the parameters."""
    samples: dict[str, tuple[Array, Array]]
    """Of each tensor's update, and of its values."""


@dataclass(frozen=True)
class Crossing:
    """Both sides of a run after `count` updates."""

    params: Any
    pairing: Pairing
    trained: Mapping[str, Member]
    survey: Survey
    count: int

    def wholly_filled(self, placement: Placement) -> set[int]:
        """The leaves of the state that keep nothing of their fresh values."""
        return {
            view.index
            for _, place, layers in self._layers(placement)
            for view in place.block.views
            if len(layers) == len(place.block.tensors)
        }

    def fill(self, placement: Placement) -> None:
        """Put torch's moments in the survey's leaves."""
        leaves = self.survey.leaves
        for slot, place, layers in self._layers(placement):
            arrays = self._as_leaves(slot, place, layers)
            for view, array in zip(place.block.views, arrays, strict=True):
                leaves[view.index] = array

    def _layers(self, placement: Placement) -> Iterator[tuple[str, Place, Moments]]:
        """Each place, with torch's array for each of its layers that has one.

        The largest come first, so that their copies are gone before the state is whole.
        """
        pairs = zip(self.pairing.blocks, placement.places, strict=True)
        for block, places in sorted(pairs, key=lambda pair: -sum(t.size for t in pair[0].tensors)):
            own = [self.trained[t.name] for t in block.tensors if t.name in self.trained]
            moments = {member.name: member.moments(self.count) for member in own}
            for name in moments:
                if RESIDUE in moments[name] and RESIDUE not in places:
                    raise OptxError(
                        f"{name} has a Kahan residue that tx would lose: end its chain with "
                        "optx.kahan(), or leave out kahan=False"
                    )
            for slot, place in places.items():
                layers = {name: held[slot] for name, held in moments.items() if slot in held}
                if layers:
                    yield slot, place, layers

    def _as_leaves(self, slot: str, place: Place, layers: Moments) -> list[jax.Array]:
        """The layers of a stack that do not have the slot keep their fresh values."""
        block, leaves = place.block, self.survey.leaves
        fresh = dict(from_leaves(block, leaves)) if len(layers) < len(block.tensors) else {}

        def read(name: str) -> Array:
            if name not in layers:
                return fresh[name]
            if place.held_as == slot:
                return to_numpy(layers[name])
            return to_numpy(in_other_form(self.trained[name].algorithm, slot, layers[name]))

        return to_leaves(block, read, [leaves[view.index] for view in block.views])

    def _from_torch(self) -> Incoming:
        return ((member, member.moments(self.count)) for member in self.trained.values())

    def from_jax(self, placement: Placement) -> Iterator[tuple[Member, Moments]]:
        """Each member's moments as the Optax state has them. What torch would lose is an error."""
        for name, position in placement.frozen:
            if to_numpy(self.survey.leaves[position]).any():
                raise OptxError(
                    f"{name} is trained in JAX and frozen in torch, which would lose its state"
                )
        for block, places in zip(self.pairing.blocks, placement.places, strict=True):
            own = [self.trained[t.name] for t in block.tensors if t.name in self.trained]
            starts = {name: slot.start for member in own for name, slot in member.slots.items()}
            stacks = {s: dict(from_leaves(p.block, self.survey.leaves)) for s, p in places.items()}
            for tensor in block.tensors:
                member, moments = self.trained.get(tensor.name), {}
                for slot, layers in stacks.items():
                    array, held_as = layers[tensor.name], places[slot].held_as
                    if (
                        member
                        and member.adapter.age(self.count)
                        and slot in (*member.slots, RESIDUE)
                    ):
                        x = to_tensor(array)
                        same = held_as == slot
                        moments[slot] = x if same else in_other_form(member.algorithm, held_as, x)
                    elif (start := starts.get(slot, 0.0)) != "parameter" and (
                        array != np.asarray(start, array.dtype)
                    ).any():
                        raise OptxError(
                            f"{tensor.name} has {held_as} in JAX, which it does not keep in torch "
                            "(is it frozen there?), so that state would be lost"
                        )
                if member:
                    yield member, moments

    def torch_step(self, arriving_from: Placement | None = None) -> TorchStep:
        """Take the probe step in torch: from its own state, or from that of a placement in JAX."""
        if arriving_from is None:
            arriving, gradients = None, self._gradients(self._from_torch())
        else:
            arriving = self.from_jax(arriving_from)
            gradients = self._gradients(self.from_jax(arriving_from))
        weights, samples = jax.tree.leaves(self.params), {}
        for block in self.pairing.blocks:
            g = gradients[block.views[0].index]
            for name, values in from_leaves(block, weights):
                before = sampled(values)
                if name not in self.trained:
                    update = np.zeros_like(before)
                elif arriving:
                    update = verification.update_from(*next(arriving), values, g, self.count)
                else:
                    update = verification.own_update(self.trained[name], values, g, self.count)
                samples[name] = update, before
        return TorchStep(gradients, samples)

    def compare(
        self, tx: Any, placement: Placement, theirs: TorchStep, *, fill: bool = False
    ) -> ProbeResult:
        """Take the same step in JAX, from the survey's leaves. They can be filled first."""
        gradients, expected = theirs
        probe = JaxProbe(tx, self.survey, self.params, self.pairing.blocks, set(placement.idle))
        if fill:
            with probe.compiling(gradients):
                self.fill(placement)
        narrow = any(
            self.survey.leaves[view.index].dtype.itemsize == 2
            for places in placement.places
            for place in places.values()
            for view in place.block.views
        )
        accelerated, comparisons = device_of(self.params).platform != "cpu", []
        for got in probe.samples(gradients):
            comparison = ProbeResult(narrow_state=narrow, narrow_products=accelerated)
            for name, (update, samples) in expected.items():
                comparison.add(name, self.trained.get(name), got[name], update, samples)
            if not comparison.failures:
                return comparison
            comparisons.append(comparison)
        return comparisons[0]

    def _gradients(self, incoming: Incoming) -> list[float]:
        """A constant for each leaf. A stack with a frozen layer gets 0, as that layer would."""
        sizes = [math.prod(leaf.shape) for leaf in self.pairing.leaves]
        wanted = {
            member.name: verification.probe_gradient(member, moments, sum(sizes))
            for member, moments in incoming
        }
        gradients = [0.0] * len(sizes)
        for block in self.pairing.blocks:
            for view in block.views:
                gradients[view.index] = min(wanted.get(t.name, 0.0) for t in block.tensors)
        return verification.within_our_limit(gradients, sizes, self.trained)
