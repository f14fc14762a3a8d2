"""The operand of a GEMM, and how a quantizer's result becomes one."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.formats import BF16, E2M1, E4M3, F32, NARROW_SCALES, Block


class Layout(enum.Enum):
    """Where an operand keeps its contracted axis."""

    K_LAST = enum.auto()  # [..., R, K]
    K_FIRST = enum.auto()  # [..., K, R]; plain arrays only
    TILED = enum.auto()  # [tiles, R, TILE]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a product, with value `data * scale * group_scale`.

    `scale` is `[..., ceil(R/r), ceil(K/k)]` for `block=(r, k)`; a tiled operand has no `k=None`.
    `group_scale` is float32 `[G or 1, R or 1]`. A plain array has no `scale`.
    """

    data: jax.Array
    scale: jax.Array | None = None
    group_scale: jax.Array | None = None
    block: Block | None = dataclasses.field(default=None, metadata={"static": True})
    layout: Layout = dataclasses.field(default=Layout.K_LAST, metadata={"static": True})


class Parts(NamedTuple):
    """A quantized result, contracted axis last. `group_scale` is float32 `[G]`.

    Along a ragged axis `data` and `scale` are tiled, but a `k=None` scale is `[G, C, 1]`.
    """

    data: jax.Array
    scale: jax.Array | None
    group_scale: jax.Array | None


def is_plain(operand: Operand) -> bool:
    """Whether the operand is an ordinary array."""
    return operand.data.dtype.itemsize > 1


def _has_narrow_scales(operand: Any) -> bool:
    return operand.scale is None or operand.scale.dtype in NARROW_SCALES


def exact_dtype(operand: Any) -> np.dtype:
    """The narrowest dtype that holds the value of a quantized `Operand` or a `Quantized`."""
    return BF16 if _has_narrow_scales(operand) and operand.group_scale is None else F32


def from_stack(parts: Parts, block: Block | None, layout: Layout = Layout.K_LAST) -> Operand:
    """A stack, whose `group_scale` may be `[G]` or `[G, R]`."""
    factor = parts.group_scale
    factor = factor[:, None] if factor is not None and factor.ndim == 1 else factor
    return Operand(parts.data, parts.scale, factor, block, layout)


def from_rows(parts: Parts, block: Block | None, bounds: jax.Array | None) -> Operand:
    """A matrix with a scalar `group_scale`, or one for each group of rows in `bounds`.

    Without `bounds` there may be one for each row, as in a member that `vmap` took from a stack.
    """
    factor = parts.group_scale
    if factor is not None and (factor.size == 1 or bounds is None):
        factor = factor.reshape(1, factor.size)
    elif factor is not None and bounds is not None:
        factor = per_row(factor, bounds, len(parts.data))[None]
    return Operand(parts.data, parts.scale, factor, block)


def per_row(per_group: jax.Array, bounds: jax.Array, rows: int) -> jax.Array:
    """Each row's entry of `per_group`, and 0 for dead rows."""
    if len(bounds) == 0:
        return jnp.zeros(rows, per_group.dtype)
    return tiles.spread(per_group, bounds, rows)


def from_tiles(parts: Parts, block: Block | None) -> Operand:
    """A matrix quantized along its ragged axis."""
    if block is None or block[1] is not None:
        return from_stack(parts, block, Layout.TILED)
    assert parts.scale is not None
    return Operand(parts.data, None, parts.scale.squeeze(2).astype(F32), None, Layout.TILED)


def movable(data: jax.Array) -> jax.Array:
    """Elements of a whole byte each, which unlike packed ones can be transposed and gathered."""
    return data.astype(E4M3) if data.dtype == E2M1 else data
