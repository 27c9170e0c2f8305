"""The demo's picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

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
    errors.axhline(contract.FLOAT64, color="grey", ls=":", label="the contract")
    errors.set(title="update error, same gradients in float64", xlabel="step", ylim=(1e-17, None))
    for axes in (losses, rates, errors):
        axes.legend()
    save_figure(figure, path)
