"""Draw schedules.png. Run it after a schedule is added."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from optx import schedules
from optx.schedules import Schedule

STEPS = 1000


def examples() -> dict[str, Schedule]:
    cosine = schedules.warmup_cosine(1.0, total_steps=STEPS, warmup_steps=100)
    root = schedules.warmup_inverse_sqrt(1.0, total_steps=STEPS, warmup_steps=100)
    line = schedules.linear(0.2, 1.0, total_steps=400)
    return {
        "constant": schedules.constant(1.0),
        "linear": line,
        "warmup_cosine": cosine,
        "warmup_linear": schedules.warmup_linear(1.0, total_steps=STEPS, warmup_steps=100),
        "warmup_inverse_sqrt": root,
        "wsd": schedules.wsd(1.0, total_steps=STEPS, warmup_steps=100, decay_steps=300),
        "step_decay": schedules.step_decay(1.0, total_steps=STEPS, every=300, factor=0.5),
        "cosine_restarts": schedules.cosine_restarts(
            1.0, total_steps=STEPS, period=143, period_factor=2
        ),
        "join": schedules.join([line, schedules.warmup_cosine(0.7, total_steps=600)]),
        "cool_down": schedules.cool_down(root, from_step=600, decay_steps=200),
        "from_function": schedules.from_function(
            lambda step: math.exp(-step / 300), total_steps=STEPS
        ),
        "from_values": schedules.from_values([0.3] * 200 + [1.0] * 500 + [0.6] * 300),
    }


def main() -> None:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(3, 4, sharex=True, sharey=True).ravel()
    for axes, (name, schedule) in zip(panels, examples().items(), strict=True):
        axes.plot(schedule.curve(STEPS))
        axes.set_title(name, family="monospace", fontsize=10)
    figure.supxlabel("step", fontsize=10)
    figure.supylabel("share of the peak", fontsize=10)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
