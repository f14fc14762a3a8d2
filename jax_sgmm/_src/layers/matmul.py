"""The five forms of `scaled_grouped_mm`, each reduced to an M-grouped or a K-grouped GEMM."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_sgmm._src.container import (
    Quantized,
    as_operand,
    exact_value,
    is_tiled,
    own_bounds,
    parts_of,
    structure_of,
)
from jax_sgmm._src.core import groups, meshes, operands
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.gradient_guards import NO_GRADIENT_FOR_QUANTIZED
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.specs import GemmSpec
from jax_sgmm._src.ops.gemm import Gemm, Mode

Matrix = jax.Array | Quantized


class Addends(NamedTuple):
    """What is added to a product before it is rounded."""

    bias: jax.Array | None = None
    add_to: jax.Array | None = None


def split_length(a: Matrix, b: Matrix) -> int:
    """The length of the axis that the sizes split."""
    return a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]


@functools.partial(jax.jit, static_argnums=0)
def run_matmul(
    spec: GemmSpec,
    a: Matrix,
    b: Matrix,
    addends: Addends,
    sizes: jax.Array | None,
    offset: jax.Array | None,
) -> jax.Array:
    count = b.shape[0] if b.ndim == 3 else None
    bounds = None if sizes is None else groups.bounds_of(sizes, split_length(a, b), offset, count)
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        return _multiply_quantized(spec, *meshes.vary_together((a, b, addends, bounds)))
    return _multiply(spec, a, b, addends, bounds)


def _operand(matrix: Matrix, k_major: bool) -> Operand:
    """An operand whose contracted axis no sizes split."""
    if isinstance(matrix, Quantized):
        if not is_tiled(matrix):
            return as_operand(matrix)
        matrix = exact_value(matrix)
    return Operand(matrix, layout=Layout.K_MAJOR if k_major else Layout.MN_MAJOR)


def _split_operand(matrix: Matrix, bounds: jax.Array) -> Operand:
    """An operand `[K, R]` whose first axis `bounds` split."""
    if not isinstance(matrix, Quantized):
        return Operand(matrix, layout=Layout.MN_MAJOR)
    operand = as_operand(matrix)
    if not is_tiled(matrix):
        return operand
    # Its tiles were laid out for its own sizes. Traced sizes cannot be refused, so a group whose
    # rows are not those of its tiles gets a scale of NaN.
    poison = jnp.where(
        jnp.all(bounds == own_bounds(matrix), axis=1, keepdims=True), F32.type(1), np.nan
    )
    scale = poison if operand.group_scale is None else operand.group_scale * poison
    return dataclasses.replace(operand, group_scale=scale)


def _multiply(
    spec: GemmSpec, a: Matrix, b: Matrix, addends: Addends, bounds: jax.Array | None
) -> jax.Array:
    if bounds is None:
        return _multiply_whole(spec, a, b, addends)
    if b.ndim == 3:
        return Gemm(Mode.FORWARD, spec)(
            _operand(a, True), _operand(b, False), bounds, **addends._asdict()
        )
    if a.ndim == 2:
        return Gemm(Mode.WGRAD, spec)(
            _split_operand(a.mT, bounds), _split_operand(b, bounds), bounds, **addends._asdict()
        )
    # Ragged columns are the ragged rows of the transposed GEMM, where no bias fits.
    bias, add_to = addends
    exact = bias is not None or add_to is not None
    gemm = Gemm(Mode.FORWARD, spec._replace(out_dtype=F32) if exact else spec)
    result = gemm(_operand(b.mT, True), _operand(a, True), bounds).T
    if bias is not None:
        live = operands.per_row(jnp.ones(len(bounds), bool), bounds, len(bias))
        result += jnp.where(live, meshes.replicate(bias), 0)[None].astype(F32)
    if add_to is not None:
        result = meshes.shard_like(result, jax.typeof(add_to)) + add_to.astype(F32)
    return result.astype(spec.out_dtype)


def _multiply_whole(spec: GemmSpec, a: Matrix, b: Matrix, addends: Addends) -> jax.Array:
    """The forms without sizes: a GEMM with a single group, or a batch of those."""
    left, right, bounds = _operand(a, True), _operand(b, False), groups.one_group(a.shape[-2])
    gemm, bias = functools.partial(Gemm(Mode.FORWARD, spec), add_to=addends.add_to), addends.bias
    if a.ndim == 2:
        stack = jax.tree.map(lambda x: x[None], dataclasses.replace(right, group_scale=None))
        right = dataclasses.replace(stack, group_scale=right.group_scale)
        return gemm(left, right, bounds, bias=None if bias is None else bias[None])
    if left.group_scale is not None:
        # One for each row, so that the batch can become more rows.
        per_row = jnp.broadcast_to(left.group_scale, a.shape[:2])
        left = dataclasses.replace(left, group_scale=per_row[:, None])
    right, bias = jax.tree.map(lambda x: x[:, None], (right, bias))
    return gemm(left, right, jnp.broadcast_to(bounds, (a.shape[0], 1, 2)), bias=bias, batched=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply_quantized(
    spec: GemmSpec, a: Matrix, b: Matrix, addends: Addends, bounds: jax.Array | None
) -> jax.Array:
    return _multiply(spec, a, b, addends, bounds)


def _differentiate(spec: GemmSpec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The JVP: that of the product of the dequantized operands."""
    a, b, addends, bounds = primals
    a_dot, b_dot, bias_dot, add_to_dot = map(_plain_tangent, (*tangents[:2], *tangents[2]))
    result, terms = _multiply_quantized(spec, *primals), []
    a, b, spec = exact_value(a), exact_value(b), spec._replace(internal=True)
    if a_dot is not None:
        terms.append(_multiply(spec, a_dot, b, Addends(), bounds))
    if b_dot is not None:
        terms.append(_multiply(spec, a, b_dot, Addends(), bounds))
    if bias_dot is not None:
        biased = functools.partial(_multiply, spec, a, b, bounds=bounds)
        terms.append(jax.jvp(biased, (Addends(addends.bias),), (Addends(bias_dot),))[1])
    if add_to_dot is not None:
        terms.append(add_to_dot)
    terms = [meshes.shard_like(term, jax.typeof(result)) for term in terms]
    return result, functools.reduce(operator.add, terms) if terms else jnp.zeros_like(result)


def _plain_tangent(tangent: Any) -> jax.Array | None:
    """The tangent of an input's value, or None if it is zero."""
    if not isinstance(tangent, Quantized):
        return None if isinstance(tangent, SymbolicZero) else tangent
    stored = jax.tree.leaves(parts_of(tangent))
    if not all(isinstance(leaf, SymbolicZero) for leaf in stored):
        raise TypeError(NO_GRADIENT_FOR_QUANTIZED)
    if tangent.value is None or isinstance(tangent.value, SymbolicZero):
        return None
    return tangent.value.mT if structure_of(tangent).transposed else tangent.value


_multiply_quantized.defjvp(_differentiate, symbolic_zeros=True)
