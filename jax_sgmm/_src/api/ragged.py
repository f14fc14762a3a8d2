"""`ragged_dot`, the quantizing replacement for `jax.lax.ragged_dot`."""

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.weights import check_weight
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.recipes import RecipeLike, float_dtypes, optional_formats
from jax_sgmm._src.core.specs import GemmSpec
from jax_sgmm._src.layers.ragged import run_ragged_dot
from jax_sgmm._src.ops import Gemm, Mode


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: Integers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Integers | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    recipe: RecipeLike = "blockwise",
    transposed: bool = False,
    reduction_order: object = None,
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
        recipe: How to quantize the operands: a name, a `Recipe` or None.
        transposed: `rhs` is `[G, N, K]`, as is its gradient. It acts as `rhs.mT`, with no copy.
        reduction_order: None or "unordered", the two that `lax.ragged_dot` can compile.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import ragged_dot
        >>> x, w = jnp.ones((3, 4)), jnp.ones((2, 4, 8))
        >>> ragged_dot(x, w, [1, 1])[:, 0].tolist()  # the last row is in no group
        [4.0, 4.0, 0.0]
    """
    formats, transposed = optional_formats(recipe), checks.as_flag("transposed", transposed)
    if getattr(reduction_order, "name", reduction_order) not in (None, "unordered"):
        raise ValueError(
            f"reduction_order was {reduction_order!r}, but the kernels add in an order of their "
            "own; pass None or 'unordered'"
        )
    dtypes = float_dtypes(formats)
    x = checks.typed_array("lhs", lhs, dtypes)
    checks.check_rank("lhs", x.shape, "[M, K]")
    w = check_weight("rhs", rhs, transposed, dtypes, x.shape[1], f"for lhs of shape {x.shape}")
    sizes = groups.check_sizes(group_sizes, len(x))
    offset = groups.check_offset(group_offset, sizes, "rhs", w.shape[0])
    frozen = isinstance(w, Quantized)
    if preferred_element_type is None:
        preferred_element_type = x.dtype if frozen else checks.promote(x.dtype, w.dtype)
    dtype = checks.as_dtype("preferred_element_type", preferred_element_type, dtypes)
    spec = GemmSpec(dtype, full_precision=_keeps_all_bits(precision) or formats is not None)
    gemm = Gemm(Mode.FORWARD, spec, formats, frozen)
    result = run_ragged_dot(gemm, transposed, x, w, sizes, offset)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _keeps_all_bits(precision: object) -> bool:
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
