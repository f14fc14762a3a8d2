"""Serving more rows than a device's buffers hold, in rounds whose results are added.

A round runs the experts on as many rows as fit. Only the first round is sure to run.

The first round is differentiated as any function is. Later ones save nothing: if there are any, the
backward pass recomputes each round, so they cost time and not memory.

The host waits for the GPU at each loop and `cond`. So the backward pass starts with one `cond`,
and has no further wait if one round was enough.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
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


class _Terms(NamedTuple):
    """`function(inputs, r)` for the rounds r from `start` on, and below `limit` at most."""

    function: Callable
    start: int
    limit: int

    def add(self, inputs: object, index: jax.Array, total: Tree) -> Tree:
        parts = self.function(inputs, index)
        return jax.tree.map(lambda wide, part: wide + upcast(part), total, parts)


def _in_dtypes_of(first: Tree, total: Tree) -> Tree:
    return jax.tree.map(lambda narrow, wide: wide.astype(narrow.dtype), first, total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _plus_rounds(
    terms: _Terms, count: jax.Array, first: Tree, inputs: object
) -> tuple[jax.Array, Tree]:
    """How many rounds are done, and `first` plus the `terms` below `count`, added in float32.

    The outer loop runs once or never. Unlike a `cond`, it then does not copy `first`.
    """

    def overflow(state: tuple[jax.Array, Tree]) -> tuple[jax.Array, Tree]:
        add = functools.partial(terms.add, inputs)
        total = lax.fori_loop(state[0], count, add, jax.tree.map(upcast, state[1]))
        return count, _in_dtypes_of(first, total)

    start = jnp.full_like(count, terms.start)
    return lax.while_loop(lambda state: state[0] < count, overflow, (start, first))


def _as_scan(
    terms: _Terms, count: jax.Array, first: Tree, inputs: object
) -> tuple[jax.Array, Tree]:
    """The same in a form that JAX can transpose, for a second derivative."""

    def step(total: Tree, index: jax.Array) -> tuple[Tree, None]:
        add = functools.partial(terms.add, inputs, index)
        return lax.cond(index < count, add, lambda total: total, total), None

    indices = jnp.arange(terms.start, terms.limit, dtype=jnp.int32)
    total, _ = lax.scan(step, jax.tree.map(upcast, first), indices)
    return jnp.maximum(count, terms.start), _in_dtypes_of(first, total)


def _plus_rounds_jvp(terms: _Terms, primals: Any, tangents: Any) -> Any:
    tree: Any
    leaves, tree = jax.tree.flatten(primals)
    dots = enumerate(tree.flatten_up_to(tangents))
    moving = {i: dot for i, dot in dots if not isinstance(dot, SymbolicZero)}

    def run(moved: dict[int, jax.Array]) -> Any:
        return _as_scan(terms, *tree.unflatten([moved.get(*pair) for pair in enumerate(leaves)]))

    return jax.jvp(run, ({i: leaves[i] for i in moving},), (moving,))


_plus_rounds.defjvp(_plus_rounds_jvp, symbolic_zeros=True)


def _round(jaxpr: Jaxpr, arrays: list[jax.Array], index: jax.Array | int) -> jax.Array:
    return jax.core.eval_jaxpr(jaxpr, arrays, jnp.int32(index))[0]


def _round_with_vjp(
    jaxpr: Jaxpr, arrays: list[jax.Array], moving: dict[int, None], index: jax.Array | int
) -> tuple[jax.Array, Callable]:
    def run(moved: dict[int, jax.Array]) -> jax.Array:
        return _round(jaxpr, [moved.get(*pair) for pair in enumerate(arrays)], index)

    return jax.vjp(run, {i: arrays[i] for i in moving})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sum(jaxpr: Jaxpr, limit: int, count: jax.Array, arrays: list[jax.Array]) -> jax.Array:
    later = _Terms(functools.partial(_round, jaxpr), 1, limit)
    return _plus_rounds(later, count, _round(jaxpr, arrays, 0), arrays)[1]


def _sum_forward(
    jaxpr: Jaxpr, limit: int, count: CustomVJPPrimal, primals: list[CustomVJPPrimal]
) -> tuple[jax.Array, tuple]:
    arrays = [primal.value for primal in primals]
    moving = {i: None for i, primal in enumerate(primals) if primal.perturbed}
    first, backward = _round_with_vjp(jaxpr, arrays, moving, 0)
    later = _Terms(functools.partial(_round, jaxpr), 1, limit)
    done, y = _plus_rounds(later, count.value, first, arrays)
    return y, (done, arrays, moving, backward)


def _sum_backward(jaxpr: Jaxpr, limit: int, residuals: tuple, dy: jax.Array) -> tuple[None, list]:
    count, arrays, moving, backward = residuals
    if isinstance(dy, SymbolicZero):
        return None, [None] * len(arrays)

    def of_round(inputs: tuple, index: jax.Array) -> dict[int, jax.Array]:
        arrays, dy = inputs
        return _round_with_vjp(jaxpr, arrays, moving, index)[1](dy)[0]

    def recomputed() -> dict[int, jax.Array]:
        primals = {i: arrays[i] for i in moving}
        zeros = {i: jnp.zeros_like(upcast(array)) for i, array in primals.items()}
        _, total = _plus_rounds(_Terms(of_round, 0, limit), count, zeros, (arrays, dy))
        return _in_dtypes_of(primals, total)

    gradients = lax.cond(count > 1, recomputed, lambda: backward(dy)[0])
    return None, [gradients.get(i) for i in range(len(arrays))]


_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)
