"""Ours and its peers in torch, each with its best settings and the same clipping."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import optimi
import pytorch_optimizer
import schedulefree
import torch
import transformers

import optx_torch
from benchmarks.recipes import DECAY, MOMENTUM, RATE, clip_norm, recipe
from benchmarks.shapes import Shapes, is_matrix
from benchmarks.timing import Contender, peak_resident_growth, race
from optx.parity.adapters.torch_precision import AtLeast
from optx_torch.step.orthogonal import has_bfloat16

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
    name: str, optimizers: Sequence[Any], params: Sequence[torch.Tensor], limit: float | None
) -> Contender:
    def step() -> None:
        # Clipping rescales the gradients, so one element is reset to keep the norm above the limit.
        params[0].grad.view(-1)[0] = 1.05  # type: ignore[union-attr]
        if limit:
            torch.nn.utils.clip_grad_norm_(params, limit, foreach=True)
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


class _Float32Muon(torch.optim.Muon):
    """Without instructions for them its bfloat16 products would be 20 to 70 times slower."""

    def step(self, closure: Any = None) -> Any:
        with mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.to(torch.float32, copy=True)):
            return super().step(closure)  # type: ignore[no-untyped-call]


def _in_float32(step: Callable[[], Any]) -> Callable[[], Any]:
    """The same for the Newton-Schulz iteration of `pytorch_optimizer`."""

    def widened() -> Any:
        with AtLeast(torch.float32):
            return step()

    return widened


Peer = Callable[[list[torch.Tensor]], list[Any]]


def _peers(algorithm: str, shapes: Shapes, dtype: str) -> dict[str, Peer]:
    def one(make: Any, **options: Any) -> Peer:
        return lambda params: [make(params, lr=RATE, weight_decay=DECAY, **options)]

    fused = one(torch.optim.AdamW, fused=True)
    is_native = has_bfloat16(torch.device(DEVICE))

    def muon(params: list[torch.Tensor]) -> list[Any]:
        flags = [is_matrix(*item) for item in shapes.items()]
        matrices, rest = (
            [p for p, f in zip(params, flags, strict=True) if f == want] for want in (True, False)
        )
        stock = one(torch.optim.Muon if is_native else _Float32Muon)
        return stock(matrices) + (fused(rest) if rest else [])

    def from_optimi(name: str) -> dict[str, Peer]:
        return {
            f"optimi {name} ({mode})": one(
                getattr(optimi, name),
                foreach=mode == "foreach",
                triton=mode == "triton",
                kahan_sum=False,
            )
            for mode in ("foreach", "triton" if DEVICE == "cuda" else "loop")
        }

    def in_both_modes(name: str, make: Any, **options: Any) -> dict[str, Peer]:
        modes = {"foreach": True, "loop": False}
        return {f"{name} ({mode})": one(make, foreach=x, **options) for mode, x in modes.items()}

    def schedule_free(params: list[torch.Tensor], **options: Any) -> Any:
        optimizer = schedulefree.AdamWScheduleFree(params, **options)
        optimizer.train()
        return optimizer

    def normuon(params: list[torch.Tensor], **options: Any) -> Any:
        flags = [is_matrix(*item) for item in shapes.items()]
        groups = [
            {"params": [p for p, f in zip(params, flags, strict=True) if f == use], "use_muon": use}
            for use in set(flags)
        ]
        optimizer: Any = pytorch_optimizer.NorMuon(groups, **options)
        optimizer.step = optimizer.step if is_native else _in_float32(optimizer.step)
        return optimizer

    # On a CPU, fused SGD leaves most of a 16-bit parameter as it was.
    sgd = "foreach" if (DEVICE, dtype) == ("cpu", "bfloat16") else "fused"
    nadam = {"decoupled_weight_decay": True, "foreach": DEVICE == "cuda"}
    peers: dict[str, dict[str, Peer]] = {
        "Muon": {"torch.optim.Muon" + ("" if is_native else " in float32"): muon},
        "StableAdamW": from_optimi("StableAdamW"),
        # torch has no Lamb. This peer also takes a mean over each tensor, though only one.
        "Lamb": from_optimi("StableAdamW"),
        "Lion": from_optimi("Lion"),
        "SGD": {f"{sgd} SGD": one(torch.optim.SGD, momentum=MOMENTUM, **{sgd: True})},
        "NAdamW": {"torch.optim.NAdam": one(torch.optim.NAdam, **nadam)},
        "Adafactor": {"transformers": one(transformers.Adafactor, relative_step=False)},
        "RMSprop": in_both_modes("torch.optim.RMSprop", torch.optim.RMSprop),
        "AdEMAMix": in_both_modes(
            "pytorch_optimizer", pytorch_optimizer.AdEMAMix, weight_decouple=True
        ),
        "schedule-free": in_both_modes("schedulefree", schedule_free),
        "torch's Adafactor": in_both_modes("torch.optim.Adafactor", torch.optim.Adafactor),
        "NorMuon": in_both_modes("pytorch_optimizer", normuon),
        "SOAP": {"pytorch_optimizer": one(pytorch_optimizer.SOAP)},
    }
    return peers.get(algorithm, {"fused AdamW": fused})


def contenders(algorithm: str, shapes: Shapes, dtype: str, peers: bool = True) -> list[Contender]:
    """Ours first. All keep their state in the parameters' dtype."""
    model = _model(shapes, dtype)
    ours, _ = optx_torch.build(recipe(algorithm, dtype, in_torch=True), model)
    found = [_contender("optx", [ours], list(model.parameters()), None)]
    for name, make in _peers(algorithm, shapes, dtype).items() if peers else ():
        params: list[torch.Tensor] = list(_model(shapes, dtype).parameters())
        with warnings.catch_warnings(action="ignore"):
            found.append(_contender(name, make(params), params, clip_norm(algorithm)))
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
