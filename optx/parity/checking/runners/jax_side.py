"""An Optax chain as a black box: gradients and parameters in, updates out."""

from typing import Any

import numpy as np

from optx.parity.adapters.user_code import failure
from optx.parity.arrays import Array
from optx.parity.checking.runners.chain import TracedChain
from optx.parity.checking.runners.jax_steppers import CompiledStepper, EagerStepper, Stepper
from optx.parity.checking.space import Representatives, Space

_MICRO_BATCH_SPREAD = 0.9
"""How far an element of a micro-batch may be from their mean, as a share of it."""


class JaxSide:
    """`chain` is `tx` as it was traced, or `None` if it is to be run step by step.

    Attributes:
        micro_steps: How many calls of the chain make one update.
    """

    label = "JAX"

    def __init__(self, tx: Any, space: Space, chain: TracedChain | None) -> None:
        self.tx, self.space, self.chain = tx, space, chain
        self.micro_steps = 1
        self._steppers: dict[tuple[str, ...], Stepper] = {}

    @property
    def precision(self) -> int:
        """The narrowest float whose rounding has shown in the updates so far, in bits."""
        return min((stepper.precision for stepper in self._steppers.values()), default=64)

    def stepper(self, tensors: Representatives) -> Stepper:
        key = tuple(tensors.of.values())
        if key not in self._steppers:
            self._steppers[key] = (
                CompiledStepper(self.chain, tensors)
                if self.chain
                else EagerStepper(self.tx, tensors)
            )
        return self._steppers[key]

    def start(
        self, tensors: Representatives, values: Array, *, equal_micro_batches: bool = False
    ) -> "JaxRun":
        spread = 0.0 if equal_micro_batches else _MICRO_BATCH_SPREAD
        return JaxRun(self.stepper(tensors), values, self.micro_steps, spread)

    def respond(self, grads: Array, values: Array) -> Array:
        """Every tensor's update at each step, with the parameters held at `values`."""
        run = self.start(Representatives.everyone(self.space), values, equal_micro_batches=True)
        return run.advance(grads, np.broadcast_to(values, grads.shape))


class JaxRun:
    """One run from a fresh state.

    Attributes:
        off_beat: The first step that made an update before its last micro-batch, if one did.
    """

    def __init__(self, stepper: Stepper, values: Array, micro_steps: int, spread: float) -> None:
        self._stepper, self.columns, self._micro_steps = stepper, stepper.columns, micro_steps
        self._calls = 0
        self.off_beat: int | None = None
        rng = np.random.default_rng(7)
        # Their product has a mean of 0 over the micro-batches, so torch can be given the mean.
        self._by_batch = spread * np.linspace(-1, 1, micro_steps)
        self._by_element = rng.uniform(-1, 1, len(values)) if micro_steps > 1 else 0
        try:
            self._state = stepper.start(values)
        except Exception as error:
            raise failure("the Optax chain's init in JAX", "before step 0", error) from error

    def advance(self, grads: Array, values: Array) -> Array:
        """The update of each step, in `columns`, for each step's gradients and parameters."""
        updates = np.zeros((len(grads), len(self.columns.order)))
        total, first_step = len(grads) * self._micro_steps, self._calls // self._micro_steps
        for first in range(0, total, self._stepper.chunk):
            calls = np.arange(first, min(first + self._stepper.chunk, total))
            if self._micro_steps == 1:
                updates[calls] = self._call(grads[calls], values[calls])
                continue
            steps, batches = np.divmod(calls, self._micro_steps)
            shares = 1 + self._by_batch[batches, None] * self._by_element
            made = self._call(grads[steps] * shares, values[steps])
            np.add.at(updates, steps, made)
            early = (np.abs(made) > 0).any(axis=1) & (batches < self._micro_steps - 1)
            if early.any() and self.off_beat is None:
                self.off_beat = first_step + int(steps[np.argmax(early)])
        return updates

    def _call(self, grads: Array, values: Array) -> Array:
        try:
            self._state, updates = self._stepper.calls(self._state, grads, values)
        except Exception as error:
            if len(grads) > 1:  # A callback failed somewhere among them: find the call.
                for row in range(len(grads)):
                    self._call(grads[row : row + 1], values[row : row + 1])
            step = self._calls // self._micro_steps
            raise failure("the Optax chain in JAX", f"at step {step:,}", error) from error
        self._calls += len(grads)
        return updates
