"""Where a step's time goes, by each framework's own profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import torch

Profile = dict[str, float]
"""Seconds per step, by the kind of operation."""


def of_torch(step: Callable[[], object], steps: int) -> Profile:
    """The host's time in each operator, to which the profiler adds a microsecond or two.

    "Python" is the rest of the step, which includes compiled kernels.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for _ in range(steps):
            step()
    return {
        "Python" if "#" in event.key else event.key.removeprefix("aten::"): (
            event.self_cpu_time_total / 1e6 / steps
        )
        for event in profiler.key_averages()
    }


def of_jax(step: Callable[[], object], steps: int) -> Profile:
    """XLA's operations, by name. Those on several threads overlap, and a loop includes its body."""
    seconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(steps):
                step()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for event in (e for plane in data.planes for line in plane.lines for e in line.events):
            if "hlo_op" in dict(event.stats):
                seconds[re.sub(r"\.(\d+|clone)", "", event.name)] += event.duration_ns
    return {name: total / 1e9 / steps for name, total in seconds.items()}


def summary(profile: Profile, most: int = 6) -> str:
    largest = sorted(profile.items(), key=lambda item: -item[1])[:most]
    return ", ".join(f"{name} {seconds * 1e3:,.3g}" for name, seconds in largest)
