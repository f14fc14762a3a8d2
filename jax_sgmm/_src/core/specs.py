"""The inputs, static options and results of each operation."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_sgmm._src.core.activations import Activation, Half
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Operand, Parts, swap_if
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.core.routes import Routes


class GemmInputs(NamedTuple):
    """The arrays of a GEMM."""

    a: Operand
    b: Operand
    bounds: jax.Array  # [G, 2], or see `runs`
    bias: jax.Array | None = None  # [G, N], in any floating dtype
    model: jax.Array | None = None  # never read: an array that `dw` should be sharded like
    add_to: jax.Array | None = None  # like the result, to which it is added in float32


class GemmSpec(NamedTuple):
    """The static options of a GEMM."""

    out_dtype: np.dtype
    fast_accum: bool = False
    full_precision: bool = True  # False lets float32 operands keep 16 bits of their 24
    zero_padding: bool = True  # False may leave dead rows of the result unwritten
    internal: bool = False  # the library made its operands, so no other call would be faster


class Shards(NamedTuple):
    """The axes of an enclosing `shard_map` that cut each dimension of a GEMM, and its scales."""

    m: Axes = ()
    k: Axes = ()
    n: Axes = ()


class QuantizeInputs(NamedTuple):
    """The arrays of a quantization."""

    x: jax.Array  # a matrix [M, C] with `bounds`, or a stack [G, R, C] without
    up: jax.Array | None = None  # a gated activation's second half, if `x` is only the gate
    dy: jax.Array | None = None  # the gradient of the activation's result, in any floating dtype
    bounds: jax.Array | None = None

    @classmethod
    def of(cls, preactivation: Sequence[jax.Array], bounds: jax.Array) -> "QuantizeInputs":
        """The inputs for the activation of one array, or of (gate, up)."""
        x, *up = preactivation
        return cls(x, up[0] if up else None, bounds=bounds)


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
    zero_padding: bool = True  # False may leave dead rows and unused tiles unwritten

    @classmethod
    def of_weights(
        cls, forward: Format | None, dgrad: Format | None, transposed: bool
    ) -> "QuantizeSpec":
        """The spec for a weight's two copies, whose blocks lie along K and along N."""
        columnwise, rowwise = swap_if(transposed, forward, dgrad)
        return cls(rowwise, columnwise)

    @property
    def is_empty(self) -> bool:
        """Whether it asks for no result."""
        return not (self.rowwise or self.columnwise or self.plain or self.dbias)


class QuantizeResult(NamedTuple):
    """The results that a `QuantizeSpec` asked for; the others are None."""

    rowwise: Parts | None = None
    columnwise: Parts | None = None
    plain: jax.Array | None = None  # the value that was quantized, in the dtype of `x`
    dbias: jax.Array | None = None  # float32 [G, C]


class DispatchInputs(NamedTuple):
    """The arrays of a quantization whose rows are gathered from tokens."""

    x: jax.Array | Operand  # [T, C], plain or already in the rowwise format
    routes: Routes
    bounds: jax.Array
    gates: jax.Array | None = None  # [T, k]


class ProjectionInputs(NamedTuple):
    """The arrays of a layer's forward GEMM or dgrad."""

    a: Operand
    weights: tuple[Operand, ...]  # one, or (gate, up)
    bounds: jax.Array  # see `runs`
    biases: tuple[jax.Array | None, ...]
    # Where `a` comes from, for a GEMM that gathers: the tokens, and the token of each row.
    source: tuple[jax.Array | Operand, jax.Array] | None = None


class ProjectionSpec(NamedTuple):
    """The static options of a layer's forward GEMM or dgrad."""

    gemm: GemmSpec
    formats: TrainingFormats | None
    frozen: tuple[bool, ...]  # for each weight, whether it is used as it is
    joined: bool = False
    dgrad: bool = False
    hidden: QuantizeSpec | None = None  # the forms that are wanted of the products' activation
    keeps_products: bool = True
    shards: Shards = Shards()


class ProjectionResult(NamedTuple):
    """The results of a layer's forward GEMM or dgrad."""

    products: tuple[jax.Array, ...]  # one for each weight, or for joined ones one in all
    hidden: QuantizeResult


class DecodeInputs(NamedTuple):
    """The arrays of a whole layer on few tokens."""

    x: jax.Array
    weights: tuple[Operand, ...]  # the up projection's, one or (gate, up), and then the down one's
    biases: tuple[jax.Array | None, ...]
    bounds: jax.Array | None  # for sorted rows, or else for tokens:
    ids: jax.Array | None
    gates: jax.Array | None


class DecodeSpec(NamedTuple):
    """The static options of a whole layer on few tokens."""

    activation: Activation | None
    token_format: Format | None


class HiddenInputs(NamedTuple):
    """The arrays of the backward pass between two projections."""

    preactivation: tuple[jax.Array, ...]  # one array, or (gate, up)
    dh: jax.Array | None  # absent if only the hidden rows are wanted
    bounds: jax.Array
    routes: Routes | None
    gates: jax.Array | None  # [T, k], with `routes`


class HiddenSpec(NamedTuple):
    """The static options of the backward pass between two projections."""

    activation: Activation | None
    gradients: tuple[QuantizeSpec, ...]  # the forms wanted for each array of the preactivation
    hidden: QuantizeSpec  # those wanted of the hidden rows, which are not rowwise
    gate_hidden: bool  # whether the hidden rows are multiplied by their gates
    dgates: bool


class HiddenResult(NamedTuple):
    """The results of the backward pass between two projections."""

    gradients: tuple[QuantizeResult, ...]
    hidden: QuantizeResult
    dgates: jax.Array | None  # [T, k], in float32 or wider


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
