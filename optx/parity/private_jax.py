"""What `optx.parity` relies on that JAX may change in any release.

That is the form of a jaxpr, the names of the primitives that structure it, and the names of any
primitive's parameters. `params` below is always the dict of an equation's parameters.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

Params = Mapping[str, Any]

CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
"""The primitives that only call their first inner jaxpr."""
PLACEMENTS = (
    "sharding_constraint",
    "device_put",
    "reshard",
    "propagation_barrier",
    "optimization_barrier",
)
"""The primitives that say where a value lives or when it is made, and do not change it."""
CONVOLUTION = "conv_general_dilated"
PRODUCTS = ("dot_general", CONVOLUTION)
RANDOM_BITS = "random_bits"
"""The primitive that all random numbers come from."""
REARRANGEMENTS = {
    "reshape",
    "transpose",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pad",
    "slice",
    "dynamic_slice",
    "split",
    "gather",
}
"""The primitives that only select or move the elements of their first input."""


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def is_literal(var: Any) -> bool:
    return isinstance(var, core.Literal)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and variables of a jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def closed_like(closed: Any, original: Any) -> Any:
    """What `jax.make_jaxpr` returned, in the form that a primitive holds `original` in."""
    return closed if isinstance(original, core.ClosedJaxpr) else closed.jaxpr


def inner_jaxprs(params: Params) -> Iterator[Any]:
    """The bodies of a loop or a call, or the branches of a `cond` in order."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else [value])


def used_inputs(jaxpr: Any, outputs: Sequence[bool]) -> list[bool]:
    """For each input, whether one of the chosen `outputs` depends on it."""
    return list(partial_eval.dce_jaxpr(opened(jaxpr)[0], list(outputs))[1])


def called_name(params: Params) -> str | None:
    """The name of the function that a `jit` calls."""
    return params.get("name")


def called_source(params: Params) -> str | None:
    """The function that a call runs, as `source_of` names it."""
    body = next(inner_jaxprs(params), None)
    info = body and opened(body)[0].debug_info
    return f"{info.func_filename}:{info.func_name}" if info else None


def source_of(function: Any) -> str:
    """A function's file and name, which no function of a user's shares."""
    function = inspect.unwrap(function)
    return f"{function.__code__.co_filename}:{function.__name__}"


def is_call_of(params: Params, functions: Collection[str]) -> bool:
    """Whether it calls one of these, each given by its name or by `source_of`."""
    return called_name(params) in functions or called_source(params) in functions


def cpu_branch(params: Params) -> Any:
    """The CPU's branch of `lax.platform_dependent`, or None for any other equation."""
    branches = zip(params.get("branches_platforms") or (), inner_jaxprs(params), strict=False)
    return next((body for names, body in branches if not names or "cpu" in names), None)


def conversion_params(dtype: Any) -> dict[str, Any]:
    """Those of a `convert_element_type` to `dtype`."""
    return {"new_dtype": np.dtype(dtype), "weak_type": False, "sharding": None}


def with_shape(params: Params, shape: tuple[int, ...]) -> dict[str, Any]:
    """Those of a `broadcast_in_dim`, for a result of another shape."""
    return {**params, "shape": shape}


def padding(params: Params) -> tuple[tuple[int, int], ...]:
    """What a convolution or a pooling adds before and after each axis. Others add nothing."""
    return tuple((int(before), int(after)) for before, after in params.get("padding", ()))


def with_padding(params: Params, amounts: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """Those of a convolution or a pooling, with other padding."""
    return {**params, "padding": tuple(amounts)}


def reduced_axes(params: Params) -> tuple[int, ...]:
    """The axes that a reduction removes."""
    return tuple(params["axes"])


def names_an_axis(params: Params) -> bool:
    """Whether the operation works along an axis, as a sort or a cumulative sum does."""
    return not params.keys().isdisjoint(("axis", "dimension", "dimension_numbers"))


def numeric_params(params: Params) -> list[float]:
    """The numbers that act as operands: an integer power's exponent, and a `scan`'s length."""
    return [float(params[key]) for key in ("y", "length") if key in params]
