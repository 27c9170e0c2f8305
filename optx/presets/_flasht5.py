"""catie-aq/flashT5."""

from typing import Any

from optx import schedules
from optx.spec import checks
from optx.spec.algorithms import AdamWScale
from optx.spec.errors import OptxError
from optx.spec.recipe import Group, Recipe, dtype_name
from optx.spec.selectors import Name

_FINAL_RATE = 1e-5


@checks.checked_keywords
def flasht5(
    *,
    learning_rate: float,
    max_steps: int,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    warmup_steps: int = 0,
    warmup_ratio: float = 0.0,
    max_grad_norm: float | None = 1.0,
    scheduler: str = "cosine",
    kahan_sum: bool | None = None,
    use_state_dtype: Any = None,
    foreach: bool = False,
) -> Recipe:
    """Return the recipe of flashT5, a fast T5 (catie-aq/flashT5).

    It is `AdamWScale`, with a warm-up from half the peak rate. Then the rate follows a cosine to
    1e-5, or a warm-up-stable-decay schedule.

    Args:
        learning_rate: The peak learning rate.
        max_steps: The run's length.
        adam_beta1: β₁.
        adam_beta2: β₂.
        adam_epsilon: ε.
        weight_decay: The weight decay.
        warmup_steps: The length of the warm-up.
        warmup_ratio: Its share of the run, if `warmup_steps` is 0.
        max_grad_norm: The limit of the gradients' norm. 0 or `None` switches clipping off.
        scheduler: `"cosine"` or `"wsd"`. The original sets it in its script, and not in a config.
        kahan_sum: Whether 16-bit parameters get Kahan summation. It is on unless this is `False`.
        use_state_dtype: The dtype of the moments.
        foreach: It is accepted and has no effect, since it changes only the original's speed.

    Examples:
        >>> flasht5(learning_rate=0.01, max_steps=1000, warmup_steps=100).schedule(0)
        0.005
    """
    checks.flag("foreach", foreach)
    algorithm = AdamWScale(
        b1=checks.beta("adam_beta1", adam_beta1),
        b2=checks.beta("adam_beta2", adam_beta2),
        eps=checks.non_negative("adam_epsilon", adam_epsilon),
    )
    notes = [
        "flashT5 spares every name that contains 'bias' or 'ln' from decay, "
        "relative_attention_bias.weight and kiln.weight too"
    ]
    total = checks.integer("max_steps", max_steps, least=1)
    by_ratio = int(total * checks.fraction("warmup_ratio", warmup_ratio))
    warmup = checks.warmup("warmup_steps", warmup_steps, "max_steps", total) or by_ratio
    if checks.choice("scheduler", scheduler, ("cosine", "wsd")) == "cosine":
        peak = checks.positive("learning_rate", learning_rate)
        schedule = schedules.warmup_cosine(
            peak,
            total_steps=total,
            warmup_steps=warmup,
            start_ratio=0.5,
            end_ratio=_FINAL_RATE / peak,
        )
        if peak < _FINAL_RATE:
            notes.append(f"the cosine ends at the absolute rate 1e-5, so from {peak:g} it rises")
    elif 2 * warmup > total:
        raise OptxError(
            f"scheduler='wsd' decays for as long as it warms up, so a warm-up of {warmup} steps "
            f"(warmup_steps, warmup_ratio) needs max_steps of {2 * warmup} or more, got {total}"
        )
    else:
        schedule = schedules.wsd(
            checks.non_negative("learning_rate", learning_rate),
            total_steps=total,
            warmup_steps=warmup,
            decay_steps=warmup,
            start_ratio=0.5,
            end_ratio=0.5,
        )
    if checks.optional(checks.flag)("kahan_sum", kahan_sum):
        notes.append("flashT5's Kahan summation loses the decay of 16-bit weights; ours keeps it")
    return Recipe(
        [Group(algorithm, weight_decay=weight_decay)],
        schedule,
        decay=~Name("bias|LayerNorm|layernorm|layer_norm|ln"),
        clip_norm=checks.clip_limit("max_grad_norm", max_grad_norm),
        kahan=kahan_sum,
        state_dtype=checks.optional(dtype_name)("use_state_dtype", use_state_dtype),
        notes=notes,
    )
