"""AlmondGod/tinyworlds."""

from optx import schedules
from optx.spec import checks
from optx.spec.algorithms import AdamW, Muon
from optx.spec.recipe import Group, Recipe
from optx.spec.selectors import Name, Ndim


@checks.checked_keywords
def tinyworlds(
    *,
    learning_rate: float,
    n_updates: int,
    optimizer: str = "adamw",
    muon_momentum: float = 0.95,
    muon_backend_steps: int = 5,
) -> Recipe:
    """Return the recipe of tinyworlds, a small world model (AlmondGod/tinyworlds).

    It is AdamW, or Muon for the matrices and AdamW for the rest. The rate warms up for 5 % of the
    run, and then follows a cosine to 1 % of its peak.

    Args:
        learning_rate: The peak learning rate.
        n_updates: The run's length.
        optimizer: `"adamw"` or `"muon"`.
        muon_momentum: Muon's momentum.
        muon_backend_steps: The number of Newton-Schulz iterations.

    Examples:
        >>> recipe = tinyworlds(learning_rate=1e-3, n_updates=1000, optimizer="muon")
        >>> print(recipe.groups[0].algorithm)
        Muon(form='sum')
    """
    total = checks.integer("n_updates", n_updates, least=1)
    schedule = schedules.warmup_cosine(
        checks.non_negative("learning_rate", learning_rate),
        total_steps=total,
        warmup_steps=int(0.05 * total),
        end_ratio=0.01,
    )
    muon = Muon(
        momentum=checks.beta("muon_momentum", muon_momentum),
        ns_steps=checks.integer("muon_backend_steps", muon_backend_steps, most=99),
        form="sum",
    )
    groups = [Group(AdamW(), weight_decay=0.01)]
    decay = ~(Ndim(min=1, max=1) | Name(r"\.bias$|norm"))
    notes = []
    if checks.choice("optimizer", optimizer, ("adamw", "muon")) == "muon":
        matrices = Ndim(min=2, max=2) & ~Name("embed")
        groups.insert(0, Group(muon, where=matrices, weight_decay=0.01))
        decay = matrices | decay
        notes.append(
            "tinyworlds gives Muon every 2-D parameter without 'embed' in its name, and always "
            "decays it: output heads and 2-D norm weights too"
        )
    return Recipe(groups, schedule, decay=decay, clip_norm=1.0, notes=notes)
