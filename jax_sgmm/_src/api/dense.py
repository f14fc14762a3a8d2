"""`grouped_dense` and `moe_mlp`, the layers on rows that are already sorted by expert."""

import jax
from jax.typing import ArrayLike

from jax_sgmm._src.api.activation import CheckedActivation, check_activation
from jax_sgmm._src.api.shards import check_joined_weight
from jax_sgmm._src.api.types import (
    Bias,
    Biases,
    LayerActivation,
    MlpQuantizedWeights,
    QuantizedWeights,
    Weight,
    Weights,
)
from jax_sgmm._src.api.weights import Names, check_projection
from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.operands import swap_axes_if
from jax_sgmm._src.core.recipes import RecipeLike, TrainingFormats, float_dtypes, optional_formats
from jax_sgmm._src.layers import local
from jax_sgmm._src.layers.layer import Layer, Projection
from jax_sgmm._src.layers.local import Projections
from jax_sgmm._src.layers.parallel import dense as on_mesh
from jax_sgmm._src.layers.row_function import RowFunction


def grouped_dense(
    x: ArrayLike,
    w: Weights,
    group_sizes: Integers,
    *,
    bias: Biases | None = None,
    activation: LayerActivation | None = None,
    recipe: RecipeLike = "blockwise",
    group_offset: Integers | None = None,
    w_quantized: QuantizedWeights | None = None,
    transposed: bool = False,
) -> jax.Array:
    """`activation(x[m] @ w[g] + bias[g])` for each row m of each group g, in the dtype of `x`.

    Args:
        x: Tokens `[M, K]`, sorted by group. Rows in no group give zeros.
        w: Weights `[G, K, N]`, plain or `Quantized`, or a tuple `(gate, up)` of them.
        group_sizes: How many rows each group owns.
        bias: `[G, N]`, or a tuple if `w` is one.
        activation: A gated one halves N, unless `w` is a tuple. For a function, see `moe_mlp`.
        recipe: How to quantize the operands of the three GEMMs: a name, a `Recipe` or None.
        group_offset: The group that `w[0]` serves, if `group_sizes` covers more than `w`.
        w_quantized: `quantize_weights(w, recipe)`, to save quantizing `w` again.
        transposed: `w` is `[G, N, K]`, as is its gradient. It acts as `w.mT`, with no copy.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import grouped_dense
        >>> x, w = jnp.ones((3, 4)), jnp.ones((2, 4, 8))
        >>> grouped_dense(x, w, [1, 2], activation="reglu")[0].tolist()
        [16.0, 16.0, 16.0, 16.0]
    """
    formats, tokens = check_tokens(x, recipe)
    checked, names = check_activation(activation), Names("w", "bias", "w_quantized")
    given, transposed = (w, bias, w_quantized), checks.as_flag("transposed", transposed)
    up = check_projection(names, given, transposed, tokens.shape[1], checked.takes_halves, formats)
    width = checked.width("w", up, len(tokens), tokens.dtype)
    layer = Layer("grouped_dense", checked.fused, formats)
    return _run("w", layer, checked.function, tokens, (up, ()), width, group_sizes, group_offset)


def moe_mlp(
    x: ArrayLike,
    w_in: Weights,
    w_out: Weight,
    group_sizes: Integers,
    *,
    b_in: Biases | None = None,
    b_out: Bias | None = None,
    activation: LayerActivation | None = "swiglu",
    recipe: RecipeLike = "blockwise",
    group_offset: Integers | None = None,
    w_quantized: MlpQuantizedWeights | None = None,
    transposed: bool = False,
) -> jax.Array:
    """Two `grouped_dense` layers, with the activation fused between them.

    The residuals carry the `checkpoint_name`s "moe_mlp_input", "moe_mlp_preactivation" and
    "moe_mlp_weights".

    Args:
        x: Tokens `[M, H]`, sorted by expert. Rows in no group give zeros.
        w_in: `[G, H, I]`; with a gated activation `[G, H, 2I]` or a tuple `(gate, up)`.
        w_out: `[G, I, H]`. Any weight may be a `Quantized`, which is used as it is.
        group_sizes: How many rows each expert owns.
        b_in: The bias of `w_in`, a tuple if that is one.
        b_out: The bias of `w_out`.
        activation: Applied between the two GEMMs. It may be a function from rows `[M, C]` to rows
            `[M, D]` that treats each row alone, and gets `(gate, up)` joined. XLA runs that.
        recipe: How to quantize the operands of the six GEMMs: a name, a `Recipe` or None.
        group_offset: The group that the first expert serves, if `group_sizes` covers more.
        w_quantized: The results of `quantize_weights` for `w_in` and for `w_out`, as a tuple.
        transposed: Each weight has its last two axes swapped, as PyTorch stores it, and so has its
            gradient. It acts as its `.mT`, with no copy.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import moe_mlp
        >>> x, w_in, w_out = jnp.ones((3, 4)), jnp.ones((2, 4, 8)), jnp.ones((2, 8, 4))
        >>> moe_mlp(x, w_in, w_out, [1, 2], activation="relu")[:, 0].tolist()
        [32.0, 32.0, 32.0]
    """
    formats, tokens = check_tokens(x, recipe)
    given = (w_in, w_out), (b_in, b_out), w_quantized
    layer, function, both = check_mlp(tokens, len(tokens), *given, transposed, activation, formats)
    width = both[1][0].shape[1]
    return _run("w_in", layer, function, tokens, both, width, group_sizes, group_offset)


def _run(
    name: str,
    layer: Layer,
    function: RowFunction | None,
    x: jax.Array,
    projections: Projections,
    width: int,
    group_sizes: Integers,
    group_offset: Integers | None,
) -> jax.Array:
    """Check the groups, and run a layer whose first weight is `name` and activates to `width`."""
    sizes = groups.check_sizes(group_sizes, len(x))
    offset = groups.check_offset(group_offset, sizes, name, projections[0][0].shape[0])
    check_joined_weight(name, projections[0], width, (x, sizes, offset))
    has_mesh = not meshes.mesh_of((x, projections, sizes, offset)).empty
    on_rows = on_mesh.on_rows if has_mesh else local.on_rows
    return local.run_dense(layer, function, x, projections, sizes, offset, on_rows)


def check_tokens(x: ArrayLike, recipe: RecipeLike) -> tuple[TrainingFormats | None, jax.Array]:
    """The formats of `recipe`, and `x` as an array that they apply to."""
    formats = optional_formats(recipe)
    tokens = checks.typed_array("x", x, float_dtypes(formats))
    checks.check_rank("x", tokens.shape, "[tokens, features]")
    return formats, tokens


def check_mlp(
    x: jax.Array,
    rows: int,
    weights: tuple[Weights, Weight],
    biases: tuple[Biases | None, Bias | None],
    prepared: object,
    transposed: bool,
    activation: LayerActivation | None,
    formats: TrainingFormats | None,
    fsdp: int = 1,
) -> tuple[Layer, RowFunction | None, Projections]:
    """An MLP on `rows` rows like those of `x`: the layer, any function in it, and its weights.

    The weights are shards of H over `fsdp` devices.
    """
    if x.shape[-1] % fsdp:
        raise ValueError(
            f"parallel's fsdp splits H over {fsdp} devices, which do not divide the {x.shape[-1]} "
            "columns of x; use other axes, and keep x whole along H"
        )
    checked, transposed = check_activation(activation), checks.as_flag("transposed", transposed)
    prepared = (None, None) if prepared is None else checks.unwrap(prepared)
    if not isinstance(prepared, tuple | list) or len(prepared) != 2:
        raise TypeError(
            "w_quantized must be (quantize_weights(w_in, recipe), quantize_weights(w_out, recipe))"
            f", but was {prepared!r}"
        )
    inner, outer = zip(weights, biases, prepared, strict=True)
    names = Names("w_in", "b_in", "w_quantized[0]"), Names("w_out", "b_out", "w_quantized[1]")
    origin = f" (H over the {fsdp} devices of parallel's fsdp)" * (fsdp > 1)
    first = check_projection(
        names[0], inner, transposed, x.shape[-1] // fsdp, checked.takes_halves, formats, origin
    )
    width = checked.width("w_in", first, rows, x.dtype)
    origin = _origin_of_width(first, checked)
    second = check_projection(names[1], outer, transposed, width, False, formats, origin, fsdp)
    shape = swap_axes_if(transposed, second[0].shape)
    checks.check_shape(
        "w_out", shape, (first[0].shape[0], *shape[1:]), "to have the experts of w_in"
    )
    return Layer("moe_mlp", checked.fused, formats), checked.function, (first, second)


def _origin_of_width(first: Projection, activation: CheckedActivation) -> str:
    """How the hidden rows come by their width, for an error message."""
    columns = first[0].shape[2]
    if activation.function is not None:
        return " (the width that activation gives)"
    if not activation.takes_halves:
        return " (the width of w_in, which only a gated activation such as 'swiglu' would halve)"
    if len(first) == 2:
        return " (the width of each of gate and up)"
    return (
        f" (the gated activation halves the width {columns} of w_in; to keep it, pass "
        "w_in=(gate, up) or an activation without a gate, such as 'gelu')"
    )
