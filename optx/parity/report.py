"""The result of checking two optimizers, of comparing two models, or of both."""

import functools
import html
import math
import os
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from optx.parity.arrays import Array
from optx.spec.errors import listing
from optx.spec.io.files import save_figure
from optx.spec.layout import Layout
from optx.spec.text import counted, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RateCurves = list[tuple[Array, Array]]
"""Pairs of torch's and JAX's learning rate at every step."""


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        cause: `learning_rate`, `weight_decay`, `epsilon`, `betas`, `nesterov`, `clipping`,
            `algorithm`, `muon_scale`, `accumulation`, `precision` or `unexplained` in the
            optimizers; `forward`, `loss`, `gradient`, `statistics` or `initialization` in the
            models.
        parameters: The torch names of the tensors that it affects.
        message: What differs, with both sides' values.
        torch_value: The setting in torch.
        jax_value: The setting in JAX.
        fix: What to change, on the JAX side unless it says otherwise.
        step: The first step at which it shows, counted from 0.
        gap: Where activations or gradients differ, their distance over their norm.
    """

    cause: str
    parameters: tuple[str, ...]
    message: str
    torch_value: Any
    jax_value: Any
    fix: str
    step: int | None = None
    gap: float | None = None

    def __str__(self) -> str:
        return f"{self.cause}: {self.message} {self.fix}"


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the optimizers' runs showed. Their verdict rests on this alone."""

    names: list[str] = field(default_factory=list)
    steps: int = 0
    errors: dict[str, Array] = field(default_factory=dict)
    """For each kind of gradient, the largest relative error by stretch of steps and tensor."""
    first_step: int | None = None
    """The first step at which the sides differ, if they do."""
    doubt: str = ""
    """Why there is no verdict, and what to do."""


@dataclass(frozen=True)
class Causes:
    """Why the sides differ."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be looked into."""
    curves: RateCurves = field(default_factory=list)
    """The learning rates that were measured."""


class LayerGap(NamedTuple):
    name: str
    gap: float
    is_finding: bool


@dataclass(frozen=True)
class ModelEvidence:
    """What the comparison of the models showed."""

    findings: list[Finding]
    notes: list[str]
    doubt: str
    layout: Layout
    names: list[str]
    """The parameters that were paired."""
    activations: list[LayerGap]
    """At the input of each layer, once the differences before it are taken out."""
    gradients: list[LayerGap]
    without_gradient: list[str]
    """The tensors whose twins get a gradient of exactly 0 in JAX."""

    def headline(self) -> str:
        extent = counted(len(self.names), "tensor")
        if self.findings:
            return f"the models differ: {counted(len(self.findings), 'finding')} on {extent}"
        if self.doubt:
            return "the comparison of the models is inconclusive"
        return f"the models compute the same loss and gradients on {extent}"


class Report:
    """What `check` or `compare` found. It prints as a table, and is true if `ok`.

    The verdict is settled when they return. The causes of a difference in the optimizers take
    longer, and are worked out when the report is first printed or its `findings` or `notes` are
    read.
    """

    def __init__(
        self,
        findings: list[Finding],
        notes: list[str],
        _evidence: Evidence | None = None,
        _find_causes: Callable[[], Causes] = Causes,
        _models: ModelEvidence | None = None,
    ) -> None:
        self._findings, self._notes, self._models = findings, notes, _models
        self._evidence, self._find_causes = _evidence or Evidence(), _find_causes
        self._has_optimizers = _evidence is not None or _models is None

    def _with_models(self, other: "Report") -> "Report":
        """This report on the optimizers, joined to one on the models."""
        return Report(self._findings, self._notes, self._evidence, self._find_causes, other._models)

    @property
    def _without_gradient(self) -> list[str]:
        return self._models.without_gradient if self._models else []

    @functools.cached_property
    def _causes(self) -> Causes:
        causes, self._find_causes = self._find_causes(), Causes  # That frees both sides.
        return causes

    def __getstate__(self) -> dict[str, Any]:
        return {"_causes": self._causes, **vars(self)}

    @property
    def findings(self) -> list[Finding]:
        """One for each fault, those in the models first."""
        return (self._models.findings if self._models else []) + self._of_the_optimizers

    @property
    def _of_the_optimizers(self) -> list[Finding]:
        return self._findings or self._causes.findings

    @property
    def notes(self) -> list[str]:
        """Harmless differences, how the sides were run, and what was not exercised."""
        return (self._models.notes if self._models else []) + self._causes.notes + self._notes

    @property
    def layout(self) -> Layout | None:
        """How the models pair up, if they were compared. See its `unpaired` and `unproved`."""
        return self._models.layout if self._models else None

    @property
    def verdict(self) -> Literal["same", "different", "inconclusive"]:
        """Whether all that was compared agrees. If that is open, `reason` says why."""
        if self._optimizers_differ or (self._models and self._models.findings):
            return "different"
        return "inconclusive" if self.reason else "same"

    @property
    def _optimizers_differ(self) -> bool:
        return bool(self._findings) or self.first_step is not None

    @property
    def ok(self) -> bool:
        """Whether the verdict is `"same"`."""
        return self.verdict == "same"

    @property
    def reason(self) -> str | None:
        """Why the verdict is `"inconclusive"`, and what to do about it."""
        doubts = (self._models.doubt if self._models else "", self._evidence.doubt)
        return " ".join(filter(None, doubts)) or None

    @property
    def steps(self) -> int:
        """How many steps were compared."""
        return self._evidence.steps

    @property
    def first_step(self) -> int | None:
        """The first step at which the updates differ, counted from 0."""
        return self._evidence.first_step

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise an `AssertionError` with the report as its message, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as data for JSON."""
        runs = [errors.max(axis=0) for errors in self._evidence.errors.values()]
        worst = (
            zip(self._evidence.names, np.max(runs, axis=0).tolist(), strict=True) if runs else ()
        )

        def finite(gap: float | None) -> float | None:
            return gap if gap is not None and math.isfinite(gap) else None

        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "reason": self.reason,
            "steps": self.steps,
            "first_step": self.first_step,
            "findings": [
                asdict(f) | {"parameters": list(f.parameters), "gap": finite(f.gap)}
                for f in self.findings
            ],
            "notes": list(self.notes),
            "errors": dict(worst),
            "compared": ["models"] * bool(self._models) + ["optimizers"] * self._has_optimizers,
            "layout": repr(self.layout) if self.layout else None,
        }

    def _headline(self) -> str:
        if not self._models:
            alone = "Only the optimizers were compared, and not the models."
            return f"{self._on_the_optimizers('torch and JAX')}\n{alone}"
        lines = [self._models.headline()]
        return "\n".join(lines + [self._on_the_optimizers("the optimizers")] * self._has_optimizers)

    def _on_the_optimizers(self, subject: str) -> str:
        extent = (
            f"{counted(len(self._evidence.names), 'tensor')} over {counted(self.steps, 'step')}"
        )
        if self._optimizers_differ:
            onset = "" if self.first_step is None else f" from step {self.first_step:,}"
            count = counted(len(self._of_the_optimizers), "finding")
            return f"{subject} differ{onset}: {count} on {extent}"
        if self._evidence.doubt:
            return f"the check is inconclusive after {counted(self.steps, 'step')}"
        return f"{subject} make the same updates on {extent}"

    def _rows(self) -> list[list[str]]:
        def cell(value: Any) -> str:
            return "" if value is None else str(value)

        rows = [["cause", "tensors", "from step", "torch", "JAX"]] + [
            [f.cause, listing(f.parameters, 1), *map(cell, (f.step, f.torch_value, f.jax_value))]
            for f in self.findings
        ]
        return rows if self._has_optimizers else [row[:2] + row[3:] for row in rows]

    def __repr__(self) -> str:
        def wrapped(text: str) -> str:
            return textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)

        blocks = [self._headline()]
        if self.reason:
            blocks.append(wrapped(self.reason))
        if self.findings:
            blocks += [table(self._rows()), "\n".join(wrapped(str(f)) for f in self.findings)]
        if self.notes:
            blocks.append("\n".join(wrapped(f"note: {note}") for note in self.notes))
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        def tags(tag: str, texts: Any) -> str:
            return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)

        header, *rows = self._rows()
        body = "".join(
            f"<tr>{tags('td', [*row, f.message, f.fix])}</tr>"
            for row, f in zip(rows, self.findings, strict=True)
        )
        grid = f"<table><tr>{tags('th', [*header, 'what differs', 'fix'])}</tr>{body}</table>"
        reason = tags("p", [self.reason] if self.reason else [])
        headline, notes = (
            tags("b", [self._headline()]).replace("\n", "<br>"),
            tags("li", self.notes),
        )
        return f"<p>{headline}</p>{reason}{grid if rows else ''}<ul>{notes}</ul>"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the report, and save it if `path` names a PNG or SVG.

        For the models, that is the gap at each layer and in each gradient. For the optimizers, it
        is both rate curves, and the error of each tensor over each run.
        """
        from optx.parity import plot

        figure, panels = plot.blank(self._headline(), bool(self._models), self._has_optimizers)
        if self._models:
            plot.draw_models(panels[0], self._models.activations, self._models.gradients)
        if self._has_optimizers:
            evidence = self._evidence
            plot.draw_optimizers(panels[-1], self._causes.curves, evidence.names, evidence.errors)
        if path is not None:
            save_figure(figure, path)
        return figure


def rounded(x: float) -> float:
    """A measured value for a finding: four digits, which is as well as ε is recovered."""
    return float(f"{x:.4g}")
