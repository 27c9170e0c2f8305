"""A torch optimizer as a black box: gradients in, updates out."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from optx.parity.adapters.torch_setup import MakeOptimizer, Setup, real_optimizers, set_up, skeleton
from optx.parity.arrays import Array
from optx.parity.checking.space import Space

_TRUSTED = ("torch.optim.", "optimi.", "optx_torch.")


class TorchSide:
    label = "torch"

    def __init__(
        self, model: torch.nn.Module, make: MakeOptimizer, space: Space, clip_norm: float | None
    ) -> None:
        self.make, self.space, self.clip_norm = make, space, clip_norm
        self.notes: list[str] = []

        def small(name: str, p: torch.Tensor) -> torch.Tensor:
            shape = space.shape(name) if name in space.slices else (1,) * p.ndim
            return torch.ones(shape, dtype=torch.float64 if p.is_floating_point() else p.dtype)

        self.model, everything = skeleton(model, small)
        self.parameters = {name: everything[name] for name in space.slices}
        self._real: list[tuple[torch.Tensor, torch.Tensor]] = []
        if space.shrunk:
            _, real = skeleton(model, lambda name, p: torch.empty(p.shape, device="meta"))
            self._real = [(everything[name], real[name]) for name in real]
            if not self._starts_on_real_shapes():
                self._real = []
                self.notes.append(
                    "not covered: make_optimizer needs real tensors, so its groups come from the "
                    "stand-ins' shapes"
                )

    def _starts_on_real_shapes(self) -> bool:
        try:
            setup = self.start()
            for p in self.parameters.values():
                p.grad = torch.zeros_like(p) if p.requires_grad else None
            for optimizer in setup.optimizers:
                optimizer.step()
        except (RuntimeError, NotImplementedError):
            return False
        return not any(
            isinstance(value, torch.Tensor) and value.is_meta
            for optimizer in real_optimizers(setup.optimizers)
            for state in optimizer.state.values()
            for value in state.values()
        )

    def _swap(self) -> None:
        for p, other in self._real:
            other.requires_grad_(p.requires_grad)
            torch.utils.swap_tensors(p, other)

    def start(self) -> Setup:
        """A fresh optimizer. It chooses its groups on the real shapes, and steps the stand-ins."""
        for p in self.parameters.values():
            p.grad = None
        self._swap()
        try:
            return set_up(self.make, self.model)
        finally:
            self._swap()

    def _step(self, setup: Setup, names: Sequence[str], grads: Array, values: Array) -> None:
        for name in names:
            p, where = self.parameters[name], self.space.slices[name]
            p.detach().numpy()[...] = values[where].reshape(p.shape)
            if p.requires_grad:
                p.grad = torch.from_numpy(grads[where].reshape(p.shape).copy())
        if self.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(
                [self.parameters[name] for name in names], self.clip_norm
            )
        for optimizer in setup.optimizers:
            optimizer.step()

    def run(self, grads: Array, values: Array) -> Array:
        """The update of each step. Every step starts from `values`, so that errors do not echo."""
        setup, names = self.start(), list(self.parameters)
        updates = np.empty_like(grads)
        for step, gradient in enumerate(grads):
            if step:
                setup.advance_to(step)
            self._step(setup, names, gradient, values)
            updates[step] = np.concatenate(
                [p.detach().numpy().ravel() for p in self.parameters.values()]
            )
        return updates - values

    def declared_rates(
        self, steps: int, progress: Callable[[float], None] | None = None
    ) -> dict[str, Array]:
        """Each tensor's rates as its group states them, where the schedulers alone set them."""
        setup = self.start()
        if not all(
            type(optimizer).__module__.startswith(_TRUSTED) for optimizer in setup.optimizers
        ):
            # Anything else might set its rate inside `step`, which costs little without gradients.
            setup = Setup(setup.optimizers, [*setup.optimizers, *setup.schedulers])
        try:
            columns = list(setup.rate_table(steps, progress).T)
        except (AttributeError, TypeError, KeyError, RuntimeError, IndexError):
            return {}
        by_id = {
            id(p): rates
            for group, rates in zip(setup.groups, columns, strict=True)
            for p in group["params"]
        }
        return {name: by_id[id(p)] for name, p in self.parameters.items() if id(p) in by_id}

    def curves(
        self, names: Sequence[str], size: float, steps: int, progress: Callable[[float], None]
    ) -> Array:
        """The first element of each tensor's update, under a constant gradient of that size."""
        setup, curves = self.start(), np.empty((steps, len(names)))
        grads, values = np.full(self.space.size, size), np.zeros(self.space.size)
        stepped = list(names)
        for step in range(steps):
            if step:
                setup.advance_to(step)
            try:
                self._step(setup, stepped, grads, values)
            except (AttributeError, TypeError):
                if step:
                    raise
                setup, stepped = self.start(), list(self.parameters)  # It needs every gradient.
                self._step(setup, stepped, grads, values)
            curves[step] = [self.parameters[name].detach().numpy().flat[0] for name in names]
            if step % 5000 == 0:
                progress(step / steps)
        return curves
