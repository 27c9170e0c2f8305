"""Step a torch set-up on given gradients, and read its updates from the parameters."""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from optx.parity.adapters.torch_setup import Setup
from optx.parity.arrays import Array
from optx.parity.checking import tolerances
from optx.parity.checking.runners.torch_modes import Widening
from optx.parity.checking.space import Representatives
from optx_torch import RecipeOptimizer

Parameters = Mapping[str, torch.Tensor]


class TorchRun:
    """Runs on one fresh set-up, in which only the representatives get gradients.

    Arrays have an axis for the runs first, then one for the steps.
    """

    def __init__(
        self,
        setup: Setup,
        parameters: Parameters,
        tensors: Representatives,
        values: Array,
        clip_norm: float | None,
        stock: bool,
    ) -> None:
        self._setup, self._tensors, self._clip_norm, self._stock = setup, tensors, clip_norm, stock
        self._values, self._step = values, 0
        self.widening, self._needs_widening = Widening(), True
        group_of = {p: index for index, group in enumerate(setup.groups) for p in group["params"]}
        self._group_of = {name: group_of[p] for name, p in parameters.items() if p in group_of}
        self._rates: list[Array] = []
        # A buffer that is a leaf in Flax is no parameter here, and stays as it is.
        self._runs = [{name: parameters[name] for name in tensors.slices if name in parameters}]
        self._norm_carriers = _norm_carriers(setup, parameters, tensors)
        self._members: list[tuple[dict[str, Any], list[torch.Tensor], list[torch.Tensor]]] = []
        """Groups, with the tensors that their schedulers see and those that are stepped."""
        if stock and not any(isinstance(o, RecipeOptimizer) for o in setup.optimizers):
            self._runs += [self._copies(own) for own in values[1:]]
            self._keep_to_the_runs()

    def _copies(self, values: Array) -> dict[str, torch.Tensor]:
        return {
            name: torch.tensor(values[self._tensors.slices[name]])
            .reshape(p.shape)
            .requires_grad_(p.requires_grad)
            for name, p in self._runs[0].items()
        }

    def _keep_to_the_runs(self) -> None:
        """Have a stock optimizer step the runs' tensors alone, since each idle one costs time."""
        twins = {p: [run[name] for run in self._runs] for name, p in self._runs[0].items()}
        for optimizer in self._setup.optimizers:
            for p in twins.keys() & optimizer.state.keys():
                optimizer.state.update({x: copy.deepcopy(optimizer.state[p]) for x in twins[p]})
            for group in optimizer.param_groups:
                stepped = [twin for p in group["params"] for twin in twins.get(p, ())]
                self._members.append((group, group["params"], stepped))
                is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
                if (
                    is_adam
                    and not optimizer.state
                    and not any(map(torch.is_tensor, group["betas"]))
                ):
                    group["fused"] = True  # The same updates, from one call.

    def declared_rates(self) -> dict[str, Array]:
        """Each tensor's learning rate at each step so far, where its group states one."""
        width = min(chunk.shape[1] for chunk in self._rates)
        columns = list(np.concatenate([chunk[:, :width] for chunk in self._rates]).T)
        stated = {i: rates for i, rates in enumerate(columns) if np.isfinite(rates).all()}
        return {name: stated[i] for name, i in self._group_of.items() if i in stated}

    def advance(self, grads: Array, *, hold: bool = False) -> tuple[Array, Array]:
        """Take the next steps, and return the parameters before each and its update.

        With `hold`, the parameters go back to their starting values after every step.
        """
        slices, steps = self._tensors.slices, grads.shape[1]
        grads = grads.copy()  # Clipping and some optimizers overwrite them.
        squares = self._tensors.norms(grads) ** 2 * list(self._tensors.counts.values())
        columns = {name: column for column, name in enumerate(slices)}
        views = [
            {n: own[:, slices[n]].reshape(steps, *p.shape).unbind() for n, p in run.items()}
            for own, run in zip(torch.from_numpy(grads), self._runs, strict=True)
        ]
        after = np.repeat(self._values[:, None], steps, axis=1)
        rates, width = [], len(self._setup.groups)
        for row in range(steps):
            if self._setup.schedulers:
                with self.widening:
                    self._setup.schedule(self._step)
            for index, run in enumerate(self._runs):
                trained = [name for name, p in run.items() if p.requires_grad]
                if self._clip_norm is not None:  # As `clip_grad_norm_` does it.
                    norm = math.sqrt(sum(squares[index, row, columns[name]] for name in trained))
                    if (factor := self._clip_norm / (norm + tolerances.CLIPPING_EPSILON)) < 1:
                        grads[index, row] *= factor
                for name, p in run.items():
                    p.grad = views[index][name][row] if p.requires_grad else None
            for name, (p, factor) in self._norm_carriers.items():
                p.grad = views[0][name][row] * factor if p.requires_grad else None
            # Ours shows the next rate after a step, and some others state theirs only in it.
            ahead = self._setup.rates() if self._setup.ours else None
            self._update()
            rates.append(((ahead or self._setup.rates()) + [math.nan] * width)[:width])
            for index, run in enumerate(self._runs):
                for name, p in run.items():
                    values = p.detach().numpy()
                    after[index, row, slices[name]] = values.ravel()
                    if hold:
                        values[...] = self._values[index, slices[name]].reshape(p.shape)
        self._rates.append(np.array(rates).reshape(steps, width))
        before = np.broadcast_to(self._values[:, None], after.shape)
        if not hold:
            before, self._values = np.concatenate([before[:, :1], after[:, :-1]], 1), after[:, -1]
        return before, after - before

    def _update(self) -> None:
        changes = self.widening.changes
        for group, _, stepped in self._members:
            group["params"] = stepped
        with self.widening if self._needs_widening else contextlib.nullcontext():
            self._setup.update(self._step)
        for group, own, _ in self._members:
            group["params"] = own
        if self._stock and self._step == 1:  # Its later steps cast no more than this one.
            self._needs_widening = self.widening.changes > changes
        self._step += 1
        self.widening.step = self._step


def _norm_carriers(
    setup: Setup, parameters: Parameters, tensors: Representatives
) -> dict[str, tuple[torch.Tensor, float]]:
    """Our optimizer clips by itself, so a second tensor of each kind brings the idle ones' norm."""
    if not any(isinstance(o, RecipeOptimizer) and o.recipe.clip_norm for o in setup.optimizers):
        return {}
    return {
        first: (parameters[name], math.sqrt(tensors.counts[first] - 1))
        for name, first in tensors.of.items()
        if name != first and name in parameters
    }
