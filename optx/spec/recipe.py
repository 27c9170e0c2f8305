"""`Recipe`: everything about a run's optimizer, as plain data."""

import functools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from optx.spec import checks
from optx.spec.algorithms import Algorithm, Frozen, Slot, reach, running
from optx.spec.algorithms.base import Hyper, check_hyper
from optx.spec.algorithms.registry import check_registered
from optx.spec.errors import OptxError, listing
from optx.spec.fan_in import FanIn
from optx.spec.layer_decay import EMBEDDINGS, LAYER, LayerDecay
from optx.spec.schedule import External, Schedule
from optx.spec.selectors import EVERYTHING, Selector, selector, wanted_names
from optx.spec.tensors import Form, is_half, working_dtype

STATE_DTYPES = ("float64", "float32", "bfloat16", "float16")
GROUP_METRICS = ("grad_norm", "weight_norm", "update_ratio")
"""What both engines measure for each group on request."""

if TYPE_CHECKING:
    Scale: TypeAlias = float | FanIn
else:  # OmegaConf reads the annotations of what Hydra builds, and refuses such a union.
    Scale = Any


@checks.checked_keywords
@dataclass(frozen=True)
class Group:
    """An algorithm and the parameters it takes. The first group that matches one gets it.

    Attributes:
        algorithm: Such as `AdamW()` or `Frozen()`, or a registered one of your own.
        where: The parameters to take.
        weight_decay: A number or a schedule. It applies to those of the group's parameters that the
            recipe's `decay` selects.
        lr_scale: What multiplies the group's learning rate, and so that rate's peak too. `FanIn`
            gives each tensor a factor of its own.
        required: Whether it is an error if the group takes no parameter. With `None` it is one
            if `where` picks by `Name`, since that is how a misspelt name shows.
        schedule: Its own learning-rate curve, in place of the recipe's.
        start_step: It is frozen until this step. Its bias correction counts from there, while its
            schedules count from step 0.
        cautious_decay: Whether only those elements decay that the step also moves toward 0.
        name: What metrics and `explain` call it, in place of `group0`, `group1` and so on.

    Examples:
        >>> import optx
        >>> head = Group(optx.AdamW(), where=optx.Name("^head"), lr_scale=10)
        >>> rest = Group(optx.AdamW(), weight_decay=0.1, start_step=200)
    """

    algorithm: Algorithm
    _: KW_ONLY
    where: Selector = EVERYTHING
    weight_decay: Hyper = 0.0
    lr_scale: Scale = 1.0
    required: bool | None = field(default=None, compare=False)
    schedule: Schedule | None = None
    start_step: int = 0
    cautious_decay: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        checks.fields(
            self,
            algorithm=check_registered,
            where=selector,
            weight_decay=functools.partial(check_hyper, within="non_negative"),
            lr_scale=_check_scale,
            required=checks.optional(checks.flag),
            schedule=checks.optional(_check_schedule),
            start_step=checks.integer,
            cautious_decay=checks.flag,
            name=checks.optional(_check_name),
        )
        if self.cautious_decay and running.decays_by_gradient(self.algorithm):
            raise OptxError(
                f"cautious_decay compares the decay with the step, but {self.algorithm} adds it to "
                "the gradient: pass decay_by='lr'"
            )


def _check_scale(name: str, value: object) -> Scale:
    return value if isinstance(value, FanIn) else checks.non_negative(name, value)


def _check_name(name: str, value: object) -> str:
    """It becomes a key of metrics and of checkpoints, where `/` and `.` separate the parts."""
    if not isinstance(value, str) or not re.fullmatch(r"[^\W\d][\w-]{0,99}", value):
        raise checks.refuse(name, value, "a word of up to 100 letters, digits, '_' and '-'")
    return value


def shared_scale(group: Group) -> float:
    """The part of its `lr_scale` that all of its tensors have."""
    return 1.0 if isinstance(group.lr_scale, FanIn) else group.lr_scale


def group_names(recipe: "Recipe") -> list[str]:
    """What metrics call each group."""
    return [group.name or f"group{index}" for index, group in enumerate(recipe.groups)]


def trained_groups(recipe: "Recipe") -> dict[int, str]:
    """The name of each group that is not `Frozen`, by its position."""
    names = enumerate(group_names(recipe))
    return {i: name for i, name in names if not isinstance(recipe.groups[i].algorithm, Frozen)}


def is_required(group: Group) -> bool:
    """Whether it must take a parameter."""
    return bool(wanted_names(group.where)) if group.required is None else group.required


def _check_schedule(name: str, value: object) -> Schedule:
    if not isinstance(value, Schedule):
        wanted = (
            "one of optx.schedules (constant for a number, "
            "from_values or from_function for any curve)"
        )
        raise checks.refuse(name, value, wanted)
    return value


def scheduled_settings(group: Group) -> dict[str, Schedule]:
    """The group's settings that follow a schedule, apart from the learning rate."""
    decay = {"weight_decay": group.weight_decay} if isinstance(group.weight_decay, Schedule) else {}
    return running.scheduled(group.algorithm) | decay


def curves_of(recipe: "Recipe") -> list[Schedule]:
    """Every schedule that it follows."""
    rates = [group.schedule or recipe.schedule for group in recipe.groups]
    return rates + [x for group in recipe.groups for x in scheduled_settings(group).values()]


def planned_steps(recipe: "Recipe") -> int | None:
    """The length of the run that it was made for, if its rate tells one.

    A rate that ends as it reaches its peak is only a warm-up, and the run goes on after it.
    """
    curves = [x.source if isinstance(x, External) else x for x in curves_of(recipe)]
    if not all(isinstance(curve, Schedule) for curve in curves):
        return None
    rates = [(x, x.total_steps) for x in curves[: len(recipe.groups)] if x.total_steps]
    if all(rate.curve(steps + 1).argmax() >= steps - 1 for rate, steps in rates):
        return None
    return max(curve.total_steps or 0 for curve in curves)


def norm_setting(recipe: "Recipe") -> str | None:
    """The setting by which a step depends on the norm of all gradients, if there is one."""
    if recipe.clip_norm is not None:
        return "clip_norm"
    return "skip_nonfinite" if recipe.skip_nonfinite else None


def dtype_name(name: str, value: Any) -> str:
    """A float dtype's name, from a string or from any framework's dtype."""
    spelt = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    if spelt.strip().lower() not in STATE_DTYPES:
        raise checks.refuse(name, spelt, "'bfloat16', 'float32' or 'float64'")
    return checks.choice(name, spelt, STATE_DTYPES)


def _check_decay(name: str, value: object) -> Selector:
    """`optx.wd_mask` is a function for Optax, and carries the selector that means the same."""
    return selector(name, getattr(value, "selector", value))


@checks.checked_keywords
@dataclass(frozen=True)
class Recipe:
    """A training set-up that JAX and torch carry out alike.

    Attributes:
        groups: Which parameters get which algorithm. Every trainable one must match a group.
        schedule: The learning rate, from `optx.schedules`.
        decay: The parameters that get their group's weight decay: a selector, or `optx.wd_mask`.
        clip_norm: The limit of the gradients' global norm `n`, or `None` for no clipping.
        clip_eps: Gradients are scaled by `min(1, clip_norm / (n + clip_eps))`.
            torch has 1e-6 and Optax has 0.
        kahan: Whether 16-bit parameters get Kahan summation, which adds what rounding takes from
            one update to the next. It is on unless this is `False`.
        state_dtype: The dtype of the moments and of the Kahan compensation. `None` means float32,
            or float64 for float64 parameters. `"bfloat16"` is rounded without bias.
        notes: What a user of the recipe should know, such as the quirks that a preset reproduces.
        layer_decay: What `with_layer_decay` set.
        stochastic_rounding: Whether 16-bit parameters are rounded up or down at random, so that
            they are right on average. It takes the place of Kahan summation, and needs no state.
        skip_nonfinite: Whether a step is left out if its gradients' norm is NaN or infinite. It
            then changes nothing, and is not counted.
        ema: The decay `d` of an average of the weights, or a schedule of it. The average starts
            from the first weights, and `e ← d·e + (1 - d)·p` follows each update. It is kept in
            float32, for `optx.eval_params` and the torch optimizer's `eval_weights`.

    Examples:
        >>> import optx
        >>> rate = optx.schedules.warmup_cosine(3e-4, total_steps=1000, warmup_steps=100)
        >>> recipe = Recipe([Group(optx.AdamW(), weight_decay=0.1)], rate, decay=optx.Ndim(min=2))
        >>> Recipe.from_dict(recipe.to_dict()) == recipe
        True
    """

    groups: Sequence[Group]
    schedule: Schedule
    _: KW_ONLY
    decay: Selector = EVERYTHING
    clip_norm: float | None = None
    clip_eps: float = 1e-6
    kahan: bool | None = None
    state_dtype: str | None = None
    notes: Sequence[str] = field(default=(), compare=False)
    layer_decay: LayerDecay | None = None
    stochastic_rounding: bool = False
    skip_nonfinite: bool = False
    ema: Hyper | None = None

    def __post_init__(self) -> None:
        if not self.groups or not _is_list_of(self.groups, Group):
            raise checks.refuse("groups", self.groups, "a list of one or more Group")
        if self.layer_decay is not None and not isinstance(self.layer_decay, LayerDecay):
            raise checks.refuse("layer_decay", self.layer_decay, "set by Recipe.with_layer_decay")
        if not _is_list_of(self.notes, str):
            raise checks.refuse("notes", self.notes, "a list of strings")
        checks.fields(
            self,
            groups=lambda _, groups: tuple(groups),
            notes=lambda _, notes: tuple(notes),
            schedule=_check_schedule,
            decay=_check_decay,
            clip_norm=checks.optional(checks.positive),
            clip_eps=checks.non_negative,
            kahan=checks.optional(checks.flag),
            state_dtype=checks.optional(dtype_name),
            stochastic_rounding=checks.flag,
            skip_nonfinite=checks.flag,
            ema=checks.optional(functools.partial(check_hyper, within="beta")),
        )
        algorithms = (group.algorithm for group in self.groups if self.ema is not None)
        if averaging := next(filter(running.has_eval_weights, algorithms), None):
            raise OptxError(
                f"{type(averaging).__name__} keeps its own average of the weights, so ema would "
                "be a second one: leave ema out"
            )
        if self.kahan and self.stochastic_rounding:
            raise OptxError(
                "stochastic_rounding takes the place of Kahan summation, but kahan=True asks for "
                "that: set kahan=None"
            )
        names = group_names(self)
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise OptxError(f"several groups are called {listing(repeated)}: rename one")
        for group in () if isinstance(self.schedule, External) else self.groups:
            peak = (group.schedule or self.schedule).peak
            if group.algorithm.decays_by_schedule and not peak * shared_scale(group):
                raise OptxError(
                    "decay_by='schedule' divides by the peak rate, which is 0: "
                    f"peak={peak}, lr_scale={group.lr_scale}"
                )

    def with_layer_decay(
        self, factor: float, *, layer: str = LAYER, embeddings: Selector = EMBEDDINGS
    ) -> "Recipe":
        """Return the same recipe with layer-wise learning-rate decay, as in BEiT and timm.

        The last layer's rate is multiplied by `factor`, that of the one before by `factor²`, and
        so on down to the embeddings. What is neither, such as the head, keeps its rate.

        Args:
            factor: From each layer to the one before it.
            layer: A regular expression whose one group is the layer's number in a torch name.
            embeddings: What comes before the first layer.
        """
        return replace(self, layer_decay=LayerDecay(factor, layer, embeddings))

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as dicts, lists, strings and numbers, with a format version."""
        from optx.spec.io import recipe_format

        return recipe_format.encode(self)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Recipe":
        """Return the recipe that `to_dict` gave this for. OmegaConf's `DictConfig` will do."""
        from optx.spec.io import recipe_format

        return recipe_format.decode(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json`, `.yaml` or `.yml` file, whole or not at all."""
        from optx.spec.io import recipe_format

        recipe_format.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Recipe":
        """Read a file that `save` wrote, in this release or an earlier one."""
        from optx.spec.io import recipe_format

        return recipe_format.load(path)


def _is_list_of(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def check_recipe(value: object) -> Recipe:
    if not isinstance(value, Recipe):
        raise checks.refuse("recipe", value, "an optx.Recipe")
    return value


def state_slots(
    recipe: Recipe, algorithm: Algorithm, shape: tuple[int, ...], dtype: str, form: Form
) -> dict[str, Slot]:
    """Each array of state for a parameter of this shape and dtype, with the engines' own."""
    slots = dict(running.slots_of(algorithm, shape, form))
    compensates = recipe.kahan is not False and not recipe.stochastic_rounding
    if compensates and is_half(dtype) and not isinstance(algorithm, Frozen):
        slots[running.COMPENSATION] = Slot(torch_key="kahan_comp")
    if recipe.ema is not None and not isinstance(algorithm, Frozen):
        slots[running.AVERAGE] = Slot(start="parameter", dtype="float32")
    return slots


def slot_dtype(recipe: Recipe, slot: Slot, dtype: str) -> str:
    """The dtype in which a slot is kept for a parameter of this dtype."""
    if slot.dtype:
        return "float64" if dtype == "float64" else slot.dtype
    return recipe.state_dtype or working_dtype(dtype)


def try_out(recipe: Recipe) -> Recipe:
    """Refuse a recipe that cannot train, before an optimizer is built from it."""
    # Not in `Recipe` itself, so that a stored one still opens and can be changed.
    if check_recipe(recipe).state_dtype == "float16":
        raise OptxError(
            "state_dtype='float16' stores values under 3e-8 as 0, and the squares of ordinary "
            "gradients are that small: use 'bfloat16', which takes the same memory"
        )
    for algorithm in dict.fromkeys(group.algorithm for group in recipe.groups):
        check_registered("algorithm", algorithm)  # Its class may have been defined again since.
        is_external = any(isinstance(x, External) for x in running.scheduled(algorithm).values())
        # An external setting has no value to try, and may be a tracer, which no cache may keep.
        if not is_external and reach(algorithm) == "anything":
            running.try_out(algorithm)
    return recipe
