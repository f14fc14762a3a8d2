"""`scaled_grouped_mm`, and the check of a GEMM's operand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.container import (
    Quantized,
    check_leaves,
    is_tiled,
    structure_of,
)
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.specs import GemmSpec
from jax_sgmm._src.layers.matmul import Addends, Matrix, run_matmul, split_length


def scaled_grouped_mm(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    group_sizes: Integers | None = None,
    *,
    bias: ArrayLike | None = None,
    group_offset: Integers | None = None,
    out_dtype: DTypeLike | None = jnp.bfloat16,
    fast_accum: bool = False,
    add_to: ArrayLike | None = None,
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
        add_to: An array like the result, to which the product is added in float32. The result
            takes its dtype in place of `out_dtype`, and its buffer where XLA can donate that.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import quantize, scaled_grouped_mm
        >>> x, w = jnp.ones((3, 4)), jnp.ones((2, 4, 8))
        >>> scaled_grouped_mm(quantize(x), quantize(w, axis=1), [1, 2])[:, 0].tolist()
        [4.0, 4.0, 4.0]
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
    dtype = checks.as_dtype("out_dtype", out_dtype, checks.FLOATS)
    if add_to is not None:
        add_to = checks.typed_array("add_to", add_to, checks.FLOATS)
        stacked = left.ndim == right.ndim and (left.shape[:-2] or np.shape(sizes))
        shape, dtype = (*(stacked or ()), left.shape[-2], right.shape[-1]), jnp.result_type(add_to)
        checks.check_shape("add_to", jnp.shape(add_to), shape, "like the result")
    return run_matmul(
        GemmSpec(dtype, bool(fast_accum)), left, right, Addends(bias, add_to), sizes, offset
    )


def check_operand(
    name: str, operand: Any, *layouts: str, dtypes: tuple[np.dtype, ...] = checks.FLOATS
) -> Any:
    """A plain array or a `Quantized` in one of `layouts`, which show where K is."""
    operand = checks.unwrap(operand)
    if isinstance(operand, LoRA):
        raise TypeError(f"{name} is a LoRA, which only the layers take; use grouped_dense")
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
    k_major = layouts[0].endswith("K]")
    if isinstance(operand, Quantized) and structure_of(operand).transposed == k_major:
        wanted, found = (-1, -2) if k_major else (-2, -1)
        raise ValueError(
            f"{name} of shape {operand.shape} is quantized along axis {found}, but the product "
            f"contracts its axis {wanted}; quantize it with axis={wanted}, or pass its .mT"
        )
    return operand


def _check_groups(
    a: Matrix, b: Matrix, group_sizes: Integers | None, group_offset: Integers | None
) -> tuple[Any, Any]:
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
    sizes = groups.check_sizes(group_sizes, split_length(a, b))
    if ranks == (2, 3):
        return sizes, groups.check_offset(group_offset, sizes, "b", b.shape[0])
    for name, operand in (("a", a), ("b", b)):
        own = None
        if ranks == (2, 2) and isinstance(operand, Quantized) and is_tiled(operand):
            own = operand.group_sizes
        count = operand.shape[0] if operand.ndim == 3 else len(sizes if own is None else own)
        if count != len(sizes):
            raise ValueError(
                f"group_sizes has {len(sizes)} groups, but {name} has {count}; make them equal"
            )
        if own is not None:
            _check_same_sizes(name, own, sizes, split_length(a, b))
    return sizes, None


def _check_same_sizes(name: str, own: jax.Array, sizes: jax.Array, rows: int) -> None:
    """Refuse other sizes than an operand's `own`, if both are known before the call runs."""
    if isinstance(own, jax.core.Tracer) or isinstance(sizes, jax.core.Tracer):
        return
    ends = np.minimum(np.cumsum(np.maximum(np.asarray(sizes), 0), dtype=np.float64), rows)
    if not np.array_equal(np.cumsum(np.asarray(own)), ends):
        raise ValueError(
            f"group_sizes is {sizes}, but {name} was quantized along its ragged axis with the "
            f"sizes {own}; pass those, or quantize it again"
        )
