"""What the user brought to be checked, from which the two sides are made in any shapes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from optx.parity.adapters.torch_setup import MakeOptimizer
from optx.parity.checking.comparison import Sides
from optx.parity.checking.gradients import OPENING_STEPS
from optx.parity.checking.runners.chain import TracedChain, trace_chain
from optx.parity.checking.runners.jax_side import JaxSide
from optx.parity.checking.runners.torch_side import TorchSide
from optx.parity.checking.space import Space, make_space
from optx.parity.checking.stand_ins.torch_traces import record_on_values
from optx.parity.pairing.matching import Pairing
from optx.spec.layout.blocks import Leaf


@dataclass(frozen=True)
class Subject:
    model: torch.nn.Module
    make_optimizer: MakeOptimizer
    params: Any
    tx: Any
    pairing: Pairing
    total_steps: int | None
    clip_norm: float | None

    def space(self, leaves: Sequence[Leaf] | None = None) -> Space:
        return make_space(self.pairing, self.params, leaves)

    def torch_side(self, space: Space, *, real_groups: bool = False) -> TorchSide:
        return TorchSide(
            self.model, self.make_optimizer, space, self.clip_norm, real_groups=real_groups
        )

    def chain(self, space: Space, torch_side: TorchSide) -> TracedChain | None:
        """The chain as traced in `space`. `torch_side` may tell the digits that 16 bits lost."""

        def torch_constants() -> Collection[float]:
            return record_on_values(torch_side, self.steps).constants

        return trace_chain(self.tx, space.abstract_tree(), torch_constants)

    @property
    def steps(self) -> int:
        return self.total_steps or OPENING_STEPS

    def sides(self, space: Space, *, real_groups: bool = False) -> Sides:
        torch_side = self.torch_side(space, real_groups=real_groups)
        return torch_side, JaxSide(self.tx, space, self.chain(space, torch_side))
