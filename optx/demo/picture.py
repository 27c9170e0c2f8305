"""The demo's pictures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from optx.demo.race import Run
from optx.demo.training import CARRIED, DROPPED, Result
from optx.spec import contract
from optx.spec.io.files import save_figure

_STYLES = {
    "torch": {"color": "C1", "lw": 3.5, "alpha": 0.55},
    "Flax": {"color": "C0", "lw": 1.1},
    CARRIED: {"color": "C2", "lw": 1.3, "ls": "--"},
    DROPPED: {"color": "C3", "lw": 1.1},
}


def draw(result: Result, title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(title)
    losses, rates, errors = figure.subplots(1, 3)
    steps = np.arange(len(result.errors))
    for name, style in _STYLES.items():
        for axes, curves in ((losses, result.losses), (rates, result.rates)):
            if name in curves:
                axes.plot(steps[-len(curves[name]) :], curves[name], label=name, **style)
    losses.set(title="loss, each with its own gradients", xlabel="step")
    rates.set(title=f"learning rate: {result.rate_mismatches} steps differ", xlabel="step")
    errors.semilogy(
        steps, np.where(result.errors, result.errors, np.nan), "C4", label="worst tensor"
    )
    errors.axhline(contract.FLOAT64, color="grey", ls=":", label="tolerance")
    errors.set(title="relative error, same gradients in float64", xlabel="step", ylim=(1e-17, None))
    for axes in (losses, rates, errors):
        axes.legend()
    save_figure(figure, path)


def draw_race(runs: Mapping[str, Run], path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, steps = figure.subplots(), len(next(iter(runs.values())).losses)
    window = max(steps // 20, 1)
    lines = [
        axes.plot(
            np.arange(window - 1, steps), np.convolve(run.losses, np.ones(window) / window, "valid")
        )[0]
        for run in runs.values()
    ]
    legend = axes.legend(lines, [f"{name}: {run.held_out:.3f}" for name, run in runs.items()])
    legend.set_title("loss on held-out text")
    for label in legend.get_texts():  # A file's name may have dollar signs.
        label.set_parse_math(False)
    axes.set(xlabel="step", ylabel=f"training loss, mean of {window} steps")
    save_figure(figure, path)
