"""`ragged_dot`, the quantizing replacement for `jax.lax.ragged_dot`."""

import functools
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm import checks, groups
from jax_sgmm.backends.specs import Layout, Operand, ProductSpec
from jax_sgmm.dequantization import as_operand, exact_dtype
from jax_sgmm.formats import float_dtypes, optional_formats
from jax_sgmm.matmul import check_operand
from jax_sgmm.primitives import Mode, Product
from jax_sgmm.quantized import Quantized


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: Any,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Any = None,
    out_sharding: Any = None,
    *,
    recipe: str | None = "blockwise",
) -> jax.Array:
    """`lhs[m] @ rhs[g]` for each row m of each group g, quantizing in every derivative too.

    Args:
        lhs: Tokens `[M, K]`, sorted by group. Rows in no group give zeros.
        rhs: Weights `[G, K, N]`. A `Quantized` is used as it is.
        group_sizes: How many rows each group owns.
        precision: With `recipe=None`, DEFAULT or HIGH lets float32 operands keep 16 of their 24
            bits. Otherwise they keep all.
        preferred_element_type: The result's dtype; by default that of `lhs` and `rhs` promoted.
        group_offset: The group that `rhs[0]` serves, if `group_sizes` covers more than `rhs`.
        out_sharding: The result's sharding on Explicit mesh axes.
        recipe: How to quantize the operands, or None not to.
    """
    formats = optional_formats(recipe)
    dtypes = float_dtypes(formats)
    x = checks.typed_array("lhs", lhs, dtypes)
    checks.check_rank("lhs", x.shape, "[M, K]")
    w = check_operand("rhs", rhs, "[G, K, N]", dtypes=dtypes)
    expected = (w.shape[0], x.shape[1], w.shape[2])
    checks.check_shape("rhs", w.shape, expected, f"for lhs of shape {x.shape}")
    sizes = groups.check_sizes(group_sizes, len(x))
    offset = groups.check_offset(group_offset, sizes, "rhs", w.shape[0])
    frozen = isinstance(w, Quantized)
    if preferred_element_type is None:
        preferred_element_type = x.dtype if frozen else checks.promote(x.dtype, w.dtype)
    dtype = checks.as_dtype("preferred_element_type", preferred_element_type, dtypes)
    spec = ProductSpec(dtype, full_precision=_keeps_all_bits(precision) or formats is not None)
    result = _ragged_dot(Product(Mode.Y, spec, formats, frozen), x, w, sizes, offset)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _keeps_all_bits(precision: Any) -> bool:
    if isinstance(precision, tuple | list):
        return any([_keeps_all_bits(side) for side in precision])
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return True
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return True
    try:
        return lax.Precision(precision) == lax.Precision.HIGHEST
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, a jax.lax.Precision or its name, but was {precision!r}"
        ) from None


@functools.partial(jax.jit, static_argnums=0)
def _ragged_dot(product: Product, x: jax.Array, w: Any, sizes: Any, offset: Any) -> jax.Array:
    bounds = groups.bounds_of(sizes, len(x), offset, w.shape[0])
    if isinstance(w, Quantized):
        if w.value is None:
            return product(Operand(x), as_operand(w), bounds)
        # Its gradient passes through this dtype, and must not be rounded on the way.
        w = w.dequantize(checks.promote(exact_dtype(w), w.value.dtype))
    return product(Operand(x), Operand(w, layout=Layout.K_FIRST), bounds)
