"""The migration check's result."""

import html
import os
import textwrap
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from optx.parity.arrays import Array
from optx.spec.errors import listing
from optx.spec.files import save_figure
from optx.spec.tensors import fold
from optx.spec.text import counted, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        cause: `learning_rate`, `weight_decay`, `epsilon`, `betas`, `nesterov`, `clipping`,
            `algorithm`, `muon_scale` or `unexplained`.
        parameters: The torch names of the tensors that it affects.
        message: What differs, with both sides' values.
        torch_value: The setting in torch.
        jax_value: The setting in JAX.
        fix: What to change, on the JAX side unless it says otherwise.
    """

    cause: str
    parameters: tuple[str, ...]
    message: str
    torch_value: Any
    jax_value: Any
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}: {self.fix}"


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `check` found. It prints as a table, and is true if `ok`.

    Attributes:
        findings: One for each fault.
        notes: Harmless differences, and what was not covered.
    """

    findings: list[Finding]
    notes: list[str]
    _names: list[str] = field(default_factory=list)
    _errors: dict[str, Array] = field(default_factory=dict)
    """For each kind of gradient, `(steps, tensors)`."""
    _curves: list[tuple[Array, Array, Array]] = field(default_factory=list)
    """Steps, torch's rates and JAX's."""

    @property
    def ok(self) -> bool:
        """Whether both sides made the same updates."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise an `AssertionError` with the report as its message, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as data for JSON."""
        worst = np.max([errors.max(axis=0) for errors in self._errors.values()], axis=0)
        return {
            "ok": self.ok,
            "findings": [asdict(f) | {"parameters": list(f.parameters)} for f in self.findings],
            "notes": list(self.notes),
            "errors": dict(zip(self._names, worst.tolist(), strict=True)),
        }

    def _headline(self) -> str:
        tensors = counted(len(self._names), "tensor")
        if self.ok:
            return f"torch and JAX make the same updates on {tensors}"
        return f"torch and JAX differ: {counted(len(self.findings), 'finding')} on {tensors}"

    def _rows(self) -> list[list[str]]:
        return [["cause", "tensors", "torch", "JAX"]] + [
            [
                f.cause,
                listing(f.parameters, 1),
                str(f.torch_value),
                str(f.jax_value),
            ]
            for f in self.findings
        ]

    def __repr__(self) -> str:
        def wrapped(text: str) -> str:
            return textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)

        blocks = [self._headline()]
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
        headline, notes = tags("b", [self._headline()]), tags("li", self.notes)
        return f"<p>{headline}</p>{grid * bool(rows)}<ul>{notes}</ul>"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Both rate curves, and the error of each tensor at each step. `path` is a PNG or SVG."""
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 8), layout="constrained")
        rates, heat = figure.subplots(2, height_ratios=(1, 2))
        for index, (steps, torch, jax) in enumerate(self._curves):
            every = slice(None, None, max(1, len(steps) // 5000))
            rates.plot(
                steps[every], torch[every], "C1", lw=3, alpha=0.6, label=None if index else "torch"
            )
            rates.plot(steps[every], jax[every], "C0--", label=None if index else "JAX")
        rates.set(xlabel="step", ylabel="learning rate", title=self._headline())
        if self._curves:
            rates.legend()

        errors = np.concatenate(list(self._errors.values()))
        folded: dict[str, Array] = {}
        for name, column in zip(self._names, errors.T, strict=True):
            folded[fold(name)] = np.maximum(folded.get(fold(name), 0), column)
        shown = sorted(folded, key=lambda name: -folded[name].max())[:40]
        image = np.maximum([folded[name] for name in shown], 1e-9)
        drawn = heat.imshow(
            image, aspect="auto", norm=LogNorm(1e-9, 1), cmap="magma_r", interpolation="nearest"
        )
        length = len(errors) / len(self._errors)
        heat.set_xticks(length * (np.arange(len(self._errors)) + 0.5) - 0.5, list(self._errors))
        heat.set_yticks(range(len(shown)), shown, fontsize=8, parse_math=False)
        heat.vlines(length * np.arange(1, len(self._errors)) - 0.5, -0.5, len(shown) - 0.5, "grey")
        heat.set_xlabel(f"{length:.0f} steps of each kind of gradient")
        figure.colorbar(drawn, label="relative error of the update")
        if path is not None:
            save_figure(figure, path)
        return figure
