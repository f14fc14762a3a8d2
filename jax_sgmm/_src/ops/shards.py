"""Quantization of one shard of an array, with the scales that the whole array would get."""

import jax

from jax_sgmm._src.backends import xla
from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.recipes import Target
from jax_sgmm._src.core.specs import QuantizeResult, QuantizeSpec
from jax_sgmm._src.transforms.operation import Axes


def _spans_shards(target: Target | None, along: Axes, across: Axes) -> bool:
    if target is None:
        return False
    if target.recipe.has_group_scale:
        return bool(along or across)
    return bool(along) and target.block is not None and target.block[1] is None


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
    if _spans_shards(spec.last, columns, rows) or _spans_shards(spec.first, rows, columns):
        # A collective must run between the maximum and the cast, which no one kernel can do.
        return xla.quantize(x, up, dy, bounds, spec, split=split)
    return backend.quantize(x, up, dy, bounds, spec)
