"""Compile a function of flat CPU tensors with Inductor. All of its private API is used here."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from optx_torch.step.buckets import Tensors

Function = Callable[[Tensors], Sequence[torch.Tensor]]

_KEEPS_CASTS = torch.__version__ >= "2.13.0a0"
"""The compiler of torch 2.11 drops the cast to 16 bits and back that Kahan summation needs."""
_OPTIONS = {
    # Without this a cast to 16 bits and back is dropped, and Kahan summation with it.
    "emulate_precision_casts": True,
    # A product and a sum become one instruction, as they are in torch's own kernels.
    "cpp.enable_floating_point_contract_flag": "fast",
    # Splitting a long formula leaves a part that reads only float32. The loop then loads half
    # vectors of bfloat16, in four times as long.
    "realize_acc_reads_threshold": 100,
}
_DECOMPOSITIONS: Any = {
    # `round_bits` leaves infinities as they are, so the kernel need not look for them.
    torch.ops.aten.nan_to_num_.default: lambda x, *_: x.masked_fill_(x != x, math.nan)
}


def is_available() -> bool:
    return _KEEPS_CASTS and not torch._dynamo.config.disable


def compile_for_any_size(function: Function, examples: Tensors) -> Function:
    """This is `torch.compile` less the checks around each call, which take a tenth of a step.

    So the caller must give contiguous tensors with the examples' dtypes, of one size where the
    examples are, and must tell autograd of those that change. A call empties its list.
    """
    # As in `torch.compile`, since tracing changes what all threads share.
    with (
        torch._dynamo.convert_frame.compile_lock,
        torch.compiler._compile_session_context(),
        warnings.catch_warnings(action="ignore"),  # They are torch's, about its own code.
    ):
        trace = make_fx(lambda *inputs: function(list(inputs)), _DECOMPOSITIONS, "symbolic")
        return _bare_kernel(trace(*examples))


def _bare_kernel(graph: torch.fx.GraphModule) -> Function:
    # These take a second to import.
    from torch._inductor.codegen.cpp import CppVecOverrides
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.virtualized import V

    def to_dtype_bitcast(x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> str:
        """Inductor's own reads a vector's bits one element at a time, which doubles a step."""
        return f"c10::bit_cast<{V.kernel._get_vec_type(dtype)}>({x})"

    made: list[Any] = []

    def compile_and_keep(*arguments: Any, **options: Any) -> Any:
        made.append(compile_fx_inner(*arguments, **options))
        return made[-1]

    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with (
        mock.patch.object(CppVecOverrides, "to_dtype_bitcast", staticmethod(to_dtype_bitcast)),
        # The outer cache would return the kernel inside its checks. The inner one stays on.
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        compile_fx(graph, inputs, compile_and_keep, _OPTIONS)
    (kernel,) = made
    return cast(Function, kernel.current_callable)
