"""One `Quantized` of each kind in `format_v1/kinds.pickle` and `format_v1/kinds_orbax`.

The files hold exactly these, so a new kind needs new files.
"""

from typing import NamedTuple

import jax
import numpy as np
import oracle
from foreign import unpacked
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, F64, RECIPES

from jax_sgmm import Quantized, interop, quantize, quantize_weights

ROWS, SIZES = 5, [2, 3]
SPANS = oracle.group_rows(SIZES, ROWS)


class Kind(NamedTuple):
    quantized: Quantized
    value: np.ndarray  # computed without the library


def pattern(*shape, period=101):
    """Scattered integers below `period`. NumPy's generators do not promise a fixed stream."""
    return (np.arange(1, np.prod(shape, dtype=int) + 1) * 37 % period).reshape(shape)


def values(*shape):
    return ((pattern(*shape) - 50) / 7 * 2.0 ** pattern(*shape[:-1], 1, period=5)).astype(F32)


def scales(dtype, *shape):
    return ((pattern(*shape, period=7) + 1) / 4).astype(dtype)


def constructed(shape, element, block=None, scale_dtype=F32, group_shape=None, sizes=None):
    data = ((pattern(*shape) - 50) / 9).astype(element)
    value, scale, group_scale = data.astype(F64), None, None
    if block is not None:
        counts = -(-shape[-2] // block[0]), -(-shape[-1] // (block[1] or shape[-1]))
        scale = scales(scale_dtype, *shape[:-2], *counts)
        value *= oracle.expand(scale.astype(F64), block, shape)
    if group_shape is not None:
        group_scale = np.asarray(scales(F32, *group_shape))
        spread = group_scale if sizes is None else group_scale.repeat(sizes)
        value *= spread.reshape(spread.shape + (1,) * (len(shape) - spread.ndim))
    return Kind(
        Quantized(data, scale, block=block, group_scale=group_scale, group_sizes=sizes), value
    )


def from_the_constructor():
    matrix, stack = (ROWS, 40), (2, 3, 40)
    plain = {
        "matrix_unscaled": constructed(matrix, E4M3),
        "matrix_scalar_factor": constructed(matrix, E5M2, group_shape=()),
        "matrix_groups": constructed(matrix, E2M1, (1, 16), E4M3, (2,), SIZES),
        "stack_row_factors": constructed(stack, E4M3, (1, None), F32, (2, 3)),
    }
    yield from plain.items()
    for name, (quantized, value) in plain.items():
        yield f"{name}_transposed", Kind(quantized.mT, value.mT)
    for element in (E4M3, E5M2, E2M1):
        for scale in (F32, BF16, F16, E8M0, E4M3):
            yield f"stack_{element}_{scale}", constructed(stack, element, (2, 16), scale)


def from_checkpoints():
    weight, scale = values(2, 3, 40).astype(E4M3), scales(BF16, 2, 1, 1)
    value = weight.astype(F64) * scale.astype(F64)
    yield "from_fp8_blocks", Kind(interop.from_fp8_blocks(weight, scale), value.mT)

    packed = pattern(2, 4, 32, period=256).astype(np.uint8)
    blocks, scale = packed.reshape(2, 4, 2, 16), scales(E8M0, 2, 4, 2)
    value = (unpacked(packed) * scale.astype(F64).repeat(32, axis=2)).mT
    yield "from_mxfp4", Kind(interop.from_mxfp4(blocks, scale), value)
    gate, up = interop.from_mxfp4(blocks, scale, interleaved=True)
    yield "from_mxfp4_gate", Kind(gate, value[..., 0::2])
    yield "from_mxfp4_up", Kind(up, value[..., 1::2])

    scale = scales(E4M3, 2, 4, 4)
    value = unpacked(packed) * scale.astype(F64).repeat(16, axis=2)
    for name, group_scale in (
        ("from_nvfp4", scales(F32, 2)),
        ("from_nvfp4_rows", scales(F32, 2, 4)),
    ):
        scaled = value * group_scale.reshape(2, -1, 1)
        yield name, Kind(interop.from_nvfp4(packed, scale, group_scale), scaled.mT)


def from_the_quantizer():
    x, w = values(ROWS, 40), values(2, 40, 3)

    def rows(axis, recipe, spans=SPANS):
        form = oracle.value_format(recipe)
        return np.concatenate([oracle.seen_along(axis, x[span], form) for span in spans])

    def members(axis, recipe):
        form = oracle.value_format(recipe, stack=True)
        return np.stack([oracle.seen_along(axis, member, form) for member in w])

    for recipe in RECIPES:
        rowwise, columnwise = quantize(x, recipe, SIZES, axis=(1, 0))
        yield f"ragged_rows_{recipe}", Kind(rowwise, rows(1, recipe))
        yield f"ragged_axis_{recipe}", Kind(columnwise, rows(0, recipe))
        forward, backward = quantize_weights(w, recipe)
        for_dx = members(1, oracle.backward_recipe(recipe)).mT
        yield f"weights_{recipe}_forward", Kind(forward, members(0, recipe))
        yield f"weights_{recipe}_backward", Kind(backward, for_dx)

    rowwise, columnwise = quantize(x, "nvfp4", axis=(1, 0))
    yield "whole_matrix", Kind(rowwise, rows(1, "nvfp4", [slice(None)]))
    yield "whole_matrix_first_axis", Kind(columnwise, rows(0, "nvfp4", [slice(None)]))
    rowwise, columnwise = quantize(x, "blockwise", SIZES, axis=(1, 0), differentiable=True)
    yield "differentiable_rows", Kind(rowwise, rows(1, "blockwise"))
    yield "differentiable_ragged_axis", Kind(columnwise, rows(0, "blockwise"))
    stack = quantize(w, "mxfp8", axis=1, differentiable=True)
    yield "differentiable_stack", Kind(stack, members(0, "mxfp8"))


def kinds():
    """The kinds by name. The quantizer's come from one program, which compiles faster."""
    expected = {}

    def make():
        made = dict(from_the_quantizer())
        expected.update({name: kind.value for name, kind in made.items()})
        return {name: kind.quantized for name, kind in made.items()}

    made = jax.jit(make).lower().compile({"xla_backend_optimization_level": 0})()
    quantized = {name: Kind(made[name], expected[name]) for name in made}
    return dict([*from_the_constructor(), *from_checkpoints()]) | quantized
