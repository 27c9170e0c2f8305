"""The Flax trainer whose decay mask Irodori-TTS follows."""

from optx import schedules
from optx.spec import checks
from optx.spec.algorithms import AdamW
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import NO_DECAY_KEYS, Key


@checks.checked_keywords
def echo(
    *,
    learning_rate: float,
    num_steps: int,
    weight_decay: float | None = 0.0,
    clip_by_global_norm: float | None = None,
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
) -> Recipe:
    """Return the recipe of the Flax trainer whose decay mask Irodori-TTS follows.

    It is AdamW with `optx.wd_mask` and Optax's clipping. The rate warms up for 5 % of the run, and
    then follows a cosine to 0.

    Args:
        learning_rate: The peak learning rate.
        num_steps: The run's length.
        weight_decay: The weight decay. `None` means 0.
        clip_by_global_norm: The limit of the gradients' norm. 0 or `None` switches clipping off.
        adam_b1: AdamW's β₁.
        adam_b2: AdamW's β₂.

    Examples:
        >>> echo(learning_rate=1e-3, num_steps=1000).schedule(50)
        0.001
    """
    total = checks.integer("num_steps", num_steps, least=1)
    adamw = AdamW(b1=checks.beta("adam_b1", adam_b1), b2=checks.beta("adam_b2", adam_b2))
    return Recipe(
        [Group(adamw, weight_decay=0.0 if weight_decay is None else weight_decay)],
        schedules.warmup_cosine(
            checks.non_negative("learning_rate", learning_rate),
            total_steps=total,
            warmup_steps=int(0.05 * total),
        ),
        decay=~Key(*NO_DECAY_KEYS),
        clip_norm=checks.clip_limit("clip_by_global_norm", clip_by_global_norm),
        clip_eps=0.0,
        notes=[
            "echo's wd_mask reads whole path components at any depth: "
            "nothing inside a module called gate or out_proj decays, while embeddings do"
        ],
    )
