"""The thin GEMMs of an adapter, in which one operand is only as wide as its rank.

The other operand is a matrix of a layer's rows, and reading it is the whole cost. So it is read in
the form that the recipe gave it for the base's GEMM, and no 16-bit copy is made. The thin operand
must keep its bits, but the tensor cores multiply FP8 only by FP8. It is therefore split into planes
of four significant bits, each of which E4M3 holds under scales that are powers of two. The planes
lie side by side along the rank, where a tile has columns to spare, and their products are added:

    x @ a = x @ high + x @ low,   from one GEMM   x @ [high | low]
"""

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
from jax_sgmm._src.core.formats import BF16, F32, Format, unweighted_dtype
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP8, FormatPair, TrainingFormats
from jax_sgmm._src.core.specs import GemmSpec, Shards
from jax_sgmm._src.ops.gemm import Gemm, Mode

_BITS_PER_PLANE = 4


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
        return self._m_grouped(Mode.FORWARD, pair and pair.a, x, a, 2, a.dtype)

    def dgrad(self, dy: Operand, b: jax.Array, dtype: np.dtype) -> jax.Array:
        """`dy @ b[g].T`, for `b [G, r, N]`."""
        pair = self.formats and self.formats.dgrad
        return self._m_grouped(Mode.DGRAD, pair and pair.a, dy, b, 1, dtype)

    def wgrad_of_a(self, x: Operand, du: jax.Array, dtype: np.dtype) -> jax.Array:
        """`x.T @ du` for each group, where `du [M, r]` is the gradient of `x @ a`."""
        pair = self.formats and self.formats.wgrad
        return self._k_grouped(pair and pair.a, x, du, 2, dtype)

    def wgrad_of_b(self, u: jax.Array, dy: Operand, dtype: np.dtype) -> jax.Array:
        """`u.T @ dy` for each group, where `u [M, r]` is `x @ a`."""
        pair = self.formats and self.formats.wgrad
        return self._k_grouped(pair and pair.b, dy, u, 1, dtype)

    def _m_grouped(
        self,
        mode: Mode,
        fmt: Format | None,
        rows: Operand,
        factor: jax.Array,
        rank_axis: int,
        dtype: np.dtype,
    ) -> jax.Array:
        is_decode = cuda.is_decode(len(rows.data), len(self.bounds))
        if is_decode and not rows.is_plain and factor.dtype == BF16:
            # So few rows are converted sooner than the factors of all experts are.
            rows, fmt = Operand(dequantize(rows, BF16)), None
        if fmt is None:
            return self._gemm(mode, dtype)(rows, _stored(factor), self.bounds)
        gemm = self._gemm(mode, F32, FormatPair(fmt, _format_of_planes(fmt)))
        planes = _split_into_planes(factor)
        products = gemm(rows, _stored(jnp.concatenate(planes, rank_axis)), self.bounds)
        return _sum_of_parts(products, len(planes), axis=1).astype(dtype)

    def _k_grouped(
        self, fmt: Format | None, rows: Operand, thin: jax.Array, rank_axis: int, dtype: np.dtype
    ) -> jax.Array:
        """`rank_axis` is that of the result, so 1 makes `thin` the left operand."""
        is_left = rank_axis == 1
        if fmt is None:
            left, right = swap_if(is_left, rows, _stored(thin))
            return self._gemm(Mode.WGRAD, dtype)(left, right, self.bounds)
        pair = FormatPair(*swap_if(is_left, fmt, _format_of_planes(fmt)))
        planes = _split_into_planes(thin)
        left, right = swap_if(is_left, rows, _stored(jnp.concatenate(planes, axis=1)))
        products = self._gemm(Mode.WGRAD, unweighted_dtype(dtype), pair)(left, right, self.bounds)
        return _sum_of_parts(products, len(planes), rank_axis).astype(dtype)

    def _gemm(self, mode: Mode, dtype: np.dtype, pair: FormatPair | None = None) -> Gemm:
        formats = pair and TrainingFormats("planes", pair, pair, pair)
        return Gemm(mode, GemmSpec(dtype, internal=True), formats, shards=self.shards)


def _stored(array: jax.Array) -> Operand:
    """A factor as a plain weight, or a thin matrix as a plain operand of wgrad."""
    return Operand(array, layout=Layout.MN_MAJOR)


def _format_of_planes(of_rows: Format) -> Format:
    """The format with scales that are powers of two, which a tuned kernel pairs with `of_rows`."""
    return MXFP8 if of_rows.fits_bfloat16 and of_rows.block else BLOCKWISE_1X128


def _split_into_planes(array: jax.Array) -> list[jax.Array]:
    """Bfloat16 arrays that add up to `array`. Each is the rounded remainder of those before."""
    remainder, planes = upcast(array), []
    for _ in range(ceil_div(jnp.finfo(array.dtype).nmant + 1, _BITS_PER_PLANE)):
        plane = lax.reduce_precision(remainder, jnp.finfo(F32).nexp, _BITS_PER_PLANE - 1)
        planes.append(plane.astype(BF16))
        remainder -= plane
    return planes


def _sum_of_parts(products: jax.Array, count: int, axis: int) -> jax.Array:
    return functools.reduce(operator.add, jnp.split(upcast(products), count, axis))
