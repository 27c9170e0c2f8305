"""A torch optimizer as a black box: gradients in, updates out."""

import contextlib
import math

import numpy as np
import torch

from optx.parity.adapters.torch_model import skeleton
from optx.parity.adapters.torch_precision import AtLeast
from optx.parity.adapters.torch_setup import MakeOptimizer, Setup, set_up
from optx.parity.arrays import Array
from optx.parity.checking import tolerances
from optx.parity.checking.space import Representatives, Space
from optx_torch import RecipeOptimizer


def widening() -> AtLeast:
    return AtLeast(torch.float64, on_cpu=True)


def set_up_for_the_cpu(make: MakeOptimizer, model: torch.nn.Module) -> Setup:
    with widening():
        setup = set_up(make, model)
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
        self.make, self.space, self.clip_norm, self.real_groups = (
            make,
            space,
            clip_norm,
            real_groups,
        )

        def without_memory(_: str, p: torch.Tensor) -> torch.Tensor:
            dtype = torch.float64 if p.is_floating_point() or p.is_complex() else p.dtype
            return torch.ones((), dtype=dtype).expand(p.shape)

        self._model, self.parameters = skeleton(model, without_memory)
        self.narrowest = 64
        """The narrowest float that the optimizer has asked for, in bits."""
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

    def start(self, tensors: Representatives, values: Array, *, stock: bool = False) -> "TorchRun":
        """Start a run. It ends the one before, since they share the parameters.

        `stock` says that every step does the same operations as the second.
        """
        return TorchRun(self, tensors, values, stock)

    def respond(self, grads: Array, values: Array) -> Array:
        """Every tensor's update at each step, with the parameters held at `values`."""
        run = self.start(Representatives.everyone(self.space), values)
        return run.advance(grads, hold=True)[1]


class TorchRun:
    """One run from a fresh optimizer. Only the representatives get gradients."""

    def __init__(
        self, side: TorchSide, tensors: Representatives, values: Array, stock: bool
    ) -> None:
        self._side, self._tensors, self._stock = side, tensors, stock
        self.setup = side.set_up(tensors, values)
        self._values, self._step = values, 0
        self._widening, self._needs_widening = widening(), True
        # A buffer that is a leaf in Flax is no parameter here, and stays as it is.
        self._stepped = {n: side.parameters[n] for n in tensors.slices if n in side.parameters}
        self._ballast = self._choose_ballast()
        self._group_of = {
            p: i for i, group in enumerate(self.setup.groups) for p in group["params"]
        }
        self._rates: list[Array] = []

    def _choose_ballast(self) -> dict[str, tuple[torch.Tensor, float]]:
        """Our optimizer clips by itself, so a second tensor brings the norm of all idle ones."""
        if not any(
            isinstance(optimizer, RecipeOptimizer) and optimizer.recipe.clip_norm
            for optimizer in self.setup.optimizers
        ):
            return {}
        return {
            first: (self._side.parameters[name], math.sqrt(self._tensors.counts[first] - 1))
            for name, first in self._tensors.of.items()
            if name != first and name in self._side.parameters
        }

    def declared_rates(self) -> dict[str, Array]:
        """Each tensor's learning rate at each step so far, where its group states one."""
        width = min(chunk.shape[1] for chunk in self._rates)
        columns = list(np.concatenate([chunk[:, :width] for chunk in self._rates]).T)
        stated = {i: rates for i, rates in enumerate(columns) if np.isfinite(rates).all()}
        groups = {name: self._group_of.get(p) for name, p in self._side.parameters.items()}
        return {name: stated[i] for name, i in groups.items() if i is not None and i in stated}

    def advance(self, grads: Array, *, hold: bool = False) -> tuple[Array, Array]:
        """Take a step for each row, and return the parameters before each and its update.

        With `hold`, the parameters go back to their starting values after every step.
        """
        slices, space = self._tensors.slices, self._side.space
        grads = grads.copy()  # Clipping and some optimizers overwrite them.
        views = {
            name: torch.from_numpy(grads)[:, slices[name]].reshape(-1, *space.shape(name)).unbind()
            for name in self._stepped
        }
        squares = self._tensors.norms(grads) ** 2 * list(self._tensors.counts.values())
        column = {name: index for index, name in enumerate(slices)}
        after = np.tile(self._values, (len(grads), 1))
        rates, width = [], len(self.setup.groups)
        for row in range(len(grads)):
            if self.setup.schedulers:
                with self._widening:
                    self.setup.schedule(self._step)
            trained = [name for name, p in self._stepped.items() if p.requires_grad]
            if self._side.clip_norm is not None:  # As `clip_grad_norm_` does it.
                norm = math.sqrt(sum(squares[row, column[name]] for name in trained))
                grads[row] *= min(1, self._side.clip_norm / (norm + tolerances.CLIPPING_EPSILON))
            for name, p in self._stepped.items():
                p.grad = views[name][row] if p.requires_grad else None
            for name, (p, factor) in self._ballast.items():
                p.grad = views[name][row] * factor if p.requires_grad else None
            self._update()
            rates.append((self.setup.rates() + [math.nan] * width)[:width])
            for name, p in self._stepped.items():
                after[row, slices[name]] = p.detach().numpy().ravel()
                if hold:
                    p.detach().numpy()[...] = self._values[slices[name]].reshape(p.shape)
        self._side.narrowest = min(self._side.narrowest, self._widening.narrowest)
        self._rates.append(np.array(rates).reshape(len(grads), width))
        if hold:
            return np.broadcast_to(self._values, after.shape), after - self._values
        before = np.concatenate([self._values[None], after[:-1]])
        self._values = after[-1]
        return before, after - before

    def _update(self) -> None:
        changes = self._widening.changes
        with self._widening if self._needs_widening else contextlib.nullcontext():
            self.setup.update(self._step)
        if self._stock and self._step == 1:  # Watching every call would double the time.
            self._needs_widening = self._widening.changes > changes
        self._step += 1
