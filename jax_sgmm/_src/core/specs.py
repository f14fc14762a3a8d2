"""The static options and the results of the operations."""

from typing import NamedTuple

import jax
import numpy as np

from jax_sgmm._src.core.activations import Activation
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.recipes import Format


class GemmSpec(NamedTuple):
    """The static options of a GEMM."""

    out_dtype: np.dtype
    fast_accum: bool = False
    full_precision: bool = True  # False lets float32 operands keep 16 bits of their 24
    define_dead: bool = True  # False may leave dead rows of the result unwritten


class QuantizeSpec(NamedTuple):
    """Which results one pass over the input gives.

    A rowwise result has its blocks along the last axis. A columnwise one has them along the axis
    before, and is stored transposed, so that both are K-major.
    """

    rowwise: Format | None = None
    columnwise: Format | None = None
    activation: Activation | None = None
    half: str | None = None  # with `up` and `dy`: whose gradient is wanted, "gate" or "up"
    plain: bool = False
    dbias: bool = False
    define_dead: bool = True  # False may leave dead rows and unused tiles unwritten


class QuantizeResult(NamedTuple):
    """The results that a `QuantizeSpec` asked for; the others are None."""

    rowwise: Parts | None
    columnwise: Parts | None
    plain: jax.Array | None  # the value that was quantized, in the dtype of `x`
    dbias: jax.Array | None  # float32 [G, C]


class PackedSpec(NamedTuple):
    """The static options of MXFP8 quantization of packed members."""

    element: np.dtype
    rowwise: bool
    columnwise: bool
    activation: Activation | None = None
    swizzle: bool = False
