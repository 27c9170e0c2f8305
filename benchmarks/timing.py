"""Time and memory of a step."""

import ctypes
import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    """It returns when the device has finished."""
    state_bytes: Callable[[], int]
    extra_bytes: Callable[[], int]
    """The most memory that a step takes besides parameters, gradients and state."""
    compile_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / self.median


def clock(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(contenders: Sequence[Callable[[], object]], budget: float) -> list[list[float]]:
    """After a warm-up, take turns for about `budget` seconds: 3 rounds at least, 30 at most."""
    for step in contenders:
        clock(step)
    seconds: list[list[float]] = [[] for _ in contenders]
    while len(seconds[0]) < 3 or (len(seconds[0]) < 30 and sum(map(sum, seconds)) < budget):
        for step, own in zip(contenders, seconds, strict=True):
            own.append(clock(step))
    return seconds


def peak_resident_growth(function: Callable[[], object]) -> int:
    """How far the process's resident memory rises during a call, sampled every millisecond."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide new use.
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        function()
        readings.append(process.memory_info().rss)
    finally:
        done.set()
        watcher.join()
    return int(max(readings) - readings[0])
