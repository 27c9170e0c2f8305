"""A torch optimizer as a black box: gradients in, updates out."""

import numpy as np
import torch

from optx.parity.adapters.torch_model import skeleton
from optx.parity.adapters.torch_setup import MakeOptimizer, Setup, set_up
from optx.parity.arrays import Array
from optx.parity.checking.runners.torch_modes import Widening
from optx.parity.checking.runners.torch_run import TorchRun
from optx.parity.checking.space import Representatives, Space


def set_up_for_the_cpu(make: MakeOptimizer, model: torch.nn.Module) -> Setup:
    with Widening():
        setup = set_up(make, model)
    for optimizer in setup.ours:
        # A tensor that another one stands for gets no gradient. And this copy is in no trainer.
        optimizer._missing_gradients, optimizer._surroundings.is_checked = "skip", True
    for group in setup.groups:
        for key in ("capturable", "triton"):  # They choose kernels that only a GPU has.
            if group.get(key):
                group[key] = False
    return setup


class TorchSide:
    """A copy of the model in the space's shapes, and the user's way to set up its optimizer.

    With `real_groups`, that set-up sees the real shapes, and the stand-ins take their place after.
    """

    label = "torch"

    def __init__(
        self,
        model: torch.nn.Module,
        make: MakeOptimizer,
        space: Space,
        clip_norm: float | None,
        *,
        real_groups: bool = False,
    ) -> None:
        self.make, self.space, self.clip_norm = make, space, clip_norm
        self.real_groups = real_groups

        def without_memory(_: str, p: torch.Tensor) -> torch.Tensor:
            dtype = torch.float64 if p.is_floating_point() or p.is_complex() else p.dtype
            return torch.ones((), dtype=dtype).expand(p.shape)

        self._model, self.parameters = skeleton(model, without_memory)
        self._as_built = [(p, p.data, p.requires_grad) for p in self.parameters.values()]

    def set_up(self, tensors: Representatives, values: Array) -> Setup:
        """A fresh optimizer, on parameters that hold `values`."""

        def fill() -> None:
            for name in self.space.slices.keys() & self.parameters.keys():
                own = values[tensors.slices[tensors.of[name]]].reshape(self.space.shape(name))
                self.parameters[name].data = torch.from_numpy(own.copy())

        for p, real_shape, requires_grad in self._as_built:
            p.grad, p.data = None, real_shape
            p.requires_grad_(requires_grad)
        if not self.real_groups:
            fill()
        setup = set_up_for_the_cpu(self.make, self._model)
        if self.real_groups:
            fill()
        return setup

    def start(self, tensors: Representatives, values: Array, *, stock: bool = False) -> TorchRun:
        """Start a run from each row of `values`. That ends earlier ones, which share the model.

        `stock` is as in `Rehearsal`, and makes a long run quicker. Several runs at once need
        `Rehearsal.independent`.
        """
        setup = self.set_up(tensors, values[0])
        return TorchRun(setup, self.parameters, tensors, values, self.clip_norm, stock)

    def respond(self, grads: Array, values: Array) -> Array:
        """Every tensor's update at each step, with the parameters held at `values`."""
        run = self.start(Representatives.everyone(self.space), values[None])
        return np.asarray(run.advance(grads[None], hold=True)[1][0])
