"""`count_rounds`, which shows whether a routing overflows a layer's buffers."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.api.parallel import check_parallel, check_tokens, worst_case_rows
from jax_sgmm._src.core import checks, collectives, groups, meshes
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.parallel import Parallel
from jax_sgmm._src.layers.parallel import counting
from jax_sgmm._src.layers.parallel.layout import named_layout


def count_rounds(
    expert_ids: ArrayLike | Sequence[Integers], experts: int, parallel: Parallel
) -> jax.Array:
    """In how many rounds `moe_layer` serves these choices: an int32 scalar, and 1 if all rows fit.

    Call it where you call the layer, under `jit` or inside `shard_map`. Every device gets the same
    value. Only ids travel, so it can also try another `capacity_factor` on a step's routing.

    Args:
        expert_ids: Integers `[..., k]`, as the layer takes them.
        experts: How many there are on all devices together.
        parallel: The layer's. It must name every axis that splits the experts, since no weights
            show them here. It must name the tokens' axes too, unless the ids' type shows them.

    Example:
        >>> import jax
        >>> from jax_sgmm import Parallel, count_rounds
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "a")
        >>> parallel = Parallel(tokens="a", experts="a", capacity_factor=0.25, mesh=mesh)
        >>> int(count_rounds([[0], [1], [1], [-1]], 2, parallel))
        3
    """
    ids = groups.integers("expert_ids", expert_ids)
    if ids.ndim == 0:
        raise ValueError("expert_ids must be [..., k], but is a scalar")
    checks.check_static("expert_ids", ids.shape)
    experts = checks.as_integer("experts", experts)
    if not isinstance(parallel, Parallel):
        raise TypeError(f"parallel must be a jax_sgmm.Parallel, but was {parallel!r}")
    if not parallel.experts:
        raise ValueError(
            "parallel names no axis in experts, and count_rounds sees no weights whose types "
            "could; name the axes that split the experts"
        )
    if ids.dtype != np.int32:
        ids = groups.clip_to_int32(ids, -1, np.iinfo(np.int32).max)
    check_parallel(parallel, None, ids)
    rows = worst_case_rows(parallel, ids)
    checks.check_rank("expert_ids, with a row for each choice,", (rows,), "[T * k]")
    layout = named_layout(parallel, ids)
    check_tokens(parallel, layout, "expert_ids", ids)
    devices = (
        collectives.device_count(layout.experts)
        if layout.manual
        else meshes.shard_count(layout.mesh, layout.experts)
    )
    if experts < 1 or experts % devices:
        raise ValueError(
            f"experts must count those of all {devices} devices of {layout.experts}, and so be a "
            f"positive multiple of {devices}, but was {experts}"
        )
    checks.check_group_count("a device's share of experts", experts // devices)
    return counting.count_rounds(parallel, experts // devices, ids)
