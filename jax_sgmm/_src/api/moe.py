"""`moe_layer`, the dropless mixture-of-experts layer."""

import math
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.api.dense import check_mlp
from jax_sgmm._src.api.parallel import check_layout, check_parallel, manual_devices, worst_case_rows
from jax_sgmm._src.api.shards import check_joined_weight, check_shards
from jax_sgmm._src.api.types import (
    Bias,
    Biases,
    LayerActivation,
    MlpQuantizedWeights,
    Weight,
    Weights,
)
from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.parallel import Parallel
from jax_sgmm._src.core.recipes import RecipeLike, float_dtypes, optional_formats
from jax_sgmm._src.layers import local
from jax_sgmm._src.layers.parallel import moe as on_mesh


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
    recipe: RecipeLike = "blockwise",
    axis_name: Hashable | None = None,
    w_quantized: MlpQuantizedWeights | None = None,
    parallel: Parallel | None = None,
    transposed: bool = False,
) -> jax.Array:
    """Send each token through its k experts, and add their outputs weighted by `gates`.

    No token is dropped. The experts are those of `moe_mlp`, which describes the other arguments.

    Args:
        x: Tokens `[..., H]`, in any order.
        expert_ids: Integers `[..., k]`. An id that names no expert adds nothing.
        gates: Weights `[..., k]`, used as given.
        axis_name: Inside `shard_map`, short for `parallel=Parallel(tokens=a, experts=a)`.
        parallel: How the layer is split over a mesh. On Explicit axes the arguments' types say
            that by default.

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
    given = (w_in, w_out), (b_in, b_out), w_quantized
    parallel = check_parallel(parallel, axis_name, (tokens, given))
    rows = worst_case_rows(parallel, ids)
    checks.check_rank("x, with a row for each choice,", (rows, tokens.shape[-1]), "[T * k, H]")
    layer, function, (up, down) = check_mlp(
        tokens, rows, *given, transposed, activation, formats, manual_devices(parallel, "fsdp")
    )
    if parallel is not None:
        check_layout(parallel, layer, function, tokens, (up, down))
        check_shards(parallel, (tokens, ids, weights), up + down)
    check_joined_weight("w_in", up, down[0].shape[1], (tokens, ids), parallel)
    if ids.dtype != np.int32:
        ids = groups.clip_to_int32(ids, -1, np.iinfo(np.int32).max)
    args = local.Tokens(tokens, ids, weights), (up, down)
    if parallel is None and meshes.mesh_of(args).empty:
        return local.run_moe(layer, function, *args)
    return on_mesh.run_moe(layer, function, parallel or Parallel(), *args)
