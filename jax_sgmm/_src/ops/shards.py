"""Quantization of one shard of an array, with the scales that the whole array would get."""

import jax

from jax_sgmm._src.backends import xla
from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.recipes import Format
from jax_sgmm._src.core.specs import QuantizeResult, QuantizeSpec
from jax_sgmm._src.transforms.operation import Axes


def _spans_shards(fmt: Format | None, along: Axes, across: Axes) -> bool:
    if fmt is None:
        return False
    if fmt.recipe.has_group_scale:
        return bool(along or across)
    return bool(along) and fmt.block is not None and fmt.block[1] is None


def quantize_shard(
    backend: Backend,
    split: tuple[Axes, Axes],
    x: jax.Array,
    up: jax.Array | None,
    dy: jax.Array | None,
    bounds: jax.Array | None,
    spec: QuantizeSpec,
) -> QuantizeResult:
    """`backend.quantize`, where `split` has the mesh axes that cut the rows and the columns."""
    rows, columns = split
    if _spans_shards(spec.rowwise, columns, rows) or _spans_shards(spec.columnwise, rows, columns):
        # A collective must run between the maximum and the cast, which no one kernel can do.
        return xla.quantize(x, up, dy, bounds, spec, split=split)
    return backend.quantize(x, up, dy, bounds, spec)
