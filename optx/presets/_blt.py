"""facebookresearch/blt."""

import math
from collections.abc import Iterator
from fractions import Fraction

from optx.spec import checks
from optx.spec.algorithms import AdamW
from optx.spec.errors import OptxError
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import MAX_PHASES, Phase, Phased, ramp


@checks.checked_keywords
def blt(
    *,
    steps: int,
    lr: float = 3e-4,
    weight_decay: float = 0.1,
    epsilon: float = 1e-8,
    beta1: float = 0.9,
    beta2: float = 0.95,
    clip: float | None = 1.0,
    scheduler: str = "cosine",
    warmup: int = 2000,
    lr_min_ratio: float = 0.1,
    cycle_length: float = 1.0,
    cosine_theta: float = 1.0,
    annealing_step: int = 1000,
    decay_fraction: float = 0.1,
    exp_factor: float = 0.5,
) -> Recipe:
    """Return the recipe of the Byte Latent Transformer (facebookresearch/blt).

    It is AdamW with weight decay on every parameter, under one of five schedules.

    Args:
        steps: The run's length.
        lr: The peak learning rate.
        weight_decay: The weight decay.
        epsilon: AdamW's ε.
        beta1: AdamW's β₁.
        beta2: AdamW's β₂.
        clip: The limit of the gradients' norm. 0 or `None` switches clipping off.
        scheduler: `"constant"`, `"linear"`, `"inv_sqrt"`, `"cosine"` or `"wsd"`.
        warmup: The length of the warm-up, in steps.
        lr_min_ratio: Where the decay ends, as a share of the peak.
        cycle_length: For `cosine` and `wsd`, a cycle's share of the run.
        cosine_theta: The power to which `cosine` raises its progress.
        annealing_step: The original accepts it and never reads it.
        decay_fraction: The share of the steps in which `wsd` decays.
        exp_factor: The exponent of `inv_sqrt`.

    Examples:
        >>> blt(steps=10_000).schedule(2000)
        0.0003
    """
    adamw = AdamW(
        b1=checks.beta("beta1", beta1),
        b2=checks.beta("beta2", beta2),
        eps=checks.non_negative("epsilon", epsilon),
    )
    kind = checks.choice(
        "scheduler", scheduler, ("constant", "linear", "inv_sqrt", "cosine", "wsd")
    )
    total = checks.integer("steps", steps, least=1)
    warmup = checks.integer("warmup", warmup)
    floor = checks.non_negative("lr_min_ratio", lr_min_ratio)
    cycle = checks.positive("cycle_length", cycle_length)
    theta = checks.positive("cosine_theta", cosine_theta)
    decay_fraction = checks.non_negative("decay_fraction", decay_fraction)
    power = checks.non_negative("exp_factor", exp_factor)
    checks.integer("annealing_step", annealing_step)
    if kind in ("cosine", "wsd") and not 4 / MAX_PHASES <= cycle <= MAX_PHASES:
        raise checks.refuse("cycle_length", cycle, f"from {4 / MAX_PHASES} to {MAX_PHASES}")

    notes = ["blt decays every parameter, norms and biases too"]
    phases = []
    if kind != "constant":
        phases.append(ramp("linear", 0, checks.warmup("warmup", warmup, "steps", total), 0.0, 1.0))
    match kind:
        case "constant":
            phases.append(Phase("constant", until=total))
        case "linear":
            phases.append(ramp("linear", warmup, total, 1.0, floor))
        case "inv_sqrt":
            length = checks.positive("warmup, with scheduler='inv_sqrt',", warmup)
            phases.append(
                Phase("inverse_power", until=total, end=floor, length=length, power=power)
            )
        case "cosine":
            phases += _cosine(total, warmup, floor, cycle, theta)
            if cycle < 1 and (warmup or theta != 1):
                notes.append("with cycle_length below 1, blt's cosine jumps where a cycle ends")
        case "wsd":
            phases += _wsd(total, floor, cycle, decay_fraction)
            notes.append(
                "blt's wsd divides by the cycle's end instead of the decay's length, so it stops "
                "short of lr_min_ratio: near 0.53 of the peak with the defaults"
            )
    return Recipe(
        [Group(adamw, weight_decay=weight_decay)],
        Phased(checks.non_negative("lr", lr), tuple(phases)),
        clip_norm=checks.clip_limit("clip", clip),
        notes=notes,
    )


def _cosine(total: int, warmup: int, floor: float, cycle: float, theta: float) -> Iterator[Phase]:
    length = Fraction(total * cycle)  # Exact, as the original's floor division of floats is.
    for number in range(math.ceil(total / length)):
        start, end = (floor, 1.0) if number % 2 else (1.0, floor)
        yield Phase(
            "cosine",
            until=min(math.ceil((number + 1) * length), total),
            start=start,
            end=end,
            origin=warmup,
            length=total - warmup,
            power=theta,
            period=cycle,
        )


def _wsd(total: int, floor: float, cycle: float, decay_fraction: float) -> Iterator[Phase]:
    if decay_fraction >= cycle:
        raise OptxError(f"decay_fraction={decay_fraction} must be below cycle_length={cycle}")
    checks.positive("lr_min_ratio, with scheduler='wsd',", floor)
    if not (length := int(total * cycle)):
        raise OptxError(f"cycle_length={cycle} of steps={total} is less than one step")
    for end in range(length, total + length, length):
        stable = end - int(end * decay_fraction)
        yield Phase("constant", until=min(max(stable, 0), total))
        yield Phase("reciprocal", until=min(end, total), end=floor, origin=stable, length=end)
