"""Newton-Schulz iterations in torch, in the precision that suits the device."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from optx.spec.algorithms.newton_schulz import NewtonSchulz, matrices
from optx.spec.tensors import Form
from optx_torch.step.buckets import working_dtype

_SHORTEST_HALVED_SIDE, _SHORTEST_HALVED_BFLOAT16_SIDE = 256, 640


@dataclass(frozen=True)
class _Products:
    dtype: torch.dtype
    xp: Any = torch

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        wide = working_dtype(x)
        # Row by row first: one long sum loses digits on a CPU.
        rows = torch.linalg.vector_norm(
            x, dim=-1 if x.stride(-1) == 1 else -2, keepdim=True, dtype=wide
        )
        norm: torch.Tensor = torch.linalg.vector_norm(rows, dim=(-2, -1), keepdim=True)
        return norm

    def narrow(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.dtype)

    def eye(self, like: torch.Tensor) -> torch.Tensor:
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.bmm(a, b)

    def addmm(
        self, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float, alpha: float = 1.0
    ) -> torch.Tensor:
        return torch.baddbmm(x, a, b, beta=beta, alpha=alpha)


class _HalvedProducts(_Products):
    """`XXᵀ` and its square are symmetric, so a CPU can mirror a quarter of each."""

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if not a.is_set_to(b.mT):
            return super().matmul(a, b)
        return _symmetric(a.new_empty(len(a), a.shape[1], a.shape[1]), a, b, 0.0, 1.0)

    def addmm(
        self, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float, alpha: float = 1.0
    ) -> torch.Tensor:
        if not (x is a is b):
            return super().addmm(x, a, b, beta=beta, alpha=alpha)
        return _symmetric(x, a, b, beta, alpha)


def _symmetric(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float, alpha: float
) -> torch.Tensor:
    """`beta·x + alpha·ab`, where both terms are symmetric."""
    half = x.shape[1] // 2
    top = torch.baddbmm(x[:, :half], a[:, :half], b, beta=beta, alpha=alpha)
    corner = torch.baddbmm(x[:, half:, half:], a[:, half:], b[:, :, half:], beta=beta, alpha=alpha)
    whole = torch.empty_like(x)
    whole[:, :half], whole[:, half:, half:] = top, corner
    whole[:, half:, :half] = top[:, :, half:].mT
    return whole


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, a CPU's bfloat16 products are 30 to 100 times slower."""
    return device.type != "cpu" or bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _rounds_float32_products(device: torch.device) -> bool:
    """Whether the user has let float32 products run in TF32 or bfloat16."""
    backends: Any = torch.backends
    backend = {"cuda": backends.cuda, "cpu": backends.mkldnn}.get(device.type)
    return backend is not None and (
        backend.matmul.fp32_precision in ("tf32", "bf16") or torch.is_autocast_enabled(device.type)
    )


def full_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which products have all of `dtype`'s digits."""
    # The switch for TF32 is global, so it is not ours to flip; float64 products ignore it.
    return torch.float64 if _rounds_float32_products(device) else dtype


def product_dtype(
    dtype: torch.dtype, device: torch.device, iteration: NewtonSchulz, short_side: int
) -> torch.dtype:
    if dtype == torch.float32 and iteration.may_use_bfloat16(short_side):
        return torch.bfloat16 if has_bfloat16(device) else dtype
    return full_dtype(dtype, device)


def _products(batch: torch.Tensor) -> _Products:
    is_narrow = batch.dtype == torch.bfloat16
    shortest = _SHORTEST_HALVED_BFLOAT16_SIDE if is_narrow else _SHORTEST_HALVED_SIDE
    halves = batch.is_cpu and batch.shape[1] >= shortest
    return (_HalvedProducts if halves else _Products)(batch.dtype)


def iterate(batch: torch.Tensor, iteration: NewtonSchulz) -> torch.Tensor:
    """Orthogonalise matrices that have no more rows than columns. It works under `vmap`."""
    dtype = product_dtype(batch.dtype, batch.device, iteration, batch.shape[1])
    x: torch.Tensor = iteration.run(_Products(dtype), batch.to(dtype), gram=dtype == torch.float32)
    return x.to(batch.dtype)


def orthogonalize(
    stack: torch.Tensor, iteration: NewtonSchulz, form: Form, products: torch.dtype | None = None
) -> torch.Tensor:
    """Orthogonalise the matrices in a stack of tensors.

    Args:
        stack: The tensors, along a first axis.
        iteration: The iteration to run.
        form: How each tensor is made of matrices.
        products: The dtype to iterate in, where the stack's own dtype and sizes do not tell it.
    """
    count, rows, cols = matrices(stack.shape[1:], form)
    dtype = products or product_dtype(stack.dtype, stack.device, iteration, min(rows, cols))
    u = (stack if stack.ndim == 3 else stack.reshape(len(stack) * count, rows, cols)).to(dtype)
    u = u.mT if rows > cols else u
    x: torch.Tensor = iteration.run(_products(u), u, gram=dtype == torch.float32)
    x = (x.mT if rows > cols else x).to(stack.dtype, memory_format=torch.contiguous_format)
    return (x if stack.ndim == 3 else x.reshape(stack.shape)).contiguous()
