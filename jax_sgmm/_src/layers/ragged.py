"""The GEMM of `ragged_dot`, for plain or `Quantized` weights."""

import functools

import jax

from jax_sgmm._src.container import Quantized, as_operand, exact_dtype
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.operands import Operand, weight_layout
from jax_sgmm._src.ops.gemm import Gemm
from jax_sgmm._src.transforms.slow_path import warn_if_decode_quantizes


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_ragged_dot(
    gemm: Gemm,
    transposed: bool,
    x: jax.Array,
    w: jax.Array | Quantized,
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    bounds = groups.bounds_of(sizes, len(x), offset, w.shape[0])
    if isinstance(w, Quantized):
        if w.value is None:
            return gemm(Operand(x), as_operand(w), bounds)
        # Its gradient passes through this dtype, and must not be rounded on the way.
        w = w.dequantize(checks.promote(exact_dtype(w), w.value.dtype))
    y = gemm(Operand(x), Operand(w, layout=weight_layout(transposed)), bounds)
    return y if gemm.frozen else warn_if_decode_quantizes(y, gemm.formats, len(x), [w.shape])
