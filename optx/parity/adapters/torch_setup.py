"""Copy a user's model, call their `make_optimizer` on the copy, and sort out what it returns."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from optx.parity.adapters import torch_schedulers
from optx.parity.adapters.user_code import as_list, failure, held_by
from optx.parity.private_torch import gradient_hooks, has_step_hooks
from optx.spec import checks
from optx.spec.errors import OptxError
from optx.spec.recipe import curves_of, planned_steps
from optx_torch import RecipeOptimizer
from optx_torch.model import describe

MakeOptimizer = Callable[[Any], Any]

_STOCK_MODULES = ("torch.optim.", "optimi.", "transformers.optimization.")


def real_optimizers(optimizers: Any) -> list[torch.optim.Optimizer]:
    """The torch optimizers in a list, or inside home-made wrappers and accelerate's."""
    found: dict[int, torch.optim.Optimizer] = {}
    for outer in as_list(optimizers):
        for optimizer in real_optimizers(held_by(outer, torch.optim.Optimizer)) or [outer]:
            if isinstance(optimizer, torch.optim.Optimizer):
                found[id(optimizer)] = optimizer
    return list(found.values())


def class_name(cls: type) -> str:
    """With its top-level package, as in `torch.SGD`."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def is_from_a_library(optimizer: Any) -> bool:
    """Whether its class is one of `torch.optim`, optimi or `transformers`."""
    return f"{type(optimizer).__module__}.".startswith(_STOCK_MODULES)


def is_stock(optimizer: Any) -> bool:
    """Whether this is a library's own optimizer, with no subclass, hook or patch of the user's.

    Such an optimizer updates each parameter from its own gradient and its group's settings, and
    skips those that have no gradient. Ours also clips, by the norm of all gradients.
    """
    kind = type(optimizer)
    if kind is not RecipeOptimizer and not is_from_a_library(optimizer):
        return False
    if has_step_hooks(optimizer):
        return False
    patch = vars(optimizer).get("step")  # Every torch scheduler wraps it, to count the calls.
    return patch is None or getattr(patch, "__wrapped__", None) is kind.step


@dataclass(frozen=True)
class Setup:
    """What `make_optimizer` returned."""

    optimizers: list[Any]
    schedulers: list[Any]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._real_optimizers for group in optimizer.param_groups]

    @functools.cached_property
    def _real_optimizers(self) -> list[torch.optim.Optimizer]:
        return real_optimizers(self.optimizers)

    @property
    def ours(self) -> list[RecipeOptimizer]:
        return [o for o in self._real_optimizers if isinstance(o, RecipeOptimizer)]

    @functools.cached_property
    def _step_functions(self) -> list[Callable[[int], object]]:
        return torch_schedulers.step_functions(self.schedulers)

    def group_of(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, int]:
        """For each of these parameters that is in one of `groups`, the index of that group."""
        indices = {p: index for index, group in enumerate(self.groups) for p in group["params"]}
        return {name: indices[p] for name, p in parameters.items() if p in indices}

    def has(self, name: str) -> bool:
        """Whether one of its optimizers has this `class_name`, with or without the package."""
        names = (class_name(type(optimizer)) for optimizer in self._real_optimizers)
        return any(f".{own}".endswith(f".{name}") for own in names)

    def known_length(self) -> int | None:
        """The run's length, if a recipe or a scheduler states it."""
        lengths = [planned_steps(optimizer.recipe) for optimizer in self.ours]
        lengths += map(torch_schedulers.planned_length, self.schedulers)
        return max(filter(None, lengths), default=None)

    def schedule(self, step: int) -> None:
        """Let the schedulers prepare update number `step`. Call it for 0, 1, 2 and so on."""
        try:
            for function in self._step_functions:
                function(step)
        except Exception as error:
            ran_out = step and isinstance(error, ValueError | ZeroDivisionError | IndexError)
            advice = ". If its schedule has ended, pass the run's length as total_steps"
            raise failure(
                "the torch scheduler", f"at step {step:,}", error, advice if ran_out else ""
            ) from error

    def schedule_without_updates(self, step: int) -> None:
        """`schedule`, for a run in which no optimizer is stepped. Ours would then not count."""
        for optimizer in self.ours if step else ():
            optimizer._go_to(optimizer._clock.updates + 1)
        self.schedule(step)

    def update(self, step: int) -> None:
        """Step the optimizers. `step` is for the message, should one of them raise."""
        try:
            for optimizer in self.optimizers:
                optimizer.step()
        except Exception as error:
            raise failure("the torch optimizer", f"at step {step:,}", error) from error

    def rates(self) -> list[float]:
        """Each group's learning rate as it stands, or NaN for a group that states none."""
        stated = (group.get("lr") for group in self.groups)
        return [float("nan" if rate is None else rate) for rate in stated]


def set_up(make_optimizer: MakeOptimizer, model: torch.nn.Module) -> Setup:
    """Call `make_optimizer` on a model, and tell the optimizers from the schedulers."""
    if not callable(make_optimizer):
        raise checks.refuse("make_optimizer", make_optimizer, "a function of the model")
    try:
        made = make_optimizer(model)
    except Exception as error:
        raise failure("torch's make_optimizer", "before step 0", error) from error
    parts = as_list(list(made.values()) if isinstance(made, Mapping) else made)
    second = as_list(made[1]) if isinstance(made, tuple) and len(made) == 2 else []

    def is_scheduler(part: Any) -> bool:
        in_second_place = any(part is other for other in second) and hasattr(part, "step")
        return torch_schedulers.is_scheduler(part) or (
            in_second_place and not isinstance(part, torch.optim.Optimizer)
        )

    setup = Setup([p for p in parts if not is_scheduler(p)], list(filter(is_scheduler, parts)))
    if not setup.optimizers or not all(hasattr(part, "step") for part in setup.optimizers):
        wanted = (
            "an optimizer or (optimizer, scheduler); either may be a list, "
            "and the scheduler a function of the step"
        )
        raise checks.refuse("what make_optimizer returns", made, wanted)
    torch_schedulers.refuse_plateau(setup.schedulers)
    ours = set(model.parameters())
    if not all(p in ours for group in setup.groups for p in group["params"]):
        raise OptxError(
            "the optimizer from make_optimizer holds tensors that are not the parameters of the "
            "model that it was given: build it from that model. If they are float32 master copies, "
            "check the optimizer that steps them, with the model and params in float32"
        )
    # Ours follows its curves with or without a scheduler.
    moving = [o for o in setup.ours if not all(x.is_constant for x in curves_of(o.recipe))]
    return Setup(setup.optimizers, torch_schedulers.with_our_own(setup.schedulers, moving))


class _SharingTensors(TorchFunctionMode):
    """Detaches what `deepcopy` would copy: it refuses a tensor that was computed from weights."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def _on_meta(buffer: torch.Tensor) -> torch.Tensor:
    return torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")


def skeleton(
    model: torch.nn.Module,
    make: Callable[[str, torch.Tensor], torch.Tensor],
    make_buffer: Callable[[torch.Tensor], torch.Tensor] = _on_meta,
) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """Copy a model without its tensors, and return the copy and its parameters by name.

    Args:
        model: It stays as it is.
        make: Gives each new parameter's data, from the original's name and the original.
        make_buffer: Gives each new buffer, from the original. By default it has no values.
    """
    memo: dict[int, Any] = {id(b): make_buffer(b) for b in model.buffers()}
    parameters: dict[str, torch.Tensor] = {}
    for p, tensor in describe(model).items():
        twin = torch.nn.Parameter(make(tensor.name, p), p.requires_grad)
        vars(twin).update(vars(p))  # Some trainers mark parameters with attributes.
        copy_hooks(p, twin)
        memo[id(p)] = parameters[tensor.name] = twin
    with _SharingTensors():
        return copy.deepcopy(model, memo), parameters


def copy_hooks(original: torch.Tensor, p: torch.Tensor) -> None:
    """Give a parameter the gradient hooks of another, in place of its own."""
    registers = p.register_hook, p.register_post_accumulate_grad_hook
    for own, hooks, register in zip(*map(gradient_hooks, (p, original)), registers, strict=True):
        own.clear()
        for hook in hooks.values() if p.requires_grad else ():
            register(hook)


def has_hooks(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether any of them has a gradient hook."""
    return any(any(gradient_hooks(p)) for p in parameters)


def call_hooks(parameters: Iterable[torch.Tensor], step: int) -> None:
    """Pass the parameters' gradients through their hooks, as a backward pass would.

    Autograd itself would call them outside the modes that keep the check in float64.
    """
    try:
        for p in (p for p in parameters if p.grad is not None):
            on_gradient, afterwards = gradient_hooks(p)
            with torch.no_grad():
                for hook in list(on_gradient.values()):
                    if (changed := hook(cast(torch.Tensor, p.grad))) is not None:
                        p.grad = changed
                for hook in list(afterwards.values()):
                    hook(p)
    except Exception as error:
        raise failure("a gradient hook in torch", f"at step {step:,}", error) from error
