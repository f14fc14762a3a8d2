"""The inputs, static options and results of each operation."""

from typing import NamedTuple

import jax
import numpy as np

from jax_sgmm._src.core.activations import Activation, Half
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.operands import Operand, Parts


class GemmInputs(NamedTuple):
    """The arrays of a GEMM."""

    a: Operand
    b: Operand
    bounds: jax.Array
    bias: jax.Array | None = None  # [G, N], in any floating dtype
    model: jax.Array | None = None  # never read: an array that `dw` should be sharded like


class GemmSpec(NamedTuple):
    """The static options of a GEMM."""

    out_dtype: np.dtype
    fast_accum: bool = False
    full_precision: bool = True  # False lets float32 operands keep 16 bits of their 24
    define_dead: bool = True  # False may leave dead rows of the result unwritten


class QuantizeInputs(NamedTuple):
    """The arrays of a quantization."""

    x: jax.Array  # a matrix [M, C] with `bounds`, or a stack [G, R, C] without
    up: jax.Array | None = None  # a gated activation's second half, if `x` is only the gate
    dy: jax.Array | None = None  # the gradient of the activation's result, in any floating dtype
    bounds: jax.Array | None = None


class QuantizeSpec(NamedTuple):
    """Which results one pass over the input gives.

    A rowwise result has its blocks along the last axis. A columnwise one has them along the axis
    before, and is stored transposed, so that both are K-major.
    """

    rowwise: Format | None = None
    columnwise: Format | None = None
    activation: Activation | None = None
    half: Half | None = None  # with `up` and `dy`: whose gradient is wanted, "gate" or "up"
    plain: bool = False
    dbias: bool = False
    define_dead: bool = True  # False may leave dead rows and unused tiles unwritten


class QuantizeResult(NamedTuple):
    """The results that a `QuantizeSpec` asked for; the others are None."""

    rowwise: Parts | None = None
    columnwise: Parts | None = None
    plain: jax.Array | None = None  # the value that was quantized, in the dtype of `x`
    dbias: jax.Array | None = None  # float32 [G, C]


class PackedInputs(NamedTuple):
    """The arrays of an MXFP8 quantization of packed members."""

    x: jax.Array  # flat, a multiple of TILE**2 long
    dy: jax.Array | None  # like `x`: the gradient of the activation's result
    members: jax.Array  # int32 [G, 3]: offset in TILE**2 elements, then rows and columns in TILE


class PackedSpec(NamedTuple):
    """The static options of MXFP8 quantization of packed members."""

    element: np.dtype
    rowwise: bool
    columnwise: bool
    activation: Activation | None = None
    swizzle: bool = False
