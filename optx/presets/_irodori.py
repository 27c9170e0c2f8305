"""Aratako/Irodori-TTS."""

from optx.spec import checks
from optx.spec.algorithms import AdamW, Muon
from optx.spec.algorithms.muon import ADJUSTMENTS
from optx.spec.recipe import Group, Recipe
from optx.spec.schedule import Phase, Phased, ramp
from optx.spec.selectors import Name, Ndim

_NO_DECAY = Name(r"(?i)\.bias$|norm.*\.weight$|out_proj|freqs|phases") | (
    Name(r"(?i)\.(attention|mlp)_adaln\.") & Name(r"(?i)shift|scale|gate|adaln_rank_")
)
_MATRICES = Ndim(min=2) & ~Name(r"embedding|out_proj\.weight$")


@checks.checked_keywords
def irodori(
    *,
    learning_rate: float = 1e-4,
    weight_decay: float = 0.01,
    optimizer: str = "muon",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_eps: float = 1e-8,
    muon_momentum: float = 0.95,
    muon_adjust_lr_fn: str = "match_rms_adamw",
    lr_scheduler: str = "none",
    warmup_steps: int = 0,
    stable_steps: int = 0,
    min_lr_scale: float = 0.1,
    max_steps: int = 200_000,
    grad_clip_norm: float | None = 1.0,
) -> Recipe:
    """Return the recipe of Irodori-TTS, a speech model (Aratako/Irodori-TTS).

    It is Muon for the matrices and AdamW for the rest, or AdamW alone. The schedule is constant, a
    cosine, or warm-up-stable-decay.

    Args:
        learning_rate: The peak learning rate.
        weight_decay: The weight decay.
        optimizer: `"muon"` or `"adamw"`.
        adam_beta1: AdamW's β₁.
        adam_beta2: AdamW's β₂.
        adam_eps: AdamW's ε.
        muon_momentum: Muon's momentum.
        muon_adjust_lr_fn: Muon's `adjust_lr`.
        lr_scheduler: `"none"`, `"cosine"` or `"wsd"`.
        warmup_steps: The length of the warm-up.
        stable_steps: How long `wsd` stays at the peak.
        min_lr_scale: Where the decay ends, as a share of the peak.
        max_steps: The run's length.
        grad_clip_norm: The limit of the gradients' norm. 0 or `None` switches clipping off.

    Examples:
        >>> [type(group.algorithm).__name__ for group in irodori().groups]
        ['Muon', 'AdamW']
    """
    adamw = AdamW(
        b1=checks.beta("adam_beta1", adam_beta1),
        b2=checks.beta("adam_beta2", adam_beta2),
        eps=checks.non_negative("adam_eps", adam_eps),
    )
    muon = Muon(
        momentum=checks.beta("muon_momentum", muon_momentum),
        adjust_lr=checks.choice("muon_adjust_lr_fn", muon_adjust_lr_fn, ADJUSTMENTS),
    )
    groups = [Group(adamw, weight_decay=weight_decay)]
    notes = ["irodori's decay rule reads substrings, so it only approximates optx.wd_mask"]
    if checks.choice("optimizer", optimizer, ("muon", "adamw")) == "muon":
        groups.insert(0, Group(muon, where=_MATRICES, weight_decay=weight_decay, required=True))
        notes.append(
            "irodori fails on a Muon parameter of three or more dimensions; "
            "here a convolution's is one matrix, and any other a stack of matrices"
        )

    kind = checks.choice("lr_scheduler", lr_scheduler, ("none", "cosine", "wsd"))
    total = checks.integer("max_steps", max_steps, least=1)
    warmup = checks.integer("warmup_steps", warmup_steps)
    stable = checks.integer("stable_steps", stable_steps)
    floor = min(max(checks.finite("min_lr_scale", min_lr_scale), 0.0), 1.0)
    phases: tuple[Phase, ...] = (Phase("constant", until=total),)
    if kind != "none":
        checks.warmup("warmup_steps", warmup, "max_steps", total)
        decay_from = min(warmup + (stable if kind == "wsd" else 0), total)
        phases = (
            Phase("linear", until=warmup, start=0.0, origin=-1, length=warmup),  # (s + 1)/w
            Phase("constant", until=decay_from),
            ramp("cosine", decay_from, total, 1.0, floor),
        )
        if decay_from == total:
            notes.append("the run ends before its decay begins")
        if floor != min_lr_scale:
            notes.append(f"min_lr_scale={min_lr_scale} is clamped to {floor}")
    if kind == "none" and warmup:
        notes.append("warmup_steps has no effect with lr_scheduler='none'")
    if kind != "wsd" and stable:
        notes.append(f"stable_steps has no effect with lr_scheduler={kind!r}")

    return Recipe(
        groups,
        Phased(checks.non_negative("learning_rate", learning_rate), phases),
        decay=~_NO_DECAY,
        clip_norm=checks.clip_limit("grad_clip_norm", grad_clip_norm),
        notes=notes,
    )
