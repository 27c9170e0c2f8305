"""What a recipe decides for each parameter of a model."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optx.spec.algorithms import Algorithm, Frozen
from optx.spec.errors import OptxError, listing, suggestion
from optx.spec.fan_in import FanIn
from optx.spec.recipe import Recipe, slot_dtype, state_slots
from optx.spec.schedule import Schedule
from optx.spec.tensors import Tensor, fold, fold_together
from optx.spec.text import byte_size, counted, table

_ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Entry:
    """What a recipe decides for one parameter.

    Attributes:
        name: The parameter's name in torch.
        shape: Its shape in torch.
        algorithm: Its group's algorithm, or `Frozen()` if it is not trained.
        weight_decay: Its weight decay, which is 0 unless the recipe's `decay` selects it.
        lr_scale: What multiplies its rate, with `FanIn` and layer-wise decay included.
        group: The position of its group in the recipe; `None` where the model itself freezes it.
        tensor: All that the rules know about it.
        schedule: Its group's own learning-rate schedule.
        start_step: The step until which it is frozen.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        decay_scale: What multiplies a scheduled `weight_decay`. A number has it included.
    """

    name: str
    shape: tuple[int, ...]
    algorithm: Algorithm
    weight_decay: float | Schedule
    lr_scale: float
    group: int | None = field(compare=False)
    tensor: Tensor = field(compare=False, repr=False)
    schedule: Schedule | None = None
    start_step: int = 0
    cautious_decay: bool = False
    decay_scale: float = 1.0

    @property
    def treatment(self) -> tuple[object, ...]:
        """It is equal for two entries whose parameters are updated by the same rule."""
        timing = self.schedule, self.start_step
        decay = self.weight_decay, self.decay_scale, self.cautious_decay
        return self.algorithm, self.lr_scale, *timing, *decay

    @property
    def is_trained(self) -> bool:
        return not isinstance(self.algorithm, Frozen)


def decide(recipe: Recipe, tensor: Tensor) -> Entry | None:
    """A tensor's entry, or `None` if no group takes it."""
    if not tensor.trainable:
        return Entry(tensor.name, tensor.shape, Frozen(), 0.0, 1.0, None, tensor)
    for index, group in enumerate(recipe.groups):
        if group.where.matches(tensor):
            return _entry(recipe, index, tensor)
    return None


def _entry(recipe: Recipe, index: int, tensor: Tensor) -> Entry:
    group = recipe.groups[index]
    decays = not isinstance(group.algorithm, Frozen) and recipe.decay.matches(tensor)
    decay, scale, decay_scale = group.weight_decay if decays else 0.0, group.lr_scale, 1.0
    if isinstance(scale, FanIn):
        scale = scale.scale(tensor)
        decay_scale = 1 / scale if group.algorithm._decay_grows_with_the_rate else 1.0
    if not isinstance(decay, Schedule):
        decay, decay_scale = decay * decay_scale, 1.0
    return Entry(
        tensor.name,
        tensor.shape,
        group.algorithm,
        decay,
        scale,
        index,
        tensor,
        group.schedule,
        group.start_step,
        group.cautious_decay and bool(decay),
        decay_scale,
    )


def assign(recipe: Recipe, tensors: Sequence[Tensor], others: Sequence[Tensor] = ()) -> list[Entry]:
    """Every tensor's entry, or an error that names those that the recipe cannot train.

    `others` are the rest of the model, if `tensors` are only a part of it.
    """
    decided = [decide(recipe, tensor) for tensor in tensors]
    if left := [t.name for t, entry in zip(tensors, decided, strict=True) if entry is None]:
        raise OptxError(
            f"no group takes {listing(left)}: end the recipe with a group for the rest, "
            "such as Group(AdamW()) or Group(Frozen())"
        )
    entries = [entry for entry in decided if entry is not None]
    if recipe.layer_decay and tensors:
        scales = recipe.layer_decay.scales([*tensors, *others])
        entries = [
            dataclasses.replace(e, lr_scale=e.lr_scale * scales[e.name]) if e.is_trained else e
            for e in entries
        ]
    trained = [entry for entry in entries if entry.is_trained]
    if odd := [
        f"{e.name} ({e.tensor.dtype})" for e in trained if e.tensor.dtype not in _ITEM_BYTES
    ]:
        raise OptxError(f"only real floats of 16 to 64 bits can be trained, not {listing(odd)}")
    if flat := [e for e in trained if len(e.shape) < e.algorithm.min_ndim]:
        algorithm = flat[0].algorithm
        least = {1: "one", 2: "two"}.get(algorithm.min_ndim, algorithm.min_ndim)
        names = listing(entry.name for entry in flat if entry.algorithm == algorithm)
        raise OptxError(
            f"{type(algorithm).__name__} needs {least} or more dimensions, "
            f"but got {names}: narrow its group with where=Ndim(min={algorithm.min_ndim}), or put "
            "optx.scale_by inside optax.partition"
        )
    _refuse_disagreements(recipe, entries)
    return entries


def _refuse_disagreements(recipe: Recipe, entries: Sequence[Entry]) -> None:
    """Refuse rules whose outcome rests on an accident of naming."""

    def treatment(tensor: Tensor) -> object:
        entry = decide(recipe, tensor)
        return entry and entry.treatment

    frozen_adapters = []
    for entry in entries:
        tensor = entry.tensor
        # A head that is tied to an embedding follows it, as it must in Flax, which has only that.
        for alias in () if tensor.has_embedding_name else tensor.aliases:
            if treatment(dataclasses.replace(tensor, name=alias)) != treatment(tensor):
                raise OptxError(
                    f"{tensor.name} is tied to {alias}, and the recipe's rules decide otherwise "
                    "for each name: use a rule that takes both names or neither"
                )
        if "lora_" in tensor.name and tensor.role == "kernel" and not entry.is_trained:
            unnamed = decide(recipe, dataclasses.replace(tensor, role=None))
            frozen_adapters += [fold(tensor.name)] if unnamed and unnamed.is_trained else []
    if frozen_adapters:
        raise OptxError(
            "LoRA's matrices are kernels, so Key('kernel') would freeze them too: "
            f"{listing(dict.fromkeys(frozen_adapters))}. Add `& ~Name('lora_')` to train them, "
            "or freeze them by Name"
        )


class Plan(Mapping[str, Entry]):
    """Each parameter's algorithm and decay, by torch name. It prints as a table.

    `plan[name]` has the parameter's `shape`, `algorithm`, `weight_decay`, `lr_scale`, `schedule`,
    `start_step` and `cautious_decay`, and the position of its `group`.

    Two plans are equal if they treat the same tensors alike, whichever framework they came from.

    Attributes:
        recipe: The recipe that was applied.
        warnings: What looks like a mistake, followed by the recipe's notes.
    """

    _stacks: Mapping[str, tuple[str, ...]] = {}
    """For a layer of a scanned leaf, the names of all its layers. Older pickles lack it."""

    def __init__(
        self,
        recipe: Recipe,
        entries: Iterable[Entry],
        warnings: Iterable[str],
        stacks: Iterable[Sequence[str]] = (),
    ) -> None:
        self._stacks = {name: tuple(names) for names in stacks for name in names}
        self.recipe = recipe
        self.warnings = tuple(warnings)
        self._entries = {entry.name: entry for entry in entries}

    def __getitem__(self, name: str) -> Entry:
        if name in self._entries:
            return self._entries[name]
        for entry in self._entries.values():
            if name in entry.tensor.aliases:
                return entry
        raise KeyError(f"no parameter {name!r}: {suggestion(name, list(self._entries)[:1000])}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def state_bytes(self) -> int:
        """The memory that the optimizer's state takes.

        A scanned leaf has each slot for all of its layers, even if only one of them needs it.
        """
        sizes = {}
        for name, entry in self.items():
            stack, dtype = self._stacks.get(name, (name,)), entry.tensor.dtype
            slots = state_slots(self.recipe, entry.algorithm, entry.shape, dtype, entry.tensor.form)
            for key, slot in slots.items():
                size = len(stack) * math.prod(entry.shape if slot.shape is None else slot.shape)
                sizes[stack[0], key] = size * _ITEM_BYTES[slot_dtype(self.recipe, slot, dtype)]
        return sum(sizes.values())

    def rule(self, name: str) -> str:
        """The parts of the recipe that decided a parameter's algorithm and decay."""
        entry = self[name]
        if entry.group is None:
            return "not trainable"
        group = self.recipe.groups[entry.group]
        reason = group.where.reason(entry.tensor)
        rule = f"group {group.name or entry.group}" + (
            "" if reason == "Everything()" else f": {reason}"
        )
        if group.weight_decay and not entry.weight_decay and entry.is_trained:
            rule += f"; no decay: {self.recipe.decay.reason(entry.tensor)}"
        return rule

    def to_dict(self) -> dict[str, Any]:
        """The plan as data for JSON."""
        parameters = {
            name: {
                "shape": list(entry.shape),
                "algorithm": type(entry.algorithm).__name__,
                "settings": {
                    field.name: _plain(getattr(entry.algorithm, field.name))
                    for field in dataclasses.fields(entry.algorithm)
                },
                "weight_decay": _plain(entry.weight_decay),
                "decay_scale": entry.decay_scale,
                "cautious_decay": entry.cautious_decay,
                "lr_scale": entry.lr_scale,
                "schedule": _plain(entry.schedule),
                "start_step": entry.start_step,
                "rule": self.rule(name),
            }
            for name, entry in self.items()
        }
        return {
            "parameters": parameters,
            "state_bytes": self.state_bytes,
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        warnings = [f"warning: {warning}" for warning in self.warnings]
        return "\n".join([table(table_rows(self)), "", *summary_lines(self), *warnings])


def table_rows(plan: Plan) -> list[list[str]]:
    """The table's header and rows, with one row for layers that are treated alike."""
    alike: dict[tuple[object, ...], list[Entry]] = {}
    for name, entry in plan.items():
        key = (fold(name), entry.shape, entry.treatment, plan.rule(name))
        alike.setdefault(key, []).append(entry)
    rows = [["parameter", "shape", "algorithm", "decay", "rule"]]
    for entry, *more in alike.values():
        names = [x.name for x in (entry, *more)]
        name = f"{fold_together(names)} ×{len(names)}" if more else entry.name
        scale = "" if entry.lr_scale == 1 else f" at {entry.lr_scale:g}× rate"
        shape = "×".join(map(str, entry.shape)) or "scalar"
        algorithm = type(entry.algorithm).__name__ + scale
        if entry.start_step:
            algorithm += f" from step {entry.start_step:,}"
        scheduled = isinstance(entry.weight_decay, Schedule)
        decay = "scheduled" if scheduled else f"{entry.weight_decay:g}"
        if entry.decay_scale != 1:
            decay += f" ×{entry.decay_scale:g}"
        if entry.cautious_decay:
            decay += ", cautious"
        rows.append([name, shape, algorithm, decay, plan.rule(entry.name)])
    return rows


def summary_lines(plan: Plan) -> list[str]:
    """What is printed below the table: totals, schedules, and the size of the state."""
    sizes: dict[Algorithm, list[int]] = {}
    for entry in plan.values():
        sizes.setdefault(entry.algorithm, []).append(entry.tensor.size)
    decayed = sum(entry.tensor.size for entry in plan.values() if entry.weight_decay)
    return [
        *(
            f"{key}: {counted(sum(n), 'parameter')} in {counted(len(n), 'tensor')}"
            for key, n in sizes.items()
        ),
        *(
            f"group {group.name or index}: {setting} follows {curve}"
            for index, group in enumerate(plan.recipe.groups)
            for setting, curve in (
                ("the learning rate", group.schedule),
                ("the decay", group.weight_decay),
            )
            if isinstance(curve, Schedule)
        ),
        f"decayed: {decayed:,} of {sum(map(sum, sizes.values())):,} parameters",
        *_options(plan.recipe),
        f"optimizer state: {byte_size(plan.state_bytes)}",
    ]


def _options(recipe: Recipe) -> Iterator[str]:
    if recipe.ema is not None:
        yield f"the weights are averaged with the decay {recipe.ema}"
    if recipe.stochastic_rounding:
        yield "16-bit parameters are rounded stochastically"
    if recipe.skip_nonfinite:
        yield "a step whose gradients are not finite is skipped"


def _plain(setting: Any) -> Any:
    return str(setting) if isinstance(setting, Schedule) else setting
