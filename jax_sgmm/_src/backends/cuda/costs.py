"""How long a call of the kernels takes, for XLA's scheduler.

The scheduler starts a collective early enough for the work beside it to last as long. It counts
10 us for a custom call that states no time, so one collective would get all the kernels that do
not depend on it, and the others none.
"""

import math
from collections.abc import Iterable, Mapping

import jax

from jax_sgmm._src.core.operands import Layout

# What the kernels reach on an H100, roughly. A GEMM of 16-bit operands runs at half the rate.
_BYTES_PER_NANOSECOND = 2_500
_FP8_FLOPS_PER_NANOSECOND = 1_150_000


def memory_nanoseconds(buffers: Iterable[jax.Array | jax.ShapeDtypeStruct]) -> int:
    """The time to read or write each buffer once."""
    bits = sum(buffer.size * jax.dtypes.itemsize_bits(buffer.dtype) for buffer in buffers)
    return math.ceil(bits / 8 / _BYTES_PER_NANOSECOND)


def gemm_nanoseconds(operands: Mapping[str, jax.Array], attributes: Mapping[str, object]) -> int:
    """The time for the arithmetic of a call of the GEMM's handler, if all of its rows are live."""
    a, b = operands["a"], operands["b"]
    elements_of_a = len(operands["a_gather"]) * a.shape[-1] if "a_gather" in operands else a.size
    columns = b.shape[2 if attributes["b_layout"] == Layout.MN_MAJOR.name else 1]
    halves = 2 if attributes.get("halves") == "b_along_n" else 1
    flops = 2 * elements_of_a * halves * columns
    return math.ceil(flops * a.dtype.itemsize / _FP8_FLOPS_PER_NANOSECOND)
