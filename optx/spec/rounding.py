"""The noise with which both engines round float32 values to 16 bits without bias."""

from optx.spec.algorithms.ops import Array


def rounding_offset(t: Array) -> Array:
    """What update number `t` adds to bfloat16 state before rounding it toward 0.

    It is in 65,536ths of the gap between two bfloat16 values. Rounding to the nearest would stop
    a moment whose change in one step is under half that gap. Multiples of the golden ratio cover
    the gap evenly, so the errors cancel over time, and sooner than with random numbers. They also
    need no state, and are the same in each framework, shard and replica.
    """
    return (t * 40503 + 32768) % 65536


DROPPED_BITS = {"bfloat16": 16, "float16": 13}
"""How many of a float32's last bits each 16-bit dtype lacks."""


def rounding_noise(gradient_bits: Array, offset: Array) -> Array:
    """For each element of a parameter, 16 bits to round it stochastically with.

    The gradient's bits scatter the step's `rounding_offset`, so that the elements do not all round
    one way at once. This needs no state and no index, so it is the same in each framework, layout,
    shard and replica. The parameter's own bits are left out: with them, two runs that had once
    rounded an element differently would draw other noise for it ever after.

    Args:
        gradient_bits: The gradient before clipping, in float32, viewed as 32-bit integers.
        offset: The step's `rounding_offset`.
    """
    folded = (gradient_bits ^ (gradient_bits >> 16)) & 0xFFFF
    return (folded * 27145 + offset) & 0xFFFF  # The factor is odd, and overflows no int32.
