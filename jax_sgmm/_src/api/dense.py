"""`grouped_dense` and `moe_mlp`, the layers on rows that are already sorted by expert."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_sgmm._src.api.types import (
    Bias,
    Biases,
    MlpQuantizedWeights,
    QuantizedWeights,
    Weight,
    Weights,
)
from jax_sgmm._src.api.weights import Names, check_stage
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.activations import (
    Activation,
    ActivationLike,
    find_activation,
)
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.recipes import RecipeName, TrainingFormats, float_dtypes, optional_formats
from jax_sgmm._src.layers.chain import Chain
from jax_sgmm._src.layers.dense import run_dense
from jax_sgmm._src.layers.stages import Branch, Stage, expert_count


def grouped_dense(
    x: ArrayLike,
    w: Weights,
    group_sizes: Integers,
    *,
    bias: Biases | None = None,
    activation: ActivationLike | None = None,
    recipe: RecipeName | None = "blockwise",
    group_offset: Integers | None = None,
    w_quantized: QuantizedWeights | None = None,
) -> jax.Array:
    """`activation(x[m] @ w[g] + bias[g])` for each row m of each group g, in the dtype of `x`.

    Args:
        x: Tokens `[M, K]`, sorted by group. Rows in no group give zeros.
        w: Weights `[G, K, N]`, plain or `Quantized`, or a tuple `(gate, up)` of them.
        group_sizes: How many rows each group owns.
        bias: `[G, N]`, or a tuple if `w` is one.
        activation: A gated one halves N, unless `w` is a tuple.
        recipe: How to quantize the operands of the three GEMMs, or None not to.
        group_offset: The group that `w[0]` serves, if `group_sizes` covers more than `w`.
        w_quantized: `quantize_weights(w, recipe)`, to save quantizing `w` again.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import grouped_dense
        >>> x, w = jnp.ones((3, 4)), jnp.ones((2, 4, 8))
        >>> grouped_dense(x, w, [1, 2], activation="reglu")[0].tolist()
        [16.0, 16.0, 16.0, 16.0]
    """
    formats, tokens = check_tokens(x, recipe)
    function, names = find_activation(activation), Names("w", "bias", "w_quantized")
    unchecked = Branch._make((w, bias, w_quantized))
    stage, _ = check_stage(names, unchecked, tokens.shape[1], function, formats)
    sizes = groups.check_sizes(group_sizes, len(tokens))
    offset = groups.check_offset(group_offset, sizes, "w", expert_count((stage,)))
    return run_dense(Chain("grouped_dense", (function,), formats), tokens, (stage,), sizes, offset)


def moe_mlp(
    x: ArrayLike,
    w_in: Weights,
    w_out: Weight,
    group_sizes: Integers,
    *,
    b_in: Biases | None = None,
    b_out: Bias | None = None,
    activation: ActivationLike | None = "swiglu",
    recipe: RecipeName | None = "blockwise",
    group_offset: Integers | None = None,
    w_quantized: MlpQuantizedWeights | None = None,
) -> jax.Array:
    """Two `grouped_dense` layers, with the activation fused into the quantization between them.

    The residuals carry the `checkpoint_name`s "moe_mlp_input", "moe_mlp_preactivation",
    "moe_mlp_hidden" and "moe_mlp_weights".

    Args:
        x: Tokens `[M, H]`, sorted by expert. Rows in no group give zeros.
        w_in: `[G, H, I]`; with a gated activation `[G, H, 2I]` or a tuple `(gate, up)`.
        w_out: `[G, I, H]`. Any weight may be a `Quantized`, which is used as it is.
        group_sizes: How many rows each expert owns.
        b_in: The bias of `w_in`, a tuple if that is one.
        b_out: The bias of `w_out`.
        activation: Applied between the two GEMMs.
        recipe: How to quantize the operands of the six GEMMs, or None not to.
        group_offset: The group that the first expert serves, if `group_sizes` covers more.
        w_quantized: The results of `quantize_weights` for `w_in` and for `w_out`, as a tuple.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import moe_mlp
        >>> x, w_in, w_out = jnp.ones((3, 4)), jnp.ones((2, 4, 8)), jnp.ones((2, 8, 4))
        >>> moe_mlp(x, w_in, w_out, [1, 2], activation="relu")[:, 0].tolist()
        [32.0, 32.0, 32.0]
    """
    formats, tokens = check_tokens(x, recipe)
    chain, stages = check_mlp(
        tokens, (w_in, w_out), (b_in, b_out), w_quantized, activation, formats
    )
    sizes = groups.check_sizes(group_sizes, len(tokens))
    offset = groups.check_offset(group_offset, sizes, "w_in", expert_count(stages))
    return run_dense(chain, tokens, stages, sizes, offset)


def check_tokens(x: ArrayLike, recipe: RecipeName | None) -> tuple[TrainingFormats | None, Any]:
    """The formats of `recipe`, and `x` as an array that they apply to."""
    formats = optional_formats(recipe)
    x = checks.typed_array("x", x, float_dtypes(formats))
    checks.check_rank("x", x.shape, "[tokens, features]")
    return formats, x


def check_mlp(
    x: Any,
    weights: Any,
    biases: Any,
    prepared: Any,
    activation: ActivationLike | None,
    formats: TrainingFormats | None,
) -> tuple[Chain, tuple[Stage, Stage]]:
    """The two stages of an MLP on rows like `x`."""
    function = find_activation(activation)
    prepared = (None, None) if prepared is None else checks.unwrap(prepared)
    if not isinstance(prepared, tuple | list) or len(prepared) != 2:
        raise TypeError(
            "w_quantized must be (quantize_weights(w_in, recipe), quantize_weights(w_out, recipe))"
            f", but was {prepared!r}"
        )
    inner, outer = map(Branch, weights, biases, prepared)
    names = Names("w_in", "b_in", "w_quantized[0]"), Names("w_out", "b_out", "w_quantized[1]")
    first, width = check_stage(names[0], inner, x.shape[1], function, formats)
    origin = _origin_of_width(first, function)
    second, columns = check_stage(names[1], outer, width, None, formats, origin)
    expected = (expert_count((first,)), width, columns)
    checks.check_shape("w_out", second[0].weight.shape, expected, "to have the experts of w_in")
    return Chain("moe_mlp", (function, None), formats), (first, second)


def _origin_of_width(first: Stage, activation: Activation | None) -> str:
    """How the hidden rows come by their width, for an error message."""
    columns = first[0].weight.shape[2]
    if activation is None or not activation.gated:
        return " (the width of w_in, which only a gated activation such as 'swiglu' would halve)"
    if len(first) == 2:
        return " (the width of each of gate and up)"
    return (
        f" (the gated activation halves the width {columns} of w_in; to keep it, pass "
        "w_in=(gate, up) or an activation without a gate, such as 'gelu')"
    )
