"""Recognise the parameter groups of torch optimizers, ours and other people's."""

import torch

from optx.parity.adapters.dialects import (
    home_made,
    optimi,
    ours,
    sources,
    torch_optim,
    transformers,
)
from optx.parity.adapters.dialects.base import Dialect, Group
from optx.parity.adapters.torch_setup import is_from_a_library
from optx.spec.errors import OptxError

_LIBRARIES = (torch_optim, optimi, transformers)
_KNOWN = (
    "its own optimizer; torch.optim's Adam, AdamW, SGD and Muon; optimi's Adam, AdamW, "
    "StableAdamW, Lion and SGD; transformers' Adafactor"
)


def dialect(group: Group, optimizer: torch.optim.Optimizer | None = None) -> Dialect:
    """Recognise a group by its optimizer's class or behaviour, or a checkpoint's by its keys."""
    refuse_options(group, optimizer)
    if own := ours.recognise(group, optimizer) or sources.recognise(group, optimizer):
        return own
    stock: Dialect | None = next(
        filter(None, (library.recognise(group, optimizer) for library in _LIBRARIES)), None
    )
    if optimizer is not None and not (stock and is_from_a_library(optimizer)):
        # A subclass may step in another way, as Composer's DecoupledAdamW does.
        fitted = home_made.recognise(group, optimizer)
        if fitted and not (stock and stock.algorithm == fitted.algorithm):
            return fitted
    if stock:
        return stock
    others = (
        "; and others that step and keep their state as a registered algorithm does"
        if optimizer
        else ""
    )
    raise OptxError(f"optx has no algorithm for {_name(optimizer)}. It reads {_KNOWN}{others}")


def refuse_options(group: Group, optimizer: torch.optim.Optimizer | None) -> None:
    for option in ("amsgrad", "maximize", "gradient_release"):
        if group.get(option):
            raise OptxError(f"{_name(optimizer)} has {option}=True, which optx cannot express")


def _name(optimizer: torch.optim.Optimizer | None) -> str:
    if optimizer is None:
        return "this checkpoint's optimizer"
    return f"{type(optimizer).__name__} (of {type(optimizer).__module__})"
