"""The migration check's result."""

import functools
import html
import os
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from optx.parity.arrays import Array
from optx.spec.errors import listing
from optx.spec.io.files import save_figure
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
            `algorithm`, `muon_scale`, `accumulation`, `precision` or `unexplained`.
        parameters: The torch names of the tensors that it affects.
        message: What differs, with both sides' values.
        torch_value: The setting in torch.
        jax_value: The setting in JAX.
        fix: What to change, on the JAX side unless it says otherwise.
        step: The first step at which it shows, counted from 0.
    """

    cause: str
    parameters: tuple[str, ...]
    message: str
    torch_value: Any
    jax_value: Any
    fix: str
    step: int | None = None

    def __str__(self) -> str:
        return f"{self.cause}: {self.message} {self.fix}"


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the runs showed. The verdict rests on this alone."""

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


class Report:
    """What `check` found. It prints as a table, and is true if `ok`.

    The verdict is settled when `check` returns. The causes take longer, and are worked out when
    the report is first printed or its `findings` or `notes` are read.
    """

    def __init__(
        self,
        findings: list[Finding],
        notes: list[str],
        _evidence: Evidence | None = None,
        _find_causes: Callable[[], Causes] = Causes,
    ) -> None:
        self._findings, self._notes = findings, notes
        self._evidence, self._find_causes = _evidence or Evidence(), _find_causes

    @functools.cached_property
    def _causes(self) -> Causes:
        causes, self._find_causes = self._find_causes(), Causes  # That frees both sides.
        return causes

    def __getstate__(self) -> dict[str, Any]:
        return {"_causes": self._causes, **vars(self)}

    @property
    def findings(self) -> list[Finding]:
        """One for each fault."""
        return self._findings or self._causes.findings

    @property
    def notes(self) -> list[str]:
        """Harmless differences, how the sides were run, and what was not exercised."""
        return self._causes.notes + self._notes

    @property
    def verdict(self) -> Literal["same", "different", "inconclusive"]:
        """Whether the sides make the same updates. If that is open, `reason` says why."""
        if self._findings or self.first_step is not None:
            return "different"
        return "inconclusive" if self._evidence.doubt else "same"

    @property
    def ok(self) -> bool:
        """Whether the verdict is `"same"`."""
        return self.verdict == "same"

    @property
    def reason(self) -> str | None:
        """Why the verdict is `"inconclusive"`, and what to do about it."""
        return self._evidence.doubt or None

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
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "reason": self.reason,
            "steps": self.steps,
            "first_step": self.first_step,
            "findings": [asdict(f) | {"parameters": list(f.parameters)} for f in self.findings],
            "notes": list(self.notes),
            "errors": dict(worst),
        }

    def _headline(self) -> str:
        extent = (
            f"{counted(len(self._evidence.names), 'tensor')} over {counted(self.steps, 'step')}"
        )
        onset = "" if self.first_step is None else f" from step {self.first_step:,}"
        return {
            "same": f"torch and JAX make the same updates on {extent}",
            "different": f"torch and JAX differ{onset}: "
            f"{counted(len(self.findings), 'finding')} on {extent}",
            "inconclusive": f"the check is inconclusive after {counted(self.steps, 'step')}",
        }[self.verdict]

    def _rows(self) -> list[list[str]]:
        def cell(value: Any) -> str:
            return "" if value is None else str(value)

        return [["cause", "tensors", "from step", "torch", "JAX"]] + [
            [f.cause, listing(f.parameters, 1), *map(cell, (f.step, f.torch_value, f.jax_value))]
            for f in self.findings
        ]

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
        headline, notes = tags("b", [self._headline()]), tags("li", self.notes)
        return f"<p>{headline}</p>{reason}{grid if rows else ''}<ul>{notes}</ul>"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Both rate curves, and the error of each tensor over each run. `path` is a PNG or SVG."""
        from optx.parity.plot import draw

        evidence = self._evidence
        figure = draw(self._headline(), self._causes.curves, evidence.names, evidence.errors)
        if path is not None:
            save_figure(figure, path)
        return figure
