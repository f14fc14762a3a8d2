"""`quantize`, `quantize_grad` and `quantize_weights`."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.api.types import WeightPair
from jax_sgmm._src.api.weights import AsBfloat16, copy_label, weight_axes
from jax_sgmm._src.container import Quantized, check_block, restructured
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.activations import (
    ActivationLike,
    find_activation,
    output_width,
)
from jax_sgmm._src.core.checks import Box
from jax_sgmm._src.core.formats import FP8, Block, Format
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.recipes import FormatPair, Recipe, RecipeName, find_recipe, optional_formats
from jax_sgmm._src.core.specs import QuantizeSpec
from jax_sgmm._src.layers.quantization import run_quantize


@overload
def quantize(
    x: ArrayLike,
    recipe: RecipeName = ...,
    group_sizes: Integers | None = ...,
    *,
    axis: int = ...,
    activation: ActivationLike | None = ...,
    dtype: DTypeLike | None = ...,
    block: Block | None = ...,
    differentiable: bool = ...,
) -> Quantized: ...


@overload
def quantize(
    x: ArrayLike,
    recipe: RecipeName = ...,
    group_sizes: Integers | None = ...,
    *,
    axis: tuple[int, ...],
    activation: ActivationLike | None = ...,
    dtype: DTypeLike | None = ...,
    block: Block | None = ...,
    differentiable: bool = ...,
) -> tuple[Quantized, ...]: ...


def quantize(
    x: ArrayLike,
    recipe: RecipeName = "blockwise",
    group_sizes: Integers | None = None,
    *,
    axis: int | tuple[int, ...] = -1,
    activation: ActivationLike | None = None,
    dtype: DTypeLike | None = None,
    block: Block | None = None,
    differentiable: bool = False,
) -> Quantized | tuple[Quantized, ...]:
    """Quantize `activation(x)` for a GEMM that contracts `axis`.

    Args:
        x: A matrix `[M, C]` or a stack `[G, R, C]`, in bfloat16, float16 or float32.
        recipe: "blockwise", "rowwise", "tensorwise", "mxfp8", "mxfp4" or "nvfp4".
        group_sizes: Splits the rows of a matrix into groups, which share no scale.
        axis: One of the last two axes, or a tuple of both, which reads `x` once.
        activation: Applied first. A gated one halves the last axis.
        dtype: `float8_e4m3fn` (the default) or `float8_e5m2`, for the FP8 recipes.
        block: `(1, 128)` or `(128, 128)`, in place of the default of "blockwise".
        differentiable: Lets gradients pass straight through the result to `x`.

    Returns:
        A `Quantized`, or a tuple of them for a tuple of axes.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import Quantized, quantize
        >>> quantize(jnp.ones((4, 256)))
        Quantized(data=float8_e4m3fn[4, 256], scale=float32[4, 2], block=(1, 128))
    """
    formats, function = find_recipe(recipe), find_activation(activation)
    x, sizes = _check_input("x", x, group_sizes)
    output_width(function, "x", jnp.shape(x))
    directions = check_axes(axis, jnp.ndim(x))
    fmt = _format(recipe, formats.forward, dtype, block, jnp.ndim(x))
    if sizes is not None and True in directions and fmt.block and fmt.block[0] > 1:
        raise ValueError(
            f"block={fmt.block} would share a scale between groups of rows; with group_sizes "
            "and the last axis, use block=(1, 128)"
        )
    spec = _spec(fmt, directions)._replace(activation=function)
    results, _ = run_quantize(x, None, sizes, spec, directions, bool(differentiable))
    return results if isinstance(axis, tuple | list) else results[0]


@overload
def quantize_grad(
    dy: ArrayLike,
    recipe: RecipeName = ...,
    group_sizes: Integers | None = ...,
    *,
    axis: int = ...,
    activation: ActivationLike | None = ...,
    x: ArrayLike | None = ...,
    dtype: DTypeLike | None = ...,
    dbias: Literal[True] = ...,
) -> tuple[Quantized, jax.Array]: ...


@overload
def quantize_grad(
    dy: ArrayLike,
    recipe: RecipeName = ...,
    group_sizes: Integers | None = ...,
    *,
    axis: tuple[int, ...],
    activation: ActivationLike | None = ...,
    x: ArrayLike | None = ...,
    dtype: DTypeLike | None = ...,
    dbias: Literal[True] = ...,
) -> tuple[tuple[Quantized, ...], jax.Array]: ...


@overload
def quantize_grad(
    dy: ArrayLike,
    recipe: RecipeName = ...,
    group_sizes: Integers | None = ...,
    *,
    axis: int = ...,
    activation: ActivationLike | None = ...,
    x: ArrayLike | None = ...,
    dtype: DTypeLike | None = ...,
    dbias: bool,
) -> tuple[Quantized, jax.Array | None]: ...


@overload
def quantize_grad(
    dy: ArrayLike,
    recipe: RecipeName = ...,
    group_sizes: Integers | None = ...,
    *,
    axis: tuple[int, ...],
    activation: ActivationLike | None = ...,
    x: ArrayLike | None = ...,
    dtype: DTypeLike | None = ...,
    dbias: bool,
) -> tuple[tuple[Quantized, ...], jax.Array | None]: ...


def quantize_grad(
    dy: ArrayLike,
    recipe: RecipeName = "blockwise",
    group_sizes: Integers | None = None,
    *,
    axis: int | tuple[int, ...] = -1,
    activation: ActivationLike | None = None,
    x: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    dbias: bool = True,
) -> tuple[Quantized | tuple[Quantized, ...], jax.Array | None]:
    """Quantize a gradient in the recipe's gradient format, and sum it over each group.

    The gradient is `dy`, or given `activation` and its input `x`, the gradient with respect to
    `x`. The other arguments are those of `quantize`.

    Returns:
        `(quantized, dbias)`, where `dbias` is float32 `[G, C]`, or None with `dbias=False`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import quantize_grad
        >>> dy, dbias = quantize_grad(jnp.ones((3, 2)), "tensorwise", [1, 2])
        >>> dy.data.dtype.name, dbias.tolist()
        ('float8_e5m2', [[1.0, 1.0], [2.0, 2.0]])
    """
    formats, function = find_recipe(recipe), find_activation(activation)
    dy, sizes = _check_input("dy", dy, group_sizes)
    if (function is None) != (x is None):
        given, missing = ("activation", "x") if x is None else ("x", "activation")
        raise ValueError(
            f"{given} was given without {missing}; the derivative needs both the activation and "
            "its input x"
        )
    if x is not None:
        x, _ = _check_input("x", x, None)
        expected = (*jnp.shape(x)[:-1], output_width(function, "x", jnp.shape(x)))
        checks.check_shape("dy", jnp.shape(dy), expected, f"for x of shape {jnp.shape(x)}")
    directions = check_axes(axis, jnp.ndim(dy))
    fmt = _format(recipe, formats.dgrad, dtype, None, jnp.ndim(dy))
    spec = _spec(fmt, directions)._replace(activation=function, dbias=bool(dbias))
    results, sums = run_quantize(
        *((dy, None) if x is None else (x, dy)), sizes, spec, directions, False
    )
    return results if isinstance(axis, tuple | list) else results[0], sums


@overload
def quantize_weights(
    w: ArrayLike | LoRA | Box, recipe: RecipeName | Recipe = ..., *, transposed: bool = ...
) -> WeightPair: ...


@overload
def quantize_weights(
    w: Sequence[ArrayLike | LoRA | Box],
    recipe: RecipeName | Recipe = ...,
    *,
    transposed: bool = ...,
) -> tuple[WeightPair, ...]: ...


def quantize_weights(
    w: ArrayLike | LoRA | Box | Sequence[ArrayLike | LoRA | Box],
    recipe: RecipeName | Recipe = "blockwise",
    *,
    transposed: bool = False,
) -> WeightPair | tuple[WeightPair, ...]:
    """Quantize weights `[G, K, N]` once, to pass to the layers as `w_quantized`.

    With `transposed`, `w` is `[G, N, K]`, and the result is that for `w.mT`. Of a `LoRA` it
    quantizes the base.

    Returns:
        `(forward, backward)`: the right operands of `x @ w` and of `dy @ w.mT`, with no gradient.
        Each is None where a `Recipe` leaves its GEMM unquantized. For a tuple `(gate, up)` of
        weights, one such pair for each.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import quantize_weights
        >>> forward, backward = quantize_weights(jnp.ones((2, 4, 8)))
        >>> forward.shape, backward.shape
        ((2, 4, 8), (2, 8, 4))
    """
    given, transposed = checks.unwrap(w), checks.as_flag("transposed", transposed)
    if checks.is_halves(given):
        return tuple(quantize_weights(half, recipe, transposed=transposed) for half in given)
    given = given.base if isinstance(given, LoRA) else given
    rounds_to_bf16 = isinstance(given, AsBfloat16)
    given = given.stored if isinstance(given, AsBfloat16) else given
    if not isinstance(recipe, Recipe):
        find_recipe(recipe)
    formats, stack = optional_formats(recipe), checks.typed_array("w", given, checks.FLOATS)
    checks.check_rank("w", stack.shape, weight_axes(transposed))
    of_forward, of_dgrad = formats.of_weights if formats else (None, None)
    directions = (transposed,) * bool(of_forward) + (not transposed,) * bool(of_dgrad)
    if not directions:
        return None, None
    spec = QuantizeSpec.of_weights(of_forward, of_dgrad, transposed)
    spec = spec._replace(rounds_to_bf16=rounds_to_bf16)
    copies, _ = run_quantize(lax.stop_gradient(stack), None, None, spec, directions, False)
    copies = [copy.mT if transposed else copy for copy in copies]

    def marked(copy: Quantized, role: str) -> Quantized:
        is_square = stack.shape[1] == stack.shape[2]
        return restructured(copy, made_for=copy_label(role, transposed)) if is_square else copy

    return (
        marked(copies[0], "forward") if of_forward else None,
        marked(copies[-1].mT, "dgrad") if of_dgrad else None,
    )


def _check_input(name: str, array: ArrayLike, group_sizes: Integers | None) -> tuple[Any, Any]:
    array = checks.typed_array(name, array, checks.FLOATS)
    checks.check_rank(name, array.shape, "[M, C]", "[G, R, C]")
    if group_sizes is None:
        return array, None
    if array.ndim == 3:
        raise ValueError(
            f"group_sizes splits the rows of a matrix, but {name} is a stack of shape "
            f"{array.shape}, whose members are its groups; leave group_sizes out"
        )
    return array, groups.check_sizes(group_sizes, len(array))


def check_axes(axis: int | Sequence[int], ndim: int) -> tuple[bool, ...]:
    """For each axis that was asked for, whether it is the last."""
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(one, numbers.Integral) for one in axes):
        raise TypeError(f"axis must be an integer or a tuple of integers, but was {axis!r}")
    directions = tuple(bool(one in (-1, ndim - 1)) for one in axes)
    if (
        not axes
        or set(axes) - {-1, -2, ndim - 1, ndim - 2}
        or len(set(directions)) < len(directions)
    ):
        raise ValueError(
            f"axis must be one of the last two axes ({ndim - 2} or {ndim - 1}, or -2 or -1) or a "
            f"tuple of both, but was {axis!r}"
        )
    return directions


def _format(
    recipe: str, pair: FormatPair, dtype: DTypeLike | None, block: Block | None, ndim: int
) -> Format:
    """The format of `pair.a` with the user's choices. A stack defaults to the block of `pair.b`."""
    element, elements = pair.a.element, FP8 if pair.a.is_fp8 else (pair.a.element,)
    if dtype is not None:
        element = checks.as_dtype(f"dtype for recipe {recipe!r}", dtype, elements)
    block, blocks = check_block(block), (pair.a.block, pair.b.block)
    if block is not None and block not in blocks:
        choices = checks.one_of(list(dict.fromkeys([*blocks, None])))
        raise ValueError(f"block must be {choices} for recipe {recipe!r}, but was {block}")
    return pair.a._replace(element=element, block=block or blocks[ndim - 2])


def _spec(fmt: Format, directions: tuple[bool, ...]) -> QuantizeSpec:
    return QuantizeSpec(fmt if True in directions else None, fmt if False in directions else None)
