"""The inputs, static options and results of each operation."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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
    bounds: jax.Array  # [G, 2]
    bias: jax.Array | None = None  # [G, N], in any floating dtype
    sharded_like: jax.Array | None = None  # never read; `dw` should be sharded as it is
    add_to: jax.Array | None = None  # like the result, to which it is added in float32


class GemmSpec(NamedTuple):
    """The static options of a GEMM."""

    out_dtype: np.dtype
    fast_accum: bool = False
    full_precision: bool = True  # False lets float32 operands keep 16 bits of their 24
    zero_padding: bool = True  # False may leave dead rows of the result unwritten
    # The library made the operands. So there is no SlowPathWarning, and `b` may be copied even in
    # a decode step.
    internal: bool = False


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
    swizzled: bool = False  # the results of a ragged bfloat16 matrix lie as in `swizzle.py`
    rounds_to_bf16: bool = False  # float32 `x` is rounded as it is read; only with no activation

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
    router_weights: jax.Array | None = None  # [T, k], by which the rows are multiplied


class LowRank(NamedTuple):
    """A product of low rank, which a GEMM adds to its accumulator before its epilogue.

    `v` is laid out as a plain weight of that GEMM. So the forward GEMM adds `u[m] @ v[g]` with
    `v [G, r, N]`, and dgrad adds `u[m] @ v[g].T` with `v [G, K, r]`.
    """

    u: jax.Array  # [M, r], with a row for each sorted row
    v: jax.Array


class ProjectionInputs(NamedTuple):
    """The arrays of a layer's forward GEMM or dgrad."""

    a: Operand  # the sorted rows, or with `token_of_row` the tokens that they are gathered from
    weights: tuple[Operand, ...]  # one, or (gate, up)
    bounds: jax.Array
    biases: tuple[jax.Array | None, ...]
    token_of_row: jax.Array | None
    # One for each weight of a forward GEMM, and one in all for dgrad.
    addends: tuple[LowRank | None, ...]


class WgradInputs(NamedTuple):
    """The arrays of a layer's wgrad. An operand that has an index holds tokens, not sorted rows."""

    x: Operand | None  # None if no weight's gradient is wanted
    gradients: tuple[Operand | None, ...]  # for each weight, or one `[gate | up]` for both
    bounds: jax.Array
    token_of_x: jax.Array | None = None  # the token of each sorted row
    token_of_dy: jax.Array | None = None


class DecodeInputs(NamedTuple):
    """The arrays of a whole layer on few tokens."""

    x: jax.Array
    weights: tuple[Operand, ...]  # the up projection's, one or (gate, up), and then the down one's
    biases: tuple[jax.Array | None, ...]
    bounds: jax.Array | None  # if `x` has sorted rows
    ids: jax.Array | None  # if it has tokens
    router_weights: jax.Array | None


DecodeKernels = Literal["streamed", "swapped", "gemv"]


class DecodeSpec(NamedTuple):
    """The static options of a whole layer on few tokens."""

    activation: Activation | None
    formats: TrainingFormats | None
    out_dtype: np.dtype
    kernels: DecodeKernels = "streamed"  # on a GPU


class HiddenInputs(NamedTuple):
    """The arrays of dact."""

    preactivation: tuple[jax.Array, ...]  # one array, or (gate, up)
    # `dy @ w_out.T`, before any router weight. It is None if only the hidden rows are wanted, or
    # if a GEMM's epilogue supplies it.
    dh: jax.Array | None
    bounds: jax.Array
    routes: Routes | None
    router_weights: jax.Array | None  # [T, k], with `routes`


class HiddenSpec(NamedTuple):
    """The static options of dact."""

    activation: Activation | None
    gradients: tuple[QuantizeSpec, ...]  # the forms wanted for each array of the preactivation
    hidden: QuantizeSpec  # the forms wanted of the hidden rows, for wgrad
    weigh_hidden: bool  # whether each hidden row is multiplied by its router weight
    drouter_weights: bool  # whether the router weights' gradient is wanted


class HiddenResult(NamedTuple):
    """The results of dact."""

    gradients: tuple[QuantizeResult, ...]
    hidden: QuantizeResult
    drouter_weights: jax.Array | None  # [T, k], in float32 or wider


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
