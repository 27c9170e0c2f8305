"""AnswerDotAI/ModernBERT."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from optx.presets._composer import SCHEDULERS, Clock
from optx.presets._spelling import refuse_misspelt
from optx.spec import checks
from optx.spec.algorithms import Adam, AdamW, StableAdamW
from optx.spec.errors import OptxError
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import Phase, Phased
from optx.spec.selectors import EVERYTHING, Name, Ndim

_OPTIMIZERS = ("adamw", "decoupled_adamw", "stableadamw", "decoupled_stableadamw")
_REQUIRED = ("name", "lr", "betas", "eps", "weight_decay")
_SCHEDULER_KEYS = {
    name: dict(list(inspect.signature(scheduler).parameters.items())[1:])
    for name, scheduler in SCHEDULERS.items()
}


@checks.checked_keywords
def modernbert(
    *,
    optimizer: Mapping[str, Any],
    scheduler: Mapping[str, Any],
    max_duration: str,
    global_train_batch_size: int | None = None,
    algorithms: Mapping[str, Any] | None = None,
    tokens_per_batch: float | None = None,
) -> Recipe:
    """Return the recipe of ModernBERT, a text encoder (AnswerDotAI/ModernBERT).

    It is AdamW or StableAdamW, under one of six schedulers that are set as in Composer.
    Times are Composer's strings, such as `2000ba`, `286720000sp`, `3_000_000tok` or `0.06dur`.

    Args:
        optimizer: The section with `name`, `lr`, `betas`, `eps`, `weight_decay`, and optionally
            `filter_bias_norm_wd`. The name is `adamw` or `stableadamw`, with or without
            `decoupled_` before it, which means `decay_by="schedule"`.
        scheduler: The section with the scheduler's `name` and its own settings.
        max_duration: The run's length, as a time.
        global_train_batch_size: Samples in a step, for times in samples.
        algorithms: The section whose `gradient_clipping` is read.
        tokens_per_batch: Tokens in a step, for times in tokens. The original has no such setting,
            since it counts tokens as it trains.

    Examples:
        >>> adamw = dict(name="adamw", lr=1e-3, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.1)
        >>> scheduler = dict(name="constant_with_warmup", t_warmup="0.1dur")
        >>> modernbert(optimizer=adamw, scheduler=scheduler, max_duration="1000ba").schedule(50)
        0.0005
    """
    known = (*_REQUIRED, "filter_bias_norm_wd", "log_grad_norm")
    checks.keywords("optimizer", _section("optimizer", optimizer), known, _REQUIRED)
    checks.flag("optimizer.log_grad_norm", optimizer.get("log_grad_norm", False))
    filtered = checks.flag("filter_bias_norm_wd", optimizer.get("filter_bias_norm_wd", False))
    algorithm = _algorithm(optimizer)
    clip_norm = _clip_norm(algorithms)
    stable = isinstance(algorithm, StableAdamW)
    if stable and clip_norm:
        raise OptxError(
            f"algorithms.gradient_clipping cannot go with optimizer.name={optimizer['name']!r}, "
            "which clips its own updates"
        )

    size = checks.optional(checks.positive)
    clock = Clock(
        max_duration,
        size("global_train_batch_size", global_train_batch_size),
        size("tokens_per_batch", tokens_per_batch),
    )
    phases, notes = _phases(clock, _section("scheduler", scheduler))
    if stable:
        notes.append("optimi's Kahan summation loses the decay of 16-bit weights; ours keeps it")
    return Recipe(
        [Group(algorithm, weight_decay=optimizer["weight_decay"])],
        Phased(checks.non_negative("optimizer.lr", optimizer["lr"]), tuple(phases)),
        decay=~(Ndim(max=1) | Name(r"\.bias$")) if filtered else EVERYTHING,
        clip_norm=clip_norm,
        kahan=stable or None,  # As in optimi. Stored JAX states of this preset have the field.
        notes=notes,
    )


def _section(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, value, "a mapping of settings")
    return value


def _algorithm(optimizer: Mapping[str, Any]) -> Adam:
    name = checks.choice("optimizer.name", optimizer["name"], _OPTIMIZERS)
    betas = optimizer["betas"]
    if isinstance(betas, str) or not isinstance(betas, Sequence) or len(betas) != 2:
        raise checks.refuse("optimizer.betas", betas, "two numbers")
    kind = StableAdamW if "stable" in name else AdamW
    return kind(
        b1=checks.beta("optimizer.betas[0]", betas[0]),
        b2=checks.beta("optimizer.betas[1]", betas[1]),
        eps=checks.non_negative("optimizer.eps", optimizer["eps"]),
        decay_by="schedule" if name.startswith("decoupled") else "lr",
    )


def _clip_norm(algorithms: object) -> float | None:
    name, keys = "algorithms.gradient_clipping", ("clipping_type", "clipping_threshold")
    section = _section("algorithms", algorithms or {})
    refuse_misspelt("algorithms.", section, ["gradient_clipping"])
    clipping = section.get("gradient_clipping")
    if clipping is None:
        return None
    checks.keywords(name, _section(name, clipping), keys, required=keys)
    checks.choice("clipping_type", clipping["clipping_type"], ("norm",))
    threshold = checks.finite("clipping_threshold", clipping["clipping_threshold"])
    return threshold if threshold > 0 else None


def _phases(clock: Clock, scheduler: Mapping[str, Any]) -> tuple[list[Phase], list[str]]:
    any_key = dict.fromkeys(key for keys in _SCHEDULER_KEYS.values() for key in keys)
    checks.keywords("scheduler", scheduler, ("name", *any_key), required=("name",))
    name = checks.choice("scheduler.name", scheduler["name"], SCHEDULERS)
    keys = _SCHEDULER_KEYS[name]
    used = {key: value for key, value in scheduler.items() if key in keys}
    required = [key for key, parameter in keys.items() if parameter.default is parameter.empty]
    checks.keywords(f"scheduler {name}", used, keys, required)
    checks.non_negative("alpha_f", used.get("alpha_f", 0))
    idle = [key for key in scheduler if key not in ("name", *keys)]
    notes = [f"scheduler.{key} has no effect with {name}" for key in idle]
    return SCHEDULERS[name](clock, **used), notes
