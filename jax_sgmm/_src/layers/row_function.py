"""A user's function as the activation, which XLA runs between the projections."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src.core import meshes

RowFunction = Callable[[jax.Array], jax.Array]


def activate_live_rows(
    name: str, function: RowFunction, halves: list[jax.Array], live: jax.Array
) -> jax.Array:
    """`function` of the joined `halves`, in their dtype, with zeros in rows that are not `live`.

    The function sees a copy of a live row in place of a dead one. At a row of zeros its derivative
    might not be finite, and would then spoil the gradient of an array that it closes over.
    `name` is the layer's.
    """
    halves = checkpoint_name(halves, f"{name}_preactivation")
    mesh, (by_row, *_) = meshes.mesh_of(halves), meshes.spec_of(halves[0])
    whole_rows = jax.sharding.PartitionSpec(by_row, None)
    rows = jnp.concatenate([meshes.reshard(half, mesh, whole_rows) for half in halves], axis=1)
    if rows.size:
        first_live = meshes.take(rows, jnp.argmax(live, keepdims=True))
        ramp = jnp.linspace(0.5, 1, rows.shape[1], dtype=rows.dtype)[None]
        rows = jnp.where(
            live[:, None], rows, lax.stop_gradient(jnp.where(live.any(), first_live, ramp))
        )
    return jnp.where(live[:, None], function(rows).astype(rows.dtype), 0)
