"""The two grouped products as FFI calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm.backends.cuda import extension
from jax_sgmm.backends.cuda.operands import lines_of, pad_terms, prepare
from jax_sgmm.backends.specs import Layout, Operand, ProductSpec

_portable_only = False


@contextlib.contextmanager
def portable_only() -> Iterator[None]:
    """Lower products to the portable kernel on any GPU, so that Hopper can test it."""
    global _portable_only
    before, _portable_only = _portable_only, True
    jax.clear_caches()
    try:
        yield
    finally:
        _portable_only = before
        jax.clear_caches()


def rows_product(
    a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: ProductSpec
) -> jax.Array:
    return _product(True, a, b, bounds, bias, spec)[0]


def contraction_product(
    a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: ProductSpec
) -> jax.Array:
    return _product(False, a, b, bounds, bias, spec)


def kernel_for(capability: int, a: Operand, b: Operand, ragged_rows: bool = True) -> str:
    """The kernel that the handler would choose for operands of these shapes and dtypes."""
    assert extension.kernels is not None
    prepared = jax.eval_shape(lambda a, b: prepare(a, b, ragged_rows), a, b)
    rows = -(-lines_of(prepared[0]) // prepared[1].data.shape[0])
    formats = map(_format_of, prepared)
    return str(extension.kernels.kernel_for(capability, ragged_rows, *formats, rows))


def _format_of(operand: Operand) -> tuple[Any, ...]:
    scale, block = operand.scale, operand.block or ()
    scales = None if scale is None else (scale.dtype.name, *block)
    return operand.data.dtype.name, list(Layout).index(operand.layout), scales


def _product(
    ragged_rows: bool,
    a: Operand,
    b: Operand,
    bounds: jax.Array,
    bias: jax.Array | None,
    spec: ProductSpec,
) -> jax.Array:
    rows, cols = lines_of(a), lines_of(b)
    a, b = prepare(a, b, ragged_rows)
    members, pitch = 1 if ragged_rows else len(bounds), extension.round_up(cols, 8)
    out = extension.call(
        extension.PRODUCT,
        {
            **_buffers("a", a),
            **_buffers("b", b),
            "bounds": bounds,
            "bias": pad_terms(bias, lines_of(b)),
        },
        {
            "out": jax.ShapeDtypeStruct((members * lines_of(a), pitch), spec.out_dtype),
            "scratch": jax.ShapeDtypeStruct((4 + _scale_room(a) + _scale_room(b),), jnp.int32),
        },
        **_attributes("a", a),
        **_attributes("b", b),
        ragged="rows" if ragged_rows else "contraction",
        fast_accum=bool(spec.fast_accum),
        full_precision=spec.full_precision,
        define_dead=spec.define_dead,
        portable=_portable_only,
    )["out"]
    return out.reshape(members, -1, pitch)[:, :rows, :cols]


def _scale_room(operand: Operand) -> int:
    """The words in which Hopper's FP8 kernel transposes float32 scales and aligns their rows."""
    if operand.scale is None or operand.scale.dtype != jnp.float32:
        return 0
    members, lines, steps = operand.scale.shape
    in_order = steps == 1 and lines % 4 == 0
    return 0 if in_order else members * steps * extension.round_up(lines, 4)


def _buffers(side: str, operand: Operand) -> dict[str, jax.Array | None]:
    return {
        side: operand.data,
        f"{side}_scale": operand.scale,
        f"{side}_factor": operand.group_scale,
    }


def _attributes(side: str, operand: Operand) -> dict[str, Any]:
    rows, depth = operand.block or (0, 0)
    return {
        f"{side}_layout": operand.layout.name,
        f"{side}_block_rows": np.int32(rows),
        f"{side}_block_depth": np.int32(depth or 0),
    }
