"""A sum of rounds, of which only the first one is sure to run.

The first round is differentiated as any function is. Later ones save nothing and are recomputed in
the backward pass, so they cost time and not memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr

from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.meshes import Tree
from jax_sgmm._src.transforms.composite import composite


def sum_of_rounds(
    run_round: Callable[[jax.Array], jax.Array], count: jax.Array, limit: int
) -> jax.Array:
    """The sum of `run_round(r)` for r below `count`, which is at most `limit`.

    A round beyond `count` must give zeros. Gradients reach the arrays that `run_round` closes over.
    """
    traced = jax.make_jaxpr(run_round)(jnp.int32(0))
    function = functools.partial(_sum, traced.jaxpr, limit)
    return composite("rounds", function, _largest_in_batch(count), list(traced.consts))


@custom_vmap
def _largest_in_batch(count: jax.Array) -> jax.Array:
    """One count for a whole `vmap`, in which a `cond` would otherwise run both its branches."""
    return count


_largest_in_batch.def_vmap(lambda _, __, counts: (_largest_in_batch(counts.max(initial=0)), False))


def _plus_later_rounds(
    first: Tree, term: Callable[[jax.Array], Tree], count: jax.Array, limit: int
) -> Tree:
    """`first` plus each later `term`, added in float32.

    It is no `while`, which has no second derivative. The host waits at each `cond`, so one of them
    guards all the others.
    """

    def add(total: Any, index: jax.Array) -> tuple[Any, None]:
        def plus_term(total: Any) -> Any:
            return jax.tree.map(lambda a, b: a + upcast(b), total, term(index))

        return lax.cond(index < count, plus_term, lambda total: total, total), None

    def overflow(first: Any) -> Any:
        total, _ = lax.scan(add, jax.tree.map(upcast, first), jnp.arange(1, limit, dtype=jnp.int32))
        return jax.tree.map(lambda wide, narrow: wide.astype(narrow.dtype), total, first)

    return lax.cond(count > 1, overflow, lambda first: first, first)


def _round(jaxpr: Jaxpr, arrays: list[jax.Array], index: Any) -> jax.Array:
    return jax.core.eval_jaxpr(jaxpr, arrays, jnp.int32(index))[0]


def _round_with_vjp(
    jaxpr: Jaxpr, arrays: list[jax.Array], moving: tuple[int, ...], index: Any
) -> tuple[jax.Array, Callable]:
    def run(moved: dict[int, jax.Array]) -> jax.Array:
        return _round(jaxpr, [moved.get(i, array) for i, array in enumerate(arrays)], index)

    return jax.vjp(run, {i: arrays[i] for i in moving})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sum(jaxpr: Jaxpr, limit: int, count: jax.Array, arrays: list[jax.Array]) -> jax.Array:
    term = functools.partial(_round, jaxpr, arrays)
    return _plus_later_rounds(term(0), term, count, limit)


def _sum_forward(jaxpr: Jaxpr, limit: int, count: Any, primals: Any) -> tuple[jax.Array, Any]:
    arrays = [primal.value for primal in primals]
    moving = tuple(i for i, primal in enumerate(primals) if primal.perturbed)
    first, backward = _round_with_vjp(jaxpr, arrays, moving, 0)
    term = functools.partial(_round, jaxpr, arrays)
    return _plus_later_rounds(first, term, count.value, limit), (count.value, arrays, backward)


def _sum_backward(jaxpr: Jaxpr, limit: int, residuals: Any, dy: Any) -> tuple[None, Any]:
    count, arrays, backward = residuals
    if isinstance(dy, SymbolicZero):
        return None, [None] * len(arrays)
    (first,) = backward(dy)

    def term(index: jax.Array) -> dict[int, jax.Array]:
        return _round_with_vjp(jaxpr, arrays, tuple(first), index)[1](dy)[0]

    gradients = _plus_later_rounds(first, term, count, limit)
    return None, [gradients.get(i) for i in range(len(arrays))]


_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)
