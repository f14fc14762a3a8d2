"""The thin GEMMs of an adapter, in which one operand is only as wide as its rank.

The other operand is a matrix of a layer's rows, and reading it is the whole cost. So it is read in
the form that the recipe gave it for the base's GEMM, and no 16-bit copy is made. The kernel upcasts
it to bfloat16 in registers. A thin operand with more bits than that is split into bfloat16 planes,
which lie side by side along the rank, and whose products are added:

    x @ a = x @ high + x @ low,   from one GEMM   x @ [high | low]
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import BF16, F32, Format
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.recipes import FormatPair, TrainingFormats
from jax_sgmm._src.core.specs import GemmSpec, Shards
from jax_sgmm._src.ops.gemm import Gemm, Mode

_BITS_PER_PLANE = 8


class ThinGemms(NamedTuple):
    """Those of one projection. Rows that are still plain are first quantized as `formats` says.

    Every result has zeros in its dead rows.
    """

    formats: TrainingFormats | None
    shards: Shards
    bounds: jax.Array

    def forward(self, x: Operand, a: jax.Array) -> jax.Array:
        """`x @ a[g]`, in the dtype of `a [G, K, r]`."""
        pair = self.formats and self.formats.forward
        return self._m_grouped(Mode.FORWARD, pair and pair.a, x, a, a.dtype)

    def dgrad(self, dy: Operand, b: jax.Array, dtype: np.dtype) -> jax.Array:
        """`dy @ b[g].T`, for `b [G, r, N]`."""
        pair = self.formats and self.formats.dgrad
        return self._m_grouped(Mode.DGRAD, pair and pair.a, dy, b.mT, dtype)

    def wgrad_of_a(self, x: Operand, du: jax.Array, dtype: np.dtype) -> jax.Array:
        """`x.T @ du` for each group, where `du [M, r]` is the gradient of `x @ a`."""
        pair = self.formats and self.formats.wgrad
        gemm = Gemm(Mode.WGRAD, GemmSpec(dtype), shards=self.shards)
        return self._multiply(gemm, pair and pair.a, x, du)

    def wgrad_of_b(self, u: jax.Array, dy: Operand, dtype: np.dtype) -> jax.Array:
        """`u.T @ dy` for each group, where `u [M, r]` is `x @ a`."""
        pair, (m, k, n) = self.formats and self.formats.wgrad, self.shards
        gemm = Gemm(Mode.WGRAD, GemmSpec(dtype), shards=Shards(m, k=n, n=k), transposed=True)
        return self._multiply(gemm, pair and pair.b, dy, u)

    def _m_grouped(
        self, mode: Mode, fmt: Format | None, rows: Operand, factor: jax.Array, dtype: np.dtype
    ) -> jax.Array:
        is_decode = cuda.is_decode(len(rows.data), len(self.bounds))
        if is_decode and not rows.is_plain and factor.dtype == BF16:
            # So few rows are read sooner by a kernel that streams the factors.
            rows, fmt = Operand(dequantize(rows, BF16)), None
        return self._multiply(Gemm(mode, GemmSpec(dtype), shards=self.shards), fmt, rows, factor)

    def _multiply(
        self, gemm: Gemm, fmt: Format | None, rows: Operand, thin: jax.Array
    ) -> jax.Array:
        """`gemm` of `rows` in `fmt`, and of `thin` as it is. The rank is `thin`'s last axis."""
        dtype, rank_axis = gemm.spec.out_dtype, -2 if gemm.transposed else -1
        layout = Layout.K_MAJOR if gemm.mode is Mode.DGRAD else Layout.MN_MAJOR
        planes = [thin] if fmt is None else _split_into_planes(thin)
        pair = fmt and FormatPair(fmt, fmt)
        gemm = dataclasses.replace(
            gemm,
            spec=GemmSpec(F32 if planes[1:] else dtype, internal=True),
            formats=pair and TrainingFormats("thin", pair, pair, pair),
            frozen=True,
        )
        joined, most = jnp.concatenate(planes, axis=-1), cuda.most_thin_columns()
        edges = range(most, joined.shape[-1], most) if fmt else []
        parts = jnp.split(joined, [*edges], axis=-1)
        products = [gemm(rows, Operand(part, layout=layout), self.bounds) for part in parts]
        by_plane = jnp.split(jnp.concatenate(products, rank_axis), len(planes), rank_axis)
        return functools.reduce(operator.add, by_plane).astype(dtype)


def _split_into_planes(array: jax.Array) -> list[jax.Array]:
    """Bfloat16 arrays that add up to `array`. Each is the rounded remainder of those before."""
    if array.dtype == BF16:
        return [array]
    remainder, planes = upcast(array), []
    for _ in range(ceil_div(jnp.finfo(array.dtype).nmant + 1, _BITS_PER_PLANE)):
        plane = lax.reduce_precision(remainder, jnp.finfo(F32).nexp, _BITS_PER_PLANE - 1)
        planes.append(plane.astype(BF16))
        remainder -= plane
    return planes
