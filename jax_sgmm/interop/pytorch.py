"""PyTorch's `scaled_grouped_mm`, on JAX arrays."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api import matmul
from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.core.formats import E2M1, FP8
from jax_sgmm._src.core.groups import Integers
from jax_sgmm.interop.scaling import Choice, Scales, Side, Sizes, check_scales, to_quantized
from jax_sgmm.interop.storage import BYTE, HostOrDeviceArray, unpack_fp4

Shape = tuple[int, ...]


def scaled_grouped_mm(
    mat_a: ArrayLike,
    mat_b: ArrayLike,
    scale_a: ArrayLike | Sequence[ArrayLike],
    scale_recipe_a: Choice | Sequence[Choice],
    scale_b: ArrayLike | Sequence[ArrayLike],
    scale_recipe_b: Choice | Sequence[Choice],
    swizzle_a: Choice | Sequence[Choice] | None = None,
    swizzle_b: Choice | Sequence[Choice] | None = None,
    bias: ArrayLike | None = None,
    offs: Integers | None = None,
    output_dtype: DTypeLike | None = jnp.bfloat16,
    contraction_dim: Sequence[int] | None = (),
    use_fast_accum: bool = False,
) -> jax.Array:
    """`torch.nn.functional.scaled_grouped_mm`, which here takes a bias and zeroes dead rows.

    Scales, recipes and swizzles are single values or parallel lists.

    Args:
        mat_a: `[M, K]` or `[G, M, K]` in FP8 or FP4, or uint8 with two FP4 values along K.
        mat_b: `[K, N]` or `[G, K, N]`, likewise. The kernels read its transpose, so under `jit`
            pass `w.mT` for weights that are stored `[G, N, K]`, and nothing is moved.
        offs: The end of each group along the split axis. Two stacks take none.
        output_dtype: bfloat16 (also for None), float16 or float32.
        contraction_dim: Empty, None, or `(-1, -2)`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> a, b = jnp.ones((2, 4), jnp.float8_e4m3fn), jnp.ones((2, 4, 1), jnp.float8_e4m3fn)
        >>> kind = interop.ScalingType.TensorWise
        >>> interop.scaled_grouped_mm(a, b, 2.0, kind, 3.0, kind, offs=[1, 2]).tolist()
        [[24.0], [24.0]]
    """
    a, a_shape = _check_matrix("mat_a", mat_a, -1, "[M, K]", "[G, M, K]")
    b, b_shape = _check_matrix("mat_b", mat_b, -2, "[K, N]", "[G, K, N]")
    if a_shape[-1] != b_shape[-1]:
        raise ValueError(
            f"mat_a {a.shape} has K = {a_shape[-1]} and mat_b {b.shape} has K = {b_shape[-1]}, but "
            "they must be equal; mat_b is [..., K, N], and a uint8 holds two elements"
        )
    if np.ravel(np.asarray(contraction_dim)).tolist() not in ([], [None], [-1, -2]):
        raise ValueError(f"contraction_dim must be () or (-1, -2), but was {contraction_dim!r}")
    sizes = _sizes_from_ends(offs, a_shape, b_shape)
    count, splits_k = _group_count(sizes, a_shape, b_shape), a.ndim == b.ndim == 2
    left, right = Side("a", a_shape, count, splits_k), Side("b", b_shape, count, splits_k)
    scales_a = check_scales(left, scale_a, scale_recipe_a, swizzle_a, sizes)
    scales_b = check_scales(right, scale_b, scale_recipe_b, swizzle_b, sizes)
    output_dtype = jnp.bfloat16 if output_dtype is None else output_dtype
    dtype = checks.as_dtype("output_dtype", output_dtype, checks.FLOATS)
    bias = None if bias is None else checks.as_array("bias", bias)
    return _multiply(a, scales_a, b, scales_b, sizes, bias, dtype, bool(use_fast_accum))


def _check_matrix(
    name: str, value: ArrayLike, k_axis: int, *layouts: str
) -> tuple[HostOrDeviceArray, Shape]:
    """The array, and its shape in elements with K last."""
    array = checks.typed_array(name, value, (*FP8, E2M1, BYTE))
    checks.check_rank(name, array.shape, *layouts)
    others = list(array.shape)
    k = others.pop(k_axis) * (2 if array.dtype == BYTE else 1)
    return array, (*others, k)


def _sizes_from_ends(offs: Integers | None, a: Shape, b: Shape) -> Sizes:
    if len(a) == len(b) == 3:
        if offs is not None:
            raise ValueError("mat_a and mat_b are both stacks, which take no offs; leave it out")
        return None
    if offs is None:
        raise ValueError("offs is None, but a 2D mat_a or mat_b needs the end of each group")
    ends = groups.integers("offs", offs)
    if ends.ndim != 1:
        raise ValueError(f"offs must be [G], but has shape {ends.shape}")
    checks.check_group_count("offs", len(ends))
    length = a[0] if len(b) == 3 else b[0] if len(a) == 3 else a[1]
    if isinstance(ends, jax.Array):
        ends = meshes.replicate(ends)
        return jnp.diff(jnp.pad(lax.cummax(groups.clip_to_int32(ends, 0, length)), (1, 0)))
    sizes = np.diff(groups.clip_to_int32(ends, -1, length + 1), prepend=0)
    if (sizes < 0).any() or sizes.sum() > length:
        raise ValueError(
            f"offs must rise from 0 to at most {length}, the length of the axis that it splits, "
            f"but was {ends}; pass the cumulative sum of the group sizes"
        )
    return sizes.astype(np.int32)


def _group_count(sizes: Sizes, a: Shape, b: Shape) -> int:
    counts = {name: shape[0] for name, shape in (("mat_a", a), ("mat_b", b)) if len(shape) == 3}
    if sizes is not None:
        counts["offs"] = len(sizes)
    count, *others = set(counts.values())
    if others:
        found = " and ".join(f"{name} has {count} groups" for name, count in counts.items())
        raise ValueError(f"{found}; make them equal")
    return count


@functools.partial(jax.jit, static_argnums=(6, 7))
def _multiply(
    a: jax.Array,
    scales_a: Scales,
    b: jax.Array,
    scales_b: Scales,
    sizes: jax.Array | None,
    bias: jax.Array | None,
    out_dtype: np.dtype,
    fast_accum: bool,
) -> jax.Array:
    a, scales_a, b, scales_b = meshes.untagged((a, scales_a, b, scales_b))
    left, right = (
        to_quantized(unpack_fp4(data) if data.dtype == BYTE else data, scales, sizes)
        for data, scales in ((a, scales_a), (b.mT, scales_b))
    )
    return matmul.scaled_grouped_mm(
        left, right.mT, sizes, bias=bias, out_dtype=out_dtype, fast_accum=fast_accum
    )
