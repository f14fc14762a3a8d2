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
    """One count for a whole `vmap`, whose loops would otherwise run in every call."""
    return count


_largest_in_batch.def_vmap(lambda _, __, counts: (_largest_in_batch(counts.max(initial=0)), False))


def _plus_term(term: Callable, inputs: Any, index: jax.Array, total: Tree) -> Tree:
    return jax.tree.map(lambda wide, part: wide + upcast(part), total, term(inputs, index))


def _in_dtypes_of(first: Tree, total: Tree) -> Tree:
    return jax.tree.map(lambda narrow, wide: wide.astype(narrow.dtype), first, total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _plus_later_rounds(
    term: Callable, limit: int, count: jax.Array, first: Any, inputs: Any
) -> Any:
    """`first` plus `term(inputs, r)` for each later round r, added in float32.

    The outer loop runs once or never. Unlike a `cond`, it then does not copy `first`.
    """

    def overflow(state: Any) -> Any:
        add = functools.partial(_plus_term, term, inputs)
        total = lax.fori_loop(jnp.int32(1), count, add, jax.tree.map(upcast, state[1]))
        return jnp.zeros_like(state[0]), _in_dtypes_of(first, total)

    return lax.while_loop(lambda state: state[0], overflow, (count > 1, first))[1]


def _as_scan(term: Callable, limit: int, count: jax.Array, first: Tree, inputs: Any) -> Tree:
    """The same sum in a form that JAX can transpose, for a second derivative."""

    def step(total: Any, index: jax.Array) -> tuple[Any, None]:
        add = functools.partial(_plus_term, term, inputs, index)
        return lax.cond(index < count, add, lambda total: total, total), None

    total, _ = lax.scan(step, jax.tree.map(upcast, first), jnp.arange(1, limit, dtype=jnp.int32))
    return _in_dtypes_of(first, total)


def _later_rounds_jvp(term: Callable, limit: int, primals: Any, tangents: Any) -> Any:
    tree: Any
    leaves, tree = jax.tree.flatten(primals)
    dots = enumerate(tree.flatten_up_to(tangents))
    moving = {i: dot for i, dot in dots if not isinstance(dot, SymbolicZero)}

    def run(moved: dict[int, jax.Array]) -> Any:
        arrays = tree.unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)])
        return _as_scan(term, limit, *arrays)

    return jax.jvp(run, ({i: leaves[i] for i in moving},), (moving,))


_plus_later_rounds.defjvp(_later_rounds_jvp, symbolic_zeros=True)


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
    term = functools.partial(_round, jaxpr)
    return _plus_later_rounds(term, limit, count, term(arrays, 0), arrays)


def _sum_forward(jaxpr: Jaxpr, limit: int, count: Any, primals: Any) -> tuple[jax.Array, Any]:
    arrays = [primal.value for primal in primals]
    moving = tuple(i for i, primal in enumerate(primals) if primal.perturbed)
    first, backward = _round_with_vjp(jaxpr, arrays, moving, 0)
    y = _plus_later_rounds(functools.partial(_round, jaxpr), limit, count.value, first, arrays)
    return y, (count.value, arrays, backward)


def _sum_backward(jaxpr: Jaxpr, limit: int, residuals: Any, dy: Any) -> tuple[None, Any]:
    count, arrays, backward = residuals
    if isinstance(dy, SymbolicZero):
        return None, [None] * len(arrays)
    (first,) = backward(dy)

    moving = tuple(first)

    def term(inputs: Any, index: jax.Array) -> dict[int, jax.Array]:
        arrays, dy = inputs
        return _round_with_vjp(jaxpr, arrays, moving, index)[1](dy)[0]

    gradients = _plus_later_rounds(term, limit, count, first, (arrays, dy))
    return None, [gradients.get(i) for i in range(len(arrays))]


_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)
