"""One expert's weight on the host, as `[N, K]`: a row for each output, as checkpoints have it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.container import Quantized, parts_of, structure_of
from jax_sgmm._src.core.formats import F32
from jax_sgmm.interop.experts import Weight, base_of


class Matrix(NamedTuple):
    """The value `elements * scale * global_scale`, in which every row has scales of its own.

    A scale that several rows share is repeated. So gate and up can be split, joined or interleaved
    without regard to the blocks.
    """

    elements: np.ndarray  # [N, K]
    scale: np.ndarray  # float32 [N, ceil(K / block_width)]
    global_scale: np.ndarray  # float32 [N, 1]
    block_width: int

    @classmethod
    def unscaled(cls, values: np.ndarray) -> "Matrix":
        ones = np.ones((len(values), 1), F32)
        return cls(values, ones, ones, values.shape[1])

    def rows(self, index: slice | np.ndarray) -> "Matrix":
        elements, scale, global_scale, block_width = self
        return Matrix(elements[index], scale[index], global_scale[index], block_width)

    def value(self) -> np.ndarray:
        """It in float32."""
        scale = spread(self.scale, (1, self.block_width), self.elements.shape)
        return self.elements.astype(F32) * scale * self.global_scale


def spread(per_block: np.ndarray, block: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    """Each entry repeated over its block of a matrix of `shape`."""
    return per_block.repeat(block[0], axis=0).repeat(block[1], axis=1)[: shape[0], : shape[1]]


def concatenate(gate: Matrix, up: Matrix) -> Matrix:
    """The gate's rows and then up's. Halves of different formats are joined by their values."""
    if (gate.elements.dtype, gate.block_width) != (up.elements.dtype, up.block_width):
        return Matrix.unscaled(np.concatenate([gate.value(), up.value()]))
    elements, scale, global_scale = map(np.concatenate, zip(gate[:3], up[:3], strict=True))
    return Matrix(elements, scale, global_scale, gate.block_width)


def interleaving(width: int) -> np.ndarray:
    """The index that makes gate and up alternate, such as `[0, 3, 1, 4, 2, 5]` for a width of 3."""
    return np.arange(2 * width).reshape(2, width).T.ravel()


def matrices(weight: Weight) -> Iterator[Matrix]:
    """Each expert of a weight `[G, K, N]`. An adapter is added to its base in float32."""
    if isinstance(weight, LoRA):
        factors = np.asarray(weight.a, F32), np.asarray(weight.b, F32)
        for base, a, b in zip(matrices(base_of(weight)), *factors, strict=True):
            yield Matrix.unscaled(base.value() + b.T @ a.T)
    elif not isinstance(weight, Quantized):
        yield from (Matrix.unscaled(values.T) for values in np.asarray(weight))
    elif structure_of(weight).transposed:
        yield from _stored_matrices(weight)
    else:  # Its blocks run along N, as those of no checkpoint do.
        yield from (Matrix.unscaled(stored.value().T) for stored in _stored_matrices(weight))


def _stored_matrices(weight: Quantized) -> Iterator[Matrix]:
    data, scale, group_scale = parts_of(weight)
    count, rows, columns = data.shape
    group_scales = np.asarray(1 if group_scale is None else group_scale, F32)
    group_scales = group_scales.reshape(*group_scales.shape, *[1] * (3 - group_scales.ndim))
    global_scales = np.broadcast_to(group_scales, (count, rows, 1))
    if scale is None or weight.block is None:
        scales, global_scales, width = global_scales, np.ones_like(global_scales), columns
    else:
        scales = np.asarray(scale).astype(F32).repeat(weight.block[0], axis=1)[:, :rows]
        width = min(weight.block[1] or columns, columns)
    for parts in zip(np.asarray(data), scales, global_scales, strict=True):
        yield Matrix(*parts, width)
