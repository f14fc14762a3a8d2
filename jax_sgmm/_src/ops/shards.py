"""Quantization of one shard of an array, with the scales that the whole array would get."""

from jax_sgmm._src.backends import xla
from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeResult, QuantizeSpec


def _spans_shards(fmt: Format | None, along: Axes, across: Axes) -> bool:
    if fmt is None:
        return False
    if fmt.has_group_scale:
        return bool(along or across)
    return bool(along) and fmt.scale_spans_k


def has_shared_scales(spec: QuantizeSpec, split: tuple[Axes, Axes]) -> bool:
    """Whether a scale spans devices, where `split` has the axes that cut the rows and columns.

    A collective must then run between the maximum and the cast, which no one kernel can do.
    """
    rows, columns = split
    return _spans_shards(spec.rowwise, columns, rows) or _spans_shards(
        spec.columnwise, rows, columns
    )


def quantize_shard(
    backend: Backend,
    split: tuple[Axes, Axes],
    inputs: QuantizeInputs,
    spec: QuantizeSpec,
) -> QuantizeResult:
    """`backend.quantize` of a shard under `split`."""
    if has_shared_scales(spec, split):
        return xla.quantize(inputs, spec, split=split)
    return backend.quantize(inputs, spec)
