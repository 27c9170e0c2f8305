"""Call other people's code: leave their process as it was, and say where it failed."""

import random
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

from optx.parity.adapters.torch_precision import default_dtype
from optx.spec.errors import OptxError, first_line


class UserCodeError(OptxError):
    """An optimizer, a scheduler or a chain raised. The original is its `__cause__`."""


@contextmanager
def undisturbed() -> Iterator[None]:
    """Run a user's code without moving their random state or showing its warnings."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def failure(culprit: str, when: str, error: Exception, advice: str = "") -> UserCodeError:
    """The error to raise from `error`, with the place in the user's code that it came from.

    Args:
        culprit: What raised, such as "the torch scheduler".
        when: Such as "at step 5".
        error: What it raised.
        advice: Is added to the end of the message.
    """
    package = Path(__file__).parents[2]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "site-packages" not in frame.filename and package not in Path(frame.filename).parents
    ]
    frames = [frame for frame in frames if Path(frame.filename).name != "contextlib.py"]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    message = first_line(error)
    text = f"{culprit} raised {type(error).__name__} {when}{place}"
    return UserCodeError(f"{text}: {message}{advice}" if message else text + advice)


def as_list(value: Any) -> list[Any]:
    """One object, none, or nested lists and tuples of them, as a flat list."""
    if isinstance(value, list | tuple):
        return [item for part in value for item in as_list(part)]
    return [] if value is None else [value]


def held_by(holder: Any, kind: type[Any]) -> list[Any]:
    """The instances of a class among an object's attributes, and in the lists and dicts there."""
    values = getattr(holder, "__dict__", {}).values()
    parts = as_list([list(x.values()) if isinstance(x, Mapping) else x for x in values])
    return [part for part in parts if isinstance(part, kind)]


@contextmanager
def in_float64_on_the_cpu() -> Iterator[None]:
    """Make float64 and the CPU both frameworks' defaults, and otherwise be `undisturbed`."""
    with ExitStack() as stack:
        if torch.get_default_device().type != "cpu":  # Only then, since it slows every call.
            stack.enter_context(torch.device("cpu"))
        for context in (
            undisturbed(),
            default_dtype(torch.float64),
            torch.compiler.set_stance("force_eager"),
            jax.enable_x64(),
            jax.default_device(jax.local_devices(backend="cpu")[0]),
            np.errstate(all="ignore"),
        ):
            stack.enter_context(context)
        yield
