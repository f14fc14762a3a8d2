"""`scaled_grouped_mm`: five forms, each reduced to a product over ragged rows or columns."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm import checks, groups, meshes, operands
from jax_sgmm.backends.specs import Layout, Operand, ProductSpec
from jax_sgmm.dequantization import as_operand, exact_value, is_tiled
from jax_sgmm.gradient_guards import NO_GRADIENT_FOR_QUANTIZED
from jax_sgmm.primitives import Mode, Product
from jax_sgmm.quantized import Quantized, check_leaves, parts_of, structure_of
from jax_sgmm.recipes import F32

Matrix = jax.Array | Quantized


def scaled_grouped_mm(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    group_sizes: Any = None,
    *,
    bias: ArrayLike | None = None,
    group_offset: Any = None,
    out_dtype: DTypeLike | None = jnp.bfloat16,
    fast_accum: bool = False,
) -> jax.Array:
    """Multiply quantized or plain operands group by group, accumulating in float32.

        a          b          group_sizes split   result     bias
        [M, K]     [G, K, N]  M                   [M, N]     [G, N]
        [M, K]     [K, N]     K                   [G, M, N]  [G, N]
        [G, M, K]  [K, N]     N                   [M, N]     [N]
        [G, M, K]  [G, K, N]  (none)              [G, M, N]  [G, N]
        [M, K]     [K, N]     (none)              [M, N]     [N]

    Gradients reach `bias`, plain operands and those made with `differentiable=True`.

    Args:
        a: A plain array, or a `Quantized` whose contracted axis is K.
        b: Likewise.
        group_sizes: How many positions each group owns. Those in no group count as zeros.
        bias: Added before the result is rounded.
        group_offset: In the first form, the group that `b[0]` serves.
        out_dtype: bfloat16 (also for None), float16 or float32.
        fast_accum: Lets the tensor cores' short accumulator run over the whole contraction.
    """
    left, right = (
        check_operand("a", a, "[M, K]", "[G, M, K]"),
        check_operand("b", b, "[K, N]", "[G, K, N]"),
    )
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"a has shape {left.shape} and b has shape {right.shape}, but the last axis of a must "
            "match the second last of b"
        )
    sizes, offset = _check_groups(left, right, group_sizes, group_offset)
    if bias is not None:
        bias = checks.typed_array("bias", bias, checks.FLOATS)
        count = right.shape[:-2] or (sizes.shape if sizes is not None and left.ndim == 2 else ())
        why = f"for a {left.shape} and b {right.shape}"
        checks.check_shape("bias", jnp.shape(bias), (*count, right.shape[-1]), why)
    out_dtype = jnp.bfloat16 if out_dtype is None else out_dtype
    spec = ProductSpec(checks.as_dtype("out_dtype", out_dtype, checks.FLOATS), bool(fast_accum))
    return _scaled_grouped_mm(spec, left, right, bias, sizes, offset)


def check_operand(
    name: str, operand: Any, *layouts: str, dtypes: tuple[np.dtype, ...] = checks.FLOATS
) -> Any:
    """A plain array or a `Quantized` in one of `layouts`, which show where K is."""
    operand = checks.unwrap(operand)
    if not isinstance(operand, Quantized):
        operand = checks.as_array(name, operand)
        if operand.dtype.itemsize == 1 and jnp.issubdtype(operand.dtype, jnp.floating):
            raise TypeError(
                f"{name} is a bare {operand.dtype} array; wrap it in Quantized with its scales, or "
                f"convert it to {checks.one_of(dtypes)}"
            )
        operand = checks.typed_array(name, operand, dtypes)
    checks.check_rank(name, operand.shape, *layouts)
    if isinstance(operand, Quantized):
        check_leaves(name, operand)
    k_last = layouts[0].endswith("K]")
    if isinstance(operand, Quantized) and structure_of(operand).transposed == k_last:
        wanted, found = (-1, -2) if k_last else (-2, -1)
        raise ValueError(
            f"{name} of shape {operand.shape} is quantized along axis {found}, but the product "
            f"contracts its axis {wanted}; quantize it with axis={wanted}, or pass its .mT"
        )
    return operand


def _check_groups(a: Matrix, b: Matrix, group_sizes: Any, group_offset: Any) -> tuple[Any, Any]:
    ranks, shapes = (a.ndim, b.ndim), f"a of shape {a.shape} and b of shape {b.shape}"
    if group_offset is not None and ranks != (2, 3):
        raise ValueError(f"group_offset needs a [M, K] and b [G, K, N], but got {shapes}")
    if ranks == (3, 3) and group_sizes is not None:
        raise ValueError(f"{shapes} are both stacks, which take no group_sizes; leave it out")
    if ranks == (3, 3) and a.shape[0] != b.shape[0]:
        raise ValueError(f"{shapes} must have the same number of groups")
    if group_sizes is None:
        if a.ndim != b.ndim:
            raise ValueError(f"{shapes} need group_sizes, to split the matrix among the groups")
        return None, None
    sizes = groups.check_sizes(group_sizes, _split_length(a, b))
    if ranks == (2, 3):
        return sizes, groups.check_offset(group_offset, sizes, "b", b.shape[0])
    for name, operand in (("a", a), ("b", b)):
        count = operand.shape[0] if operand.ndim == 3 else len(sizes)
        if ranks == (2, 2) and isinstance(operand, Quantized) and is_tiled(operand):
            count = np.shape(operand.group_sizes)[0]  # type: ignore[arg-type]
        if count != len(sizes):
            raise ValueError(
                f"group_sizes has {len(sizes)} groups, but {name} has {count}; make them equal"
            )
    return sizes, None


def _split_length(a: Matrix, b: Matrix) -> int:
    """The length of the axis that the sizes split."""
    return a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]


@functools.partial(jax.jit, static_argnums=0)
def _scaled_grouped_mm(
    spec: ProductSpec, a: Matrix, b: Matrix, bias: Any, sizes: Any, offset: Any
) -> jax.Array:
    count = b.shape[0] if b.ndim == 3 else None
    bounds = None if sizes is None else groups.bounds_of(sizes, _split_length(a, b), offset, count)
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        return _multiply_quantized(spec, *meshes.vary_together((a, b, bias, bounds)))
    return _multiply(spec, a, b, bias, bounds)


def _operand(matrix: Matrix, k_last: bool) -> Operand:
    """An operand whose contracted axis no sizes split."""
    if isinstance(matrix, Quantized):
        if not is_tiled(matrix):
            return as_operand(matrix)
        matrix = exact_value(matrix)
    return Operand(matrix, layout=Layout.K_LAST if k_last else Layout.K_FIRST)


def _split_operand(matrix: Matrix) -> Operand:
    """An operand `[K, R]` whose first axis the sizes split."""
    if isinstance(matrix, Quantized):
        return as_operand(matrix)
    return Operand(matrix, layout=Layout.K_FIRST)


def _multiply(spec: ProductSpec, a: Matrix, b: Matrix, bias: Any, bounds: Any) -> jax.Array:
    if bounds is None:
        return _multiply_whole(spec, a, b, bias)
    if b.ndim == 3:
        return Product(Mode.Y, spec)(_operand(a, True), _operand(b, False), bounds, bias)
    if a.ndim == 2:
        return Product(Mode.DW, spec)(_split_operand(a.mT), _split_operand(b), bounds, bias)
    # Ragged columns are the ragged rows of the transposed product, where no bias fits.
    product = Product(Mode.Y, spec if bias is None else spec._replace(out_dtype=F32))
    result = product(_operand(b.mT, True), _operand(a, True), bounds).T
    if bias is None:
        return result
    live = operands.per_row(jnp.ones(len(bounds), bool), bounds, len(bias))
    bias = jnp.where(live, meshes.replicate(bias), 0)
    return (result + bias[None].astype(F32)).astype(spec.out_dtype)


def _multiply_whole(spec: ProductSpec, a: Matrix, b: Matrix, bias: Any) -> jax.Array:
    """The forms without sizes: a product with a single group, or a batch of those."""
    left, right, bounds = _operand(a, True), _operand(b, False), groups.one_group(a.shape[-2])
    product = Product(Mode.Y, spec)
    if a.ndim == 2:
        stack = jax.tree.map(lambda x: x[None], dataclasses.replace(right, group_scale=None))
        right = dataclasses.replace(stack, group_scale=right.group_scale)
        return product(left, right, bounds, None if bias is None else bias[None])
    if left.group_scale is not None:
        # One for each row, so that the batch can become more rows.
        per_row = jnp.broadcast_to(left.group_scale, a.shape[:2])
        left = dataclasses.replace(left, group_scale=per_row[:, None])
    right, bias = jax.tree.map(lambda x: x[:, None], (right, bias))
    return product(left, right, jnp.broadcast_to(bounds, (a.shape[0], 1, 2)), bias, batched=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply_quantized(
    spec: ProductSpec, a: Matrix, b: Matrix, bias: Any, bounds: Any
) -> jax.Array:
    return _multiply(spec, a, b, bias, bounds)


def _differentiate(spec: ProductSpec, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The derivative is that of the product of the dequantized operands."""
    (a, b, bias, bounds), (a_dot, b_dot, bias_dot) = primals, map(_plain_tangent, tangents[:3])
    result, terms = _multiply_quantized(spec, *primals), []
    a, b = exact_value(a), exact_value(b)
    if a_dot is not None:
        terms.append(_multiply(spec, a_dot, b, None, bounds))
    if b_dot is not None:
        terms.append(_multiply(spec, a, b_dot, None, bounds))
    if bias_dot is not None:
        terms.append(jax.jvp(lambda x: _multiply(spec, a, b, x, bounds), (bias,), (bias_dot,))[1])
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
