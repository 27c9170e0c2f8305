"""Ours and its peers in torch, each with its best settings and the same clipping."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import optimi
import torch

import optx_torch
from benchmarks.recipes import CLIP, DECAY, RATE, recipe
from benchmarks.shapes import Shapes, is_matrix
from benchmarks.timing import Contender, peak_resident_growth, race

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _model(shapes: Shapes, dtype: str) -> torch.nn.Module:
    model = torch.nn.Module()
    for name, shape in shapes.items():
        p = torch.nn.Parameter(torch.empty(shape, dtype=getattr(torch, dtype), device=DEVICE))
        p.grad = p.detach().uniform_(-0.1, 0.1).clone()
        model.register_parameter(name.replace(".", "_"), p)
    return model


def _contender(
    name: str, optimizers: Sequence[Any], clipped: Sequence[torch.Tensor], first: torch.Tensor
) -> Contender:
    def step() -> None:
        # Clipping rescales the gradients, so one element is reset to keep the norm above the limit.
        first.grad.view(-1)[0] = 1.05  # type: ignore[union-attr]
        if clipped:
            torch.nn.utils.clip_grad_norm_(clipped, CLIP, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        _finish()

    def state_bytes() -> int:
        values = (x for o in optimizers for state in o.state.values() for x in state.values())
        return sum(x.nbytes for x in values if torch.is_tensor(x))

    def extra_bytes() -> int:
        if DEVICE == "cpu":
            return peak_resident_growth(step)
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    return Contender(name, step, state_bytes, extra_bytes)


def contenders(algorithm: str, shapes: Shapes, dtype: str, peers: bool = True) -> list[Contender]:
    """Ours first. All keep their state in the parameters' dtype."""
    model = _model(shapes, dtype)
    ours, _ = optx_torch.build(recipe(algorithm, dtype), model)
    found = [_contender("optx", [ours], (), next(model.parameters()))]

    def peer(name: str, make: Callable[[list[torch.Tensor]], list[Any]]) -> None:
        params: list[torch.Tensor] = list(_model(shapes, dtype).parameters())
        with warnings.catch_warnings(action="ignore"):
            found.append(_contender(name, make(params), params, params[0]))

    def fused(params: list[torch.Tensor]) -> list[Any]:
        return [torch.optim.AdamW(params, RATE, weight_decay=DECAY, fused=True)]

    def muon(params: list[torch.Tensor]) -> list[Any]:
        flags = [is_matrix(*item) for item in shapes.items()]
        matrices, rest = (
            [p for p, f in zip(params, flags, strict=True) if f == want] for want in (True, False)
        )
        return [torch.optim.Muon(matrices, RATE, weight_decay=DECAY), *fused(rest)]

    if not peers:
        return found
    if algorithm == "StableAdamW":
        for mode in ("foreach", "triton" if DEVICE == "cuda" else "loop"):
            options = {"foreach": mode == "foreach", "triton": mode == "triton", "kahan_sum": False}
            peer(f"optimi ({mode})", lambda ps, o=options: [optimi.StableAdamW(ps, RATE, **o)])  # type: ignore[misc]
    elif algorithm == "Muon":
        peer("torch.optim.Muon", muon)
    else:
        peer("fused AdamW", fused)
    return found


def machine() -> tuple[float, float]:
    """A copy's bytes per second, reads and writes together; a product's operations per second."""
    source = torch.ones(1 << 26, device=DEVICE)
    target = torch.empty_like(source)
    size, dtype = (8192, torch.bfloat16) if DEVICE == "cuda" else (1536, torch.float32)
    x = torch.ones(size, size, device=DEVICE, dtype=dtype)

    def finished(work: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            work()
            _finish()

        return run

    copies, products = race([finished(lambda: target.copy_(source)), finished(lambda: x @ x)], 1.0)
    return 2 * source.nbytes / min(copies), 2 * size**3 / min(products)
