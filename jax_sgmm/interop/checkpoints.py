"""Expert weights of public checkpoints, which store `[out, in]`, as right operands `[G, K, N]`."""

from typing import Literal, overload

import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.container import Quantized, check_block
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import E4M3, E8M0, FP8
from jax_sgmm.interop.storage import (
    BYTE,
    HostOrDeviceArray,
    narrow_floats,
    real_scales,
    unpack_fp4,
    unpack_int4,
)


def from_fp8_blocks(
    weight: ArrayLike, weight_scale_inv: ArrayLike, *, block: tuple[int, int] = (128, 128)
) -> Quantized:
    """The block-scaled FP8 weights of DeepSeek-V3 and Qwen3.

    Args:
        weight: FP8 `[G, N, K]`.
        weight_scale_inv: One scale for each block. It multiplies, despite its name.
        block: The extent of a block along N and K.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> weight = jnp.ones((2, 128, 256), jnp.float8_e4m3fn)
        >>> interop.from_fp8_blocks(weight, jnp.ones((2, 1, 2))).shape
        (2, 256, 128)
    """
    data = checks.typed_array("weight", weight, FP8)
    checks.check_rank("weight", data.shape, "[G, N, K]")
    if (extent := check_block(block)) is None:
        raise TypeError("block must be a pair of positive integers such as (128, 128), not None")
    scale, (count, n, k) = real_scales("weight_scale_inv", weight_scale_inv), data.shape
    expected = (count, ceil_div(n, extent[0]), ceil_div(k, extent[1]) if extent[1] else 1)
    why = f"for weight {data.shape} and block={extent}"
    checks.check_shape("weight_scale_inv", scale.shape, expected, why)
    return Quantized(data, scale, block=extent).mT


@overload
def from_mxfp4(
    blocks: ArrayLike, scales: ArrayLike, *, interleaved: Literal[False] = ...
) -> Quantized: ...


@overload
def from_mxfp4(
    blocks: ArrayLike, scales: ArrayLike, *, interleaved: Literal[True]
) -> tuple[Quantized, Quantized]: ...


@overload
def from_mxfp4(
    blocks: ArrayLike, scales: ArrayLike, *, interleaved: bool
) -> Quantized | tuple[Quantized, Quantized]: ...


def from_mxfp4(
    blocks: ArrayLike, scales: ArrayLike, *, interleaved: bool = False
) -> Quantized | tuple[Quantized, Quantized]:
    """The MXFP4 weights of gpt-oss.

    Args:
        blocks: uint8 `[G, N, K/32, 16]`.
        scales: E8M0 `[G, N, K/32]`, or its bytes.
        interleaved: Even N are the gate and odd N the up projection.

    Returns:
        A `Quantized`, or if `interleaved` a tuple `(gate, up)` of them. Split the bias likewise.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> blocks, scales = jnp.zeros((2, 8, 1, 16), "uint8"), jnp.full((2, 8, 1), 127, "uint8")
        >>> gate, up = interop.from_mxfp4(blocks, scales, interleaved=True)
        >>> gate.shape
        (2, 32, 4)
    """
    packed, scale = (
        checks.typed_array("blocks", blocks, (BYTE,)),
        narrow_floats("scales", scales, E8M0),
    )
    if packed.ndim != 4 or packed.shape[3] != 16:
        raise ValueError(f"blocks must be [G, N, K/32, 16], but has shape {packed.shape}")
    checks.check_shape("scales", scale.shape, packed.shape[:3], f"for blocks {packed.shape}")
    count, n, width = scale.shape

    def weights(packed: HostOrDeviceArray, scale: HostOrDeviceArray) -> Quantized:
        data = unpack_fp4(packed.reshape(*scale.shape[:2], width * 16))
        return Quantized(data, scale, block=(1, 32)).mT

    if not interleaved:
        return weights(packed, scale)
    if n % 2:
        raise ValueError(f"interleaved=True needs an even N, but blocks has N = {n}")
    # Unlike a strided index, this works where N is sharded.
    pairs = [array.reshape(count, n // 2, 2, *array.shape[2:]) for array in (packed, scale)]
    gate, up = (weights(*(array[:, :, half] for array in pairs)) for half in (0, 1))
    return gate, up


def from_nvfp4(weight: ArrayLike, weight_scale: ArrayLike, weight_scale_2: ArrayLike) -> Quantized:
    """The NVFP4 weights of NVIDIA's ModelOpt. Both scales multiply.

    The `weight_global_scale` of compressed-tensors divides, so pass its reciprocal.

    Args:
        weight: uint8 `[G, N, K/2]`.
        weight_scale: E4M3 `[G, N, K/16]`, or its bytes.
        weight_scale_2: `[G]`, or `[G, N]` where fused gate and up halves each have their own.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> weight, scale = jnp.zeros((2, 4, 8), "uint8"), jnp.ones((2, 4, 1), jnp.float8_e4m3fn)
        >>> interop.from_nvfp4(weight, scale, jnp.ones(2)).shape
        (2, 16, 4)
    """
    packed = checks.typed_array("weight", weight, (BYTE,))
    checks.check_rank("weight", packed.shape, "[G, N, K/2]")
    (count, n, width), why = packed.shape, f"for weight {packed.shape}"
    scale = narrow_floats("weight_scale", weight_scale, E4M3)
    checks.check_shape("weight_scale", scale.shape, (count, n, ceil_div(width, 8)), why)
    group_scale = real_scales("weight_scale_2", weight_scale_2)
    # Stacking one-element tensors gives [G, 1].
    group_scale = group_scale[:, 0] if group_scale.shape == (count, 1) else group_scale
    if group_scale.shape not in ((), (count,), (count, n)):
        raise ValueError(
            f"weight_scale_2 must have shape {(count,)} or {(count, n)} {why}, but has "
            f"{group_scale.shape}; for fused halves, repeat each half's scale over its rows"
        )
    return Quantized(unpack_fp4(packed), scale, block=(1, 16), group_scale=group_scale).mT


def from_int4(weight_packed: ArrayLike, weight_scale: ArrayLike) -> Quantized:
    """The symmetric `pack-quantized` INT4 weights of compressed-tensors, such as Kimi's.

    Args:
        weight_packed: int32 `[G, N, K/8]`, of values plus 8, the first in the lowest four bits.
        weight_scale: `[G, N, K/group]`, for groups of 32, 64 or 128.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> packed = jnp.full((1, 1, 4), 0x7A, "int32")
        >>> interop.from_int4(packed, jnp.full((1, 1, 1), 0.5)).dequantize()[0, :3, 0].tolist()
        [1.0, -0.5, -4.0]
    """
    words = np.dtype(np.int32), np.dtype(np.uint32)
    packed = checks.typed_array("weight_packed", weight_packed, words)
    checks.check_rank("weight_packed", packed.shape, "[G, N, K/8]")
    scale, (count, n, width) = real_scales("weight_scale", weight_scale), packed.shape
    for group in (32, 64, 128):
        if 8 * width % group == 0 and scale.shape == (count, n, 8 * width // group):
            return Quantized(unpack_int4(packed), scale, block=(1, group)).mT
    raise ValueError(
        f"weight_scale must be [G, N, K/group] with groups of 32, 64 or 128 for weight_packed "
        f"{packed.shape}, whose K is {8 * width}, but has shape {scale.shape}; only codes "
        "of 4 bits are supported"
    )
