"""Where the choices of a layer's tokens lie once they are sorted by expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core import meshes


class Routes(NamedTuple):
    """A stable sort of the choices into rows, where choice `t * k + j` is token t's j-th expert.

    For the ids `[[1, 0], [1, -1]]`, the rows are the choices 1, 0 and 2, and then a dead one:
    `row_of_choice` is `[[1, 0], [2, -1]]`, and `token_of_row` starts with 0, 0 and 1.
    """

    row_of_choice: jax.Array  # [T, k], and -1 for a choice that names no expert
    choice_of_row: jax.Array  # [T * k]; that of a dead row is arbitrary
    token_of_row: jax.Array  # [T * k]

    @property
    def per_token(self) -> int:
        """How many choices each token has."""
        return self.row_of_choice.shape[1]


def window(
    routes: Routes, bounds: jax.Array, first_row: jax.Array, rows: int
) -> tuple[Routes, jax.Array]:
    """The routes and bounds of `rows` rows from `first_row` on. Other choices get no row."""
    row = routes.row_of_choice - first_row
    # The padding keeps a window that passes the end from being moved back.
    choices, tokens = (
        lax.dynamic_slice_in_dim(jnp.pad(array, (0, -len(array) % rows)), first_row, rows)
        for array in routes[1:]
    )
    inside = jnp.where((row >= 0) & (row < rows), row, -1)
    return Routes(inside, choices, tokens), jnp.clip(bounds - first_row, 0, rows)


def at_choices(per_row: jax.Array, row_of_choice: jax.Array) -> jax.Array:
    """The entry of `per_row` for each choice, and zeros for a choice without a row."""
    taken = meshes.take(per_row, jnp.maximum(row_of_choice, 0))
    live = jnp.expand_dims(row_of_choice >= 0, range(row_of_choice.ndim, taken.ndim))
    return jnp.where(live, taken, jnp.zeros_like(taken))


def at_rows(per_choice: jax.Array, routes: Routes) -> jax.Array:
    """The entry of `per_choice [T, k]` for each row. That of a dead row is arbitrary."""
    return meshes.take(per_choice.ravel(), routes.choice_of_row)


def by_choice(routes: Routes) -> Routes:
    """The same routes, with each choice as a token of its own."""
    return Routes(routes.row_of_choice.reshape(-1, 1), routes.choice_of_row, routes.choice_of_row)


def ids_of_rows(bounds: jax.Array, rows: int) -> jax.Array:
    """The ids `[B, rows, 1]` that send each row of a batch to its group in `bounds [B, G, 2]`."""

    def owners(bounds: jax.Array) -> jax.Array:
        positions = jnp.arange(rows, dtype=jnp.int32)
        passed = jnp.searchsorted(bounds.ravel(), positions, side="right", method="scan_unrolled")
        return jnp.where(passed & 1, passed >> 1, -1).astype(jnp.int32)

    return jax.vmap(owners)(bounds)[:, :, None]
