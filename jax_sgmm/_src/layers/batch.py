"""The experts under `vmap`. Where its members share their weights, a batch is just more tokens.

JAX would otherwise give each member a weight gradient of its own, and then add them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import export, lax

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.routes import ids_of_rows
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing


def as_one_call(
    run: Callable[[Layer, Arrays, Routing], jax.Array],
    layer: Layer,
    mapped: tuple[Arrays, Routing],
    arrays: Arrays,
    routing: Routing,
) -> jax.Array | None:
    """The batch's result from one `run`, or None if its members cannot share one.

    `mapped` has True in place of each array whose first axis is the batch.
    """
    if any(jax.tree.leaves((mapped[0].up, mapped[0].down))):
        return None
    given = arrays.x, arrays.router_weights, routing.bounds, routing.ids
    is_mapped = jax.tree.leaves((mapped[0].x, mapped[0].router_weights, mapped[1]))
    size = jax.tree.leaves(given)[is_mapped.index(True)].shape[0]
    if export.is_symbolic_dim(size):
        return None
    flags = iter(is_mapped)
    x, router_weights, bounds, ids = jax.tree.map(
        lambda array: array if next(flags) else lax.broadcast(array, (size,)), given
    )
    groups = arrays.experts * layer.batch
    ids = ids_of_rows(bounds, x.shape[1]) if ids is None else ids
    if not (groups and 0 < ids.size <= checks.MAX_DIMENSION):
        return None

    if layer.formats and layer.formats.scales_whole_groups:
        # Sorted by expert and then by member, each member's rows can have a scale of their own.
        if groups * size > checks.MAX_GROUPS or any(layer.shards):
            return None
        member = jnp.arange(size, dtype=jnp.int32)[:, None, None]
        ids = jnp.where((ids >= 0) & (ids < groups), ids * size + member, -1)
        layer = layer._replace(batch=layer.batch * size)
    x, router_weights, ids = jax.tree.map(lambda a: lax.collapse(a, 0, 2), (x, router_weights, ids))
    y = run(layer, arrays._replace(x=x, router_weights=router_weights), Routing(ids=ids))
    return y.reshape(size, len(y) // size, y.shape[1])
