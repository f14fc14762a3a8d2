"""What a backend computes: the operands and static options of its four operations.

A backend sees one device's arrays, already checked, with no batch axis and no dimension of 0.

`bounds` is int32 `[G, 2]`: each group's first row and the row after its last. Groups lie in order
inside the matrix and never overlap, but there may be dead rows before, between and after them.

A matrix `[M, C]` quantized along its ragged axis is *tiled*: a stack `[M // TILE + G, C, TILE]` of
transposed runs of `TILE` rows. Group g starts at tile `start // TILE + g`, which needs no running
sum, and zeros fill its last tile. Each tile is scaled like any other member of a stack.
"""

import dataclasses
import enum
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jax_sgmm.recipes import Block, Recipe

TILE = 128


class Layout(enum.Enum):
    """Where an operand keeps its contracted axis."""

    K_LAST = enum.auto()  # [..., R, K]
    K_FIRST = enum.auto()  # [..., K, R]; plain arrays only
    TILED = enum.auto()  # [tiles, R, TILE]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a product, with value `data * scale * group_scale`.

    `scale` is `[..., ceil(R/r), ceil(K/k)]` for `block=(r, k)`; a tiled operand has no `k=None`.
    `group_scale` is float32 `[G or 1, R or 1]`. A plain array has no `scale`.
    """

    data: jax.Array
    scale: jax.Array | None = None
    group_scale: jax.Array | None = None
    block: Block | None = dataclasses.field(default=None, metadata={"static": True})
    layout: Layout = dataclasses.field(default=Layout.K_LAST, metadata={"static": True})


class ProductSpec(NamedTuple):
    """The static options of a product."""

    out_dtype: np.dtype
    fast_accum: bool = False
    full_precision: bool = True  # False lets float32 operands keep 16 bits of their 24
    define_dead: bool = True  # False may leave dead rows of the result unwritten


class Activation(NamedTuple):
    """`function(x)`, or if gated `function(p) * q`; only "clamped_silu" reads the numbers."""

    function: str  # "gelu", "qgelu", "silu", "relu", "srelu" or "clamped_silu"
    gated: bool = False
    limit: float = 0.0
    alpha: float = 0.0
    offset: float = 0.0


class Target(NamedTuple):
    """The format of one quantized result."""

    recipe: Recipe
    element: np.dtype
    block: Block | None


class QuantizeSpec(NamedTuple):
    """Which results one pass over the input gives."""

    last: Target | None = None
    first: Target | None = None
    activation: Activation | None = None
    half: str | None = None  # with `up` and `dy`: whose gradient is wanted, "gate" or "up"
    plain: bool = False
    dbias: bool = False
    define_dead: bool = True  # False may leave dead rows and unused tiles unwritten


class Parts(NamedTuple):
    """A quantized result, contracted axis last. `group_scale` is float32 `[G]`.

    Along a ragged axis `data` and `scale` are tiled, but a `k=None` scale is `[G, C, 1]`.
    """

    data: jax.Array
    scale: jax.Array | None
    group_scale: jax.Array | None


class QuantizeResult(NamedTuple):
    """The results that a `QuantizeSpec` asked for; the others are None."""

    last: Parts | None
    first: Parts | None
    plain: jax.Array | None  # the value that was quantized, in the dtype of `x`
    dbias: jax.Array | None  # float32 [G, C]


class PackedSpec(NamedTuple):
    """The static options of MXFP8 quantization of packed members."""

    element: np.dtype
    last: bool
    first: bool
    activation: Activation | None = None
    swizzle: bool = False


class Backend(Protocol):
    """The operations behind the primitives. A backend is a module with these functions."""

    def quantize(
        self,
        x: jax.Array,
        up: jax.Array | None,
        dy: jax.Array | None,
        bounds: jax.Array | None,
        spec: QuantizeSpec,
    ) -> QuantizeResult:
        """Quantize `x`, `activation(x)`, or with `dy` the gradient with respect to `x`.

        `x` is a matrix `[M, C]` with `bounds`, or a stack `[G, R, C]` without. A gated activation
        takes `q` from `up`, which is shaped like `x`, or else from the second half of `x`. `dy`
        comes only with an activation and may have its own dtype. Dead rows count as zeros. With
        `bounds`, the block of `spec.last` is one row high.
        """

    def quantize_packed(
        self, x: jax.Array, dy: jax.Array | None, members: jax.Array, spec: PackedSpec
    ) -> tuple[Parts | None, Parts | None]:
        """Quantize flat members along their last and their first axis, as `quantize` would.

        `x.size` is a multiple of `TILE**2`. `members` is int32 `[G, 3]`: the offset in units of
        `TILE**2` elements, then rows and columns in units of `TILE`. They follow one another from
        offset 0 and fit in `x`. Data and scale bytes after the last are zero.
        """

    def rows_product(
        self, a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: ProductSpec
    ) -> jax.Array:
        """`a[m] @ b[g] + bias[g]` for each row m of each group g, as `[M, N]`.

        `a` is a `K_LAST` matrix whose `group_scale` is `[1, M or 1]`. `b` is a `K_LAST` or
        `K_FIRST` stack. `bias` is `[G, N]`, in any floating dtype.
        """

    def contraction_product(
        self, a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: ProductSpec
    ) -> jax.Array:
        """`a[:, group] @ b[:, group].T + bias[g]` for each group, as `[G, M, N]`.

        Each operand is `TILED`, or a `K_FIRST` matrix whose rows `bounds` splits.
        """
