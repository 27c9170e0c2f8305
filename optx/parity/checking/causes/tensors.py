"""Identify what each side does to the tensors that differ, and compare the two results.

That is done on the first steps, under several kinds of gradient, and then through the whole run.
The parameters are held still, so that one step's fault does not change the next one's input.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from optx.parity.arrays import Array
from optx.parity.checking.causes.findings import FITTED, SAME_CURVE, Difference, close, ratio
from optx.parity.checking.causes.rates import (
    Decay,
    caution_difference,
    decay_difference,
    decay_order,
    factor_difference,
    rate_difference,
)
from optx.parity.checking.causes.settings import (
    other_algorithm,
    reset_difference,
    scale_difference,
    setting_differences,
    undetermined_difference,
    without_corrections,
)
from optx.parity.checking.comparison import update_tolerance
from optx.parity.checking.observing import (
    ShortRuns,
    WholeRun,
    fitting_order,
    shown_by_jax,
    shown_by_torch,
)
from optx.parity.checking.trial import Trial
from optx.parity.identify.candidates import MuonInParts, family, title
from optx.parity.identify.replay import DECAY, Fit, Observed, Shown, traits
from optx.parity.identify.search import Fitter, follow_run
from optx.spec.algorithms import Adafactor, Muon

_NOISE = 30
"""A fitted rate or decay may be off by this many times the error that its fit left."""
_MUON = 3e-3
"""The most that the guard on Muon's norm blurs its rate."""
_FOLLOWED_STEPS = 3_000
"""Tensors × steps. Beyond that, one tensor is followed for all that have behaved alike."""
_DOUBTFUL_STEPS = 4
"""Where a fit breaks off, what it made of its last steps was probably wrong."""
_FEWEST_ELEMENTS = 4
"""With fewer, any setting that changes could reproduce one run, so several are made."""
_FEWEST_SIGNS, _MOST_REPEATED_STEPS = 512, 2_000
"""Elements × steps that tell one change from another under a sign; and the steps spent on that."""

Fits = tuple[Fit, Fit]
"""torch's and JAX's, of the same steps."""


@dataclass(frozen=True)
class Explanation:
    """What differs on one tensor."""

    differences: list[Difference] = field(default_factory=list)
    rates: tuple[Array, Array] | None = None
    """Each side's learning rate, with every other known factor taken out, if it was measured."""


@dataclass(frozen=True)
class _Context:
    """What is known of a tensor besides its fits."""

    trial: Trial
    name: str
    shares: list[Array]
    """For each side and each of the first steps, the share of it that decays without a gradient.

    It is empty unless that is one share at any size, as it is not if L2 decay gets normalised.
    """
    any_decay: list[bool]
    """For each side, whether any tensor decays there."""
    group: str | None
    """Its name, if other tensors have other rates in torch."""
    common: float | None = None
    """JAX's rate over torch's on the other tensors, if that is one number."""

    @property
    def declared(self) -> Array | None:
        """The rate that its group states in torch."""
        return self.trial.declared_rates.get(self.name)

    def steps_at_its_stated_rate(self, torch: Fit) -> bool:
        """Only a stock optimizer is sure to go on as it began. Adagrad may lower the rate."""
        if self.declared is None or not self.trial.dry_run.stock:
            return False
        stated = self.declared[: torch.steps]
        return not stated.any() or ratio(torch.rates, stated, SAME_CURVE) is not None

    def tolerance(self, noise: float) -> float:
        """The relative error of a rate whose fit left this error."""
        return max(update_tolerance(self.trial.sides.jax.precision), min(_NOISE * noise, _MUON))


def explain_tensors(trial: Trial, first_steps: Mapping[str, int]) -> dict[str, Explanation]:
    """Explain the tensors that move on both sides, and differ from these steps on.

    A tensor is left out if nothing was found that reproduces both sides' updates.
    """
    # Muon's come last, since its factor is told from the rate by the others.
    names = sorted(
        fitting_order(trial.space, first_steps), key=trial.probes.orthogonalized[0].__contains__
    )
    tolerance = update_tolerance(trial.sides.jax.precision)
    short_runs = [
        ShortRuns(side, trial.short_run_steps, trial.scales.unclipped, tolerance, matrices, shown)
        for side, matrices, shown in zip(
            trial.sides,
            trial.probes.orthogonalized,
            _shown(trial, trial.short_run_steps),
            strict=True,
        )
    ]
    fits, contexts = _fit_first_steps(trial, short_runs, names), _contexts(trial, names)
    early = [name for name in names if first_steps[name] < trial.short_run_steps]
    found: dict[str, Explanation] = {}
    # JAX's rate over torch's, on the tensors that are not Muon's. It is 1 on those that agree.
    ratios = {1.0} if set(trial.both_move).difference(early, trial.scales.orthogonalized) else set()
    for name in early:
        contexts[name] = replace(contexts[name], common=min(ratios) if len(ratios) == 1 else None)
        seen, context = [side.observe(name) for side in short_runs], contexts[name]
        if own := (
            (_compare_fits(fits[name], seen, context) if name in fits else None)
            or _compare_updates(seen, context)
            or (_compare_updates(seen, context, context.shares) if context.shares else None)
        ):
            found[name] = own
            if own.rates and name not in trial.probes.orthogonalized[0]:
                ratios.add(round(ratio(*own.rates[::-1], FITTED * tolerance) or 0.0, 5))
    if trial.steps > trial.short_run_steps:
        later = [n for n in names if n not in early or (n in found and found[n].rates)]
        leaders = _leaders(trial, {name: first_steps[name] for name in later}, fits, found)
        followed = {name: contexts[name] for name in leaders.values()}
        whole = _explain_whole_run(trial, followed, short_runs, fits, found)
        found |= {name: whole[leader] for name, leader in leaders.items() if leader in whole}
    return found | _flipped_signs(trial, first_steps, fits, found)


def _shown(trial: Trial, steps: int) -> list[Callable[[str], Sequence[Shown]]]:
    """For each side, the sets of settings that may be a tensor's."""
    groups, injected = (
        shown_by_torch(trial.sides.torch, steps),
        shown_by_jax(trial.sides.jax, steps),
    )

    def in_torch(name: str) -> Sequence[Shown]:
        return [groups[name]] if name in groups else []

    def in_jax(name: str) -> Sequence[Shown]:
        # A chain that shows nothing may still follow torch's schedules.
        curves = {key: x for key, x in groups.get(name, {}).items() if np.ptp(x)}
        return [*injected, curves] if curves else injected

    return [in_torch, in_jax]


def _fit_first_steps(
    trial: Trial, short_runs: Sequence[ShortRuns], names: Sequence[str]
) -> dict[str, Fits]:
    """The fits of the tensors that have one on both sides."""
    setup = trial.dry_run.setup
    hints = [group.algorithm for ours in setup.ours for group in ours.recipe.groups]
    # In float64 its floors seldom act, so another form with an ε of 0 would fit too.
    hints += [Adafactor(form="torch")] if setup.has("torch.Adafactor") else []
    fitter = Fitter(hints)
    found = {}
    for done, name in enumerate(names):
        trial.progress("finding causes", done / len(names))
        seen = [side.observe(name).usable() for side in short_runs]
        # A stock optimizer shows whatever changes. Searching for more would take long, in vain.
        if trial.dry_run.stock:
            (torch,) = fitter.fit(seen[0], steady=True)
            (jax,) = fitter.fit(seen[1] if torch else None)
        else:
            torch, jax = fitter.fit(*seen)
        if torch and jax and torch.steps == jax.steps:
            found[name] = torch, jax
    return found


def _contexts(trial: Trial, names: Sequence[str]) -> dict[str, _Context]:
    """Without a gradient, all that moves a tensor is its decay."""
    zeros, ones = np.zeros((trial.short_run_steps, trial.space.size)), np.ones(trial.space.size)
    decays, doubled = (
        np.array([side.respond(zeros, size * ones) / -size for side in trial.sides])
        for size in (1, 2)
    )
    places = {name: np.s_[..., trial.space.slices[name]] for name in names}
    peaks = {rates.max() for rates in {id(x): x for x in trial.declared_rates.values()}.values()}
    any_decay = [bool(own.any()) for own in decays]
    return {
        name: _Context(
            trial,
            name,
            list(decays[at].mean(axis=-1)) if close(decays[at], doubled[at], SAME_CURVE) else [],
            any_decay,
            name if len(peaks) > 1 else None,
        )
        for name, at in places.items()
    }


def _compare_fits(fits: Fits, seen: Sequence[Observed], context: _Context) -> Explanation | None:
    """The differences between two fits, each named once. `seen` is what they were made from."""
    (torch, jax), trial, found = fits, context.trial, []
    rule, tolerance = family(torch.algorithm), context.tolerance(max(torch.noise, jax.noise))
    if title(torch.algorithm) != title(jax.algorithm):
        found.append(other_algorithm(torch, jax))
        if rule != family(jax.algorithm) or rule in ("Muon", "ScheduleFreeAdamW"):
            return Explanation(found)
    declared = None if context.declared is None else context.declared[: torch.steps]
    stated = dict(*seen[0].shown[:1]) | ({} if declared is None else {"lr": declared})
    # Each of these would pass for several other differences.
    if single := reset_difference(torch, jax) or scale_difference(torch, jax, stated):
        return Explanation([*found, single])
    if undetermined := undetermined_difference(fits, seen):
        alike = all(np.array_equal(x, jax.settings.get(k, x)) for k, x in torch.settings.items())
        return None if alike else Explanation([*found, undetermined])

    rates, correction = [fit.rates * _muons_factor(fit, seen[0]) for fit in fits], None
    if rule == "Adam":
        rates, correction = without_corrections(fits, rates, trial.short_run_steps, tolerance)
    found += [correction] if correction else []
    whole_run = torch.steps == trial.inputs.total_steps
    found += setting_differences(torch, jax, seen[0].usable() or seen[0], whole_run, not correction)
    shares = [fit.rates * fit.settings[DECAY] * (not fit.has_l2) + fit.shrinks for fit in fits]
    if order := decay_order(rates, shares, tolerance):
        return Explanation([*found, order])

    # What torch's rule multiplies its stated rate by is no part of either side's rate.
    unit = None if declared is None else ratio(rates[0], declared, FITTED * tolerance)
    rates = [own / (unit or 1.0) for own in rates]
    first = [[x[: trial.short_run_steps] for x in curves] for curves in (shares, rates)]
    if rule == "Muon" and (
        factor := factor_difference(
            seen[0], first[0], first[1], unit or 1.0, context.common, tolerance
        )
    ):
        found.append(factor[0])
        rates[1] = rates[1] / factor[1]
    if torch.cautious != jax.cautious and shares[0].any() and shares[1].any():
        found.append(caution_difference(in_torch=torch.cautious))
    decays = list(map(Decay, rates, shares, (fit.settings[DECAY] * fit.has_l2 for fit in fits)))
    if declared is not None and unit and close(rates[0], declared, tolerance):
        rates[0] = declared  # It has all its digits, which the fix needs.
    return _with_rate_and_decay(found, rates, decays, tolerance, context)


def _muons_factor(fit: Fit, seen: Observed) -> float:
    """A fit cannot tell it from the rate, so it counts as part of that at first."""
    if isinstance(fit.algorithm, Muon) and not isinstance(fit.algorithm, MuonInParts):
        return fit.algorithm._factor_for(seen.shape, seen.form)
    return 1.0


def _compare_updates(
    seen: Sequence[Observed], context: _Context, shares: Sequence[Array] = ()
) -> Explanation | None:
    """Whatever the rule, JAX has another rate if each of its updates is a multiple of torch's.

    With `shares`, that much decay is first taken out of each side's updates.
    """
    if context.declared is None:
        return None
    rates, values = context.declared[: seen[0].steps], seen[0].watched_values
    torch, jax = (
        own.updates.reshape(own.steps, -1) + (np.outer(shares[side], values) if shares else 0)
        for side, own in enumerate(seen)
    )
    factors, error = multiples(torch, jax)
    if not error <= max(own.tolerance for own in seen):
        return None
    both = [rates, rates * factors]
    decays = [Decay(rate, share, 0 * share) for rate, share in zip(both, shares, strict=False)]
    found = _with_rate_and_decay([], both, decays, context.tolerance(error), context)
    return found if found.differences else None


def multiples(torch: Array, jax: Array) -> tuple[Array, float]:
    """For each row, the factor that takes torch's nearest to JAX's; and the worst error left."""
    power, sizes = (torch * torch).sum(axis=1), np.linalg.norm(jax, axis=1)
    factors = (torch * jax).sum(axis=1) / np.where(power > 0, power, 1)
    misses = np.linalg.norm(jax - factors[:, None] * torch, axis=1)
    return factors, float((misses / np.where(sizes > 0, sizes, 1)).max())


def _with_rate_and_decay(
    found: list[Difference],
    rates: Sequence[Array],
    decays: Sequence[Decay],
    tolerance: float,
    context: _Context,
) -> Explanation:
    (torch, jax), whole_run = rates, len(rates[0]) == context.trial.inputs.total_steps
    rate = rate_difference(torch, jax, tolerance, whole_run=whole_run, group=context.group)
    decay = None
    if decays:
        decay = decay_difference(decays[0], decays[1], tolerance, whole_run, context.any_decay)
    return Explanation([*found, *filter(None, (decay, rate))], (torch, jax))


def _leaders(
    trial: Trial,
    first_steps: Mapping[str, int],
    fits: Mapping[str, Fits],
    found: Mapping[str, Explanation],
) -> dict[str, str]:
    """For each tensor, the one that is followed through the run for it: itself, or one like it."""
    curves = {id(rates): rates for rates in trial.declared_rates.values()}
    shapes = {key: (x / (x.max() or 1)).round(9).tobytes() for key, x in curves.items()}
    first: dict[tuple[object, ...], str] = {}
    leaders, spare = {}, _FOLLOWED_STEPS // trial.steps
    for name, step in first_steps.items():
        own = found.get(name, Explanation())
        alike = (
            step,
            shapes.get(id(trial.declared_rates.get(name))),
            *((fit.algorithm, *np.round([*fit.at(-1).values()], 12)) for fit in fits.get(name, ())),
            *(x for x in own.differences if x.cause != "learning_rate"),
            round(own.rates[1].sum() / (own.rates[0].sum() or 1), 4) if own.rates else 1.0,
        )
        is_affordable = spare > 0 and trial.space.count(name) >= _FEWEST_ELEMENTS
        leaders[name] = first.setdefault(alike, name)
        if is_affordable:
            leaders[name], spare = name, spare - 1
    return leaders


def _observe_whole_run(
    trial: Trial, names: Sequence[str], short_runs: Sequence[ShortRuns], fits: Mapping[str, Fits]
) -> dict[str, list[Observed]]:
    """Each tensor's updates on each side."""
    matrices = trial.probes.orthogonalized[0] | trial.probes.orthogonalized[1]
    first_steps = trial.first_steps()
    runs_needed = _FEWEST_ELEMENTS / min(map(trial.space.count, names))
    for name in (name for name in names if name in fits and _takes_signs(trial, name, fits[name])):
        signs = trial.space.count(name) * (trial.steps - first_steps[name])
        runs_needed = max(
            runs_needed, min(_FEWEST_SIGNS / signs, _MOST_REPEATED_STEPS // trial.steps)
        )
    seeds = range(math.ceil(runs_needed))
    found: dict[str, list[Observed]] = {name: [] for name in names}
    for side, short in zip(trial.sides, short_runs, strict=True):
        stage = trial.stage(f"following the settings in {side.label}")
        runs = [
            WholeRun(
                trial.representatives, trial.steps, trial.scales.unclipped, matrices, seed
            ).observe(side, names, short.tolerance, stage)
            for seed in seeds
        ]
        for name in names:
            found[name].append(functools.reduce(Observed.joined, (run[name] for run in runs)))
    return found


def _explain_whole_run(
    trial: Trial,
    contexts: Mapping[str, _Context],
    short_runs: Sequence[ShortRuns],
    fits: Mapping[str, Fits],
    so_far: Mapping[str, Explanation],
) -> dict[str, Explanation]:
    """Explanations that reach beyond the first steps.

    Args:
        trial: The runs.
        contexts: One for each tensor that is to be followed.
        short_runs: Each side's first steps.
        fits: Those of the first steps.
        so_far: What the first steps explained.
    """
    observed = _observe_whole_run(trial, list(contexts), short_runs, fits) if contexts else {}
    shown = functools.cache(lambda: _shown(trial, trial.steps))
    earlier: list[list[Fit]] = []

    def by_fits(name: str) -> Explanation | None:
        seen = [replace(x, shown=own(name)) for x, own in zip(observed[name], shown(), strict=True)]
        starts = [side.observe(name).usable() for side in short_runs]
        runs = [own.usable() for own in seen]
        both = [
            follow_run(fit, start, run, [other[side] for other in earlier])
            for side, (fit, start, run) in enumerate(zip(fits[name], starts, runs, strict=True))
            if start and run
        ]
        if len(both) < len(seen):
            return None
        earlier.append(both)
        steps = min(fit.steps for fit in both)
        steps -= _DOUBTFUL_STEPS if steps < trial.steps else 0
        if steps <= trial.short_run_steps:
            return None
        cut = both[0].until(steps), both[1].until(steps)
        return _compare_fits(cut, [own.until(steps) for own in seen], contexts[name])

    found = {}
    for done, (name, context) in enumerate(contexts.items()):
        trial.progress("fitting the whole run", done / len(contexts))
        known = so_far.get(name, Explanation()).differences
        only_the_rate = all(x.cause == "learning_rate" for x in known)
        own = _compare_updates(observed[name], context) if only_the_rate else None
        if name in fits and not (own and context.steps_at_its_stated_rate(fits[name][0])):
            fitted = by_fits(name)
            own = fitted if fitted and fitted.differences else own
        if own:
            found[name] = own
    return found


def _flipped_signs(
    trial: Trial,
    first_steps: Mapping[str, int],
    fits: Mapping[str, Fits],
    found: Mapping[str, Explanation],
) -> dict[str, Explanation]:
    """A β that was found to change on other tensors may flip a sign too rarely to be fitted."""
    differences = itertools.chain.from_iterable(own.differences for own in found.values())
    change = next((x for x in differences if x.cause == "betas" and x.step is not None), None)
    sentence = "<tensors> then differ<s> too, probably in signs that this change flips."
    return {
        name: Explanation([replace(change, sentence=sentence)])
        for name, both in fits.items()
        if change
        and not found.get(name, Explanation()).differences
        and first_steps[name] >= (change.step or 0)
        and _takes_signs(trial, name, both)
    }


def _takes_signs(trial: Trial, name: str, fits: Fits) -> bool:
    return all(traits(fit.algorithm, trial.space.shape(name)).takes_signs for fit in fits)
