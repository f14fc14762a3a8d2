"""`moe_layer`, the dropless mixture-of-experts layer."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_sgmm._src.api.dense import check_mlp
from jax_sgmm._src.api.types import (
    Bias,
    Biases,
    LayerActivation,
    MlpQuantizedWeights,
    Weight,
    Weights,
)
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.recipes import RecipeName, float_dtypes, optional_formats
from jax_sgmm._src.layers.moe import LARGEST_ID, Mixture, Tokens, run_moe


def moe_layer(
    x: ArrayLike,
    expert_ids: ArrayLike | Sequence[Integers],
    gates: ArrayLike,
    w_in: Weights,
    w_out: Weight,
    *,
    b_in: Biases | None = None,
    b_out: Bias | None = None,
    activation: LayerActivation | None = "swiglu",
    recipe: RecipeName | None = "blockwise",
    axis_name: Hashable | None = None,
    w_quantized: MlpQuantizedWeights | None = None,
) -> jax.Array:
    """Send each token through its k experts, and add their outputs weighted by `gates`.

    No token is dropped. The experts are those of `moe_mlp`, which describes the other arguments.

    Args:
        x: Tokens `[..., H]`, in any order.
        expert_ids: Integers `[..., k]`. An id that names no expert adds nothing.
        gates: Weights `[..., k]`, used as given.
        axis_name: Inside `shard_map`, the mesh axis over which both the tokens and the experts
            are split. Ids then count the experts of all devices.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import moe_layer
        >>> x, w_in, w_out = jnp.ones((3, 4)), jnp.ones((2, 4, 8)), jnp.ones((2, 8, 4))
        >>> ids, gates = jnp.array([[1], [0], [1]]), jnp.array([[1.0], [0.5], [0.25]])
        >>> moe_layer(x, ids, gates, w_in, w_out, activation="relu")[:, 0].tolist()
        [32.0, 16.0, 8.0]
    """
    formats = optional_formats(recipe)
    tokens, ids = (
        checks.typed_array("x", x, float_dtypes(formats)),
        groups.integers("expert_ids", expert_ids),
    )
    for name, array, layout in (("x", tokens, "[..., H]"), ("expert_ids", ids, "[..., k]")):
        if array.ndim == 0:
            raise ValueError(f"{name} must be {layout}, but is a scalar")
        checks.check_static(name, array.shape)
        checks.check_rank(name, (math.prod(array.shape[:-1]), array.shape[-1]), layout)
    checks.check_shape(
        "expert_ids", ids.shape, (*tokens.shape[:-1], ids.shape[-1]), "for the tokens in x"
    )
    weights = checks.typed_array("gates", gates, checks.FLOATS_AND_DOUBLE)
    checks.check_shape("gates", weights.shape, ids.shape, "like expert_ids")
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    rows = ids.size * _device_count(axis_name)
    checks.check_rank("x, with a row for each choice,", (rows, tokens.shape[-1]), "[T * k, H]")
    layer, function, stages = check_mlp(
        tokens, rows, (w_in, w_out), (b_in, b_out), w_quantized, activation, formats
    )
    if not isinstance(ids, jax.Array):
        ids = groups.clip_to_int32(ids, -1, LARGEST_ID)
    return run_moe(Mixture(layer, function, axis_name), Tokens(tokens, ids, weights), stages)


def _device_count(axis_name: Any) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map; call moe_layer "
            "inside one, or leave axis_name out"
        ) from None
