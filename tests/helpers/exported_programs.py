"""The programs in `format_v1/exports`: each one's source, arguments and right results.

The files fix the shapes and the meaning, so a changed program needs a new name.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import oracle
from checks import assert_equal, assert_groups_close, assert_within
from foreign import swizzled, unpacked
from inputs import device_sizes, normal, poisoned, varied
from oracle import BF16, E4M3, E5M2, E8M0, F16, F32, F64, RECIPES
from training import REQUANTIZED_BOUND

from jax_sgmm import ClampedSwiGLU, interop, moe_mlp, quantize, quantize_grad, scaled_grouped_mm

# Rows, and sizes with an empty group and rows in no group. The count of rows picks the kernel.
TRAINING, DECODING = (700, device_sizes(301, 0, 255, 131)), (16, device_sizes(5, 0, 1, 8))
GROUPS, K, N = 4, 384, 256
EXACT = 1e-6
ACTIVATED = 1e-2  # a few elements may round the other way


class Program(NamedTuple):
    function: Callable
    args: tuple
    check: Callable  # compares the results with the oracle
    launches: list[str]


def seen(axis, matrix, spans, form):
    value = np.zeros(matrix.shape)
    for rows in spans:
        if rows.stop > rows.start:
            value[rows] = oracle.seen_along(axis, matrix[rows], form)
    return value


def quantize_rows(rng, recipe, activation=None, dtype=BF16):
    rows, sizes = TRAINING
    spans = oracle.group_rows(sizes, rows)
    x = poisoned(varied(rng, (rows, K), dtype), spans)
    named = ClampedSwiGLU(*activation) if isinstance(activation, oracle.Clamp) else activation

    def function(x, sizes):
        return [q.dequantize() for q in quantize(x, recipe, sizes, axis=(0, 1), activation=named)]

    def check(results):
        value = oracle.rounded(oracle.activate(activation, x), dtype)
        for axis, result in enumerate(results):
            expected = seen(axis, value, spans, oracle.value_format(recipe))
            assert_groups_close(result, expected, spans, ACTIVATED if activation else EXACT)

    return Program(function, (x, sizes), check, ["quantize"])


def quantize_stack(rng, recipe):
    w = varied(rng, (2, 200, 144))

    def check(results):
        form = oracle.value_format(recipe, stack=True)
        for axis, result in enumerate(results):
            expected = np.stack([oracle.seen_along(axis, member, form) for member in w])
            assert_groups_close(result, expected, bound=EXACT)

    def function(w):
        return [q.dequantize() for q in quantize(w, recipe, axis=(1, 2))]

    return Program(function, (w,), check, ["quantize"])


def quantize_gradient(rng, recipe, activation, width):
    rows, sizes = TRAINING
    spans = oracle.group_rows(sizes, rows)
    x = normal(rng, (rows, 2 * width if oracle.is_gated(activation) else width), BF16)
    dy = poisoned(varied(rng, (rows, width), BF16), spans)

    def function(dy, x, sizes):
        both, dbias = quantize_grad(dy, recipe, sizes, axis=(0, 1), activation=activation, x=x)
        return [q.dequantize() for q in both], dbias

    def check(results):
        (both, dbias), gradient = results, oracle.activation_gradient(activation, x, dy)
        assert_groups_close(dbias, np.stack([gradient[span].sum(axis=0) for span in spans]))
        for axis, result in enumerate(both):
            form = oracle.gradient_format(recipe)
            expected = seen(axis, oracle.rounded(gradient, BF16), spans, form)
            assert_groups_close(result, expected, spans, ACTIVATED)

    return Program(function, (dy, x, sizes), check, ["quantize"])


def quantize_packed(rng, element, swizzle, gradient):
    """With `gradient`, through the derivative of `relu`, which is exact."""
    heights, widths = device_sizes(128, 0, 256), device_sizes(384, 128, 128)
    flat, x = (varied(rng, (768, 128), BF16).ravel() for _ in range(2))

    def function(flat, heights, widths, x=None):
        options = {"dtype": element, "swizzle": swizzle, "activation": "relu" if gradient else None}
        return interop.quantize_packed(flat, heights, widths, axis=(0, 1), x=x, **options)

    def check(results):
        source = np.where(x > 0, flat.astype(F32), 0) if gradient else flat
        for turn, (data, scale) in zip((np.transpose, np.asarray), results, strict=True):
            start = 0
            for rows, cols in zip(heights[::2], widths[::2], strict=True):
                end = start + rows * cols
                member = turn(source[start:end].reshape(rows, cols))
                blocks = oracle.quantize_group(member, oracle.value_format("mxfp8", element))
                scales = blocks.scale.astype(E8M0)
                laid_out = swizzled(scales) if swizzle else turn(scales).ravel()
                assert_equal(data[start:end], turn(blocks.data).ravel())
                assert_equal(scale[start // 32 : end // 32], laid_out)
                start = end
            assert not data[start:].view(np.uint8).any()
            assert not scale[start // 32 :].view(np.uint8).any()

    args = (flat, heights, widths, x) if gradient else (flat, heights, widths)
    return Program(function, args, check, ["quantize_packed"])


def check_rows(result, a, b, bias, spans):
    expected = np.zeros((len(a), N))
    for g, rows in enumerate(spans):
        expected[rows] = a[rows].astype(F64) @ b[g] + bias[g].astype(F64)
    assert_groups_close(result, expected, spans)


def m_grouped_gemm(rng, recipe, routing, out_dtype=BF16):
    rows, sizes = routing
    spans = oracle.group_rows(sizes, rows)
    a, b = poisoned(varied(rng, (rows, K), BF16), spans), varied(rng, (GROUPS, K, N), BF16)
    bias = normal(rng, (GROUPS, N), scale=8)

    def function(a, b, bias, sizes):
        if recipe:
            a, b = quantize(a, recipe, sizes), quantize(b, recipe, axis=1)
        return scaled_grouped_mm(a, b, sizes, bias=bias, out_dtype=out_dtype)

    def check(result):
        weights = [oracle.seen_along(0, w, oracle.value_format(recipe, stack=True)) for w in b]
        check_rows(result, seen(1, a, spans, oracle.value_format(recipe)), weights, bias, spans)

    return Program(function, (a, b, bias, sizes), check, ["product"])


def fp4_product(rng, recipe, routing):
    rows, sizes = routing
    spans, width = oracle.group_rows(sizes, rows), oracle.BLOCK_WIDTH[recipe]
    a, bias = poisoned(varied(rng, (rows, K), BF16), spans), normal(rng, (GROUPS, N), BF16, 8)
    packed = rng.integers(0, 256, (GROUPS, N, K // 2), np.uint8)
    scale = rng.uniform(0.1, 2, (GROUPS, N, K // width)).astype(oracle.SCALE_DTYPE[recipe])
    group_scales = [rng.uniform(0.5, 2, (GROUPS, N)).astype(F32)] if recipe == "nvfp4" else []

    def function(a, bias, sizes, packed, scale, *group_scales):
        if group_scales:
            b = interop.from_nvfp4(packed, scale, *group_scales)
        else:
            b = interop.from_mxfp4(packed.reshape(*scale.shape, 16), scale)
        return scaled_grouped_mm(a, b, sizes, bias=bias)

    def check(result):
        value = unpacked(packed) * scale.astype(F64).repeat(width, axis=2)
        check_rows(
            result, a, value.mT * (group_scales[0][:, None] if group_scales else 1), bias, spans
        )

    args = a, bias, sizes, packed, scale.view(np.uint8), *group_scales
    return Program(function, args, check, ["product"])


def k_grouped_gemm(rng, recipe):
    rows, sizes = TRAINING
    spans = oracle.group_rows(sizes, rows)
    x, dy = (poisoned(varied(rng, (rows, width), BF16), spans) for width in (K, N))
    bias = normal(rng, (GROUPS, N), scale=8)

    def function(x, dy, bias, sizes):
        if recipe:
            x, dy = (quantize(matrix, recipe, sizes, axis=0) for matrix in (x, dy))
        return scaled_grouped_mm(x.mT, dy, sizes, bias=bias, out_dtype=F32)

    def check(result):
        a, b = (seen(0, matrix, spans, oracle.value_format(recipe)) for matrix in (x, dy))
        assert_groups_close(result, np.stack([a[s].T @ b[s] for s in spans]) + bias[:, None])

    return Program(function, (x, dy, bias, sizes), check, ["product"])


def mlp_step(rng, recipe):
    rows, sizes = TRAINING
    spans = oracle.group_rows(sizes, rows)
    arrays = {
        "x": normal(rng, (rows, K), BF16),
        "w_in": normal(rng, (GROUPS, K, N), BF16, K**-0.5),
        "w_out": normal(rng, (GROUPS, N // 2, K), BF16, N**-0.5),
        "b_in": normal(rng, (GROUPS, N), BF16),
        "b_out": normal(rng, (GROUPS, K), BF16),
    }
    dy = normal(rng, (rows, K), BF16)

    def function(arrays, dy, sizes):
        y, backward = jax.vjp(lambda a: moe_mlp(**a, group_sizes=sizes, recipe=recipe), arrays)
        return y, backward(dy)[0]

    def check(results):
        (y, gradients), (expected, backward) = (
            results,
            oracle.mlp(**arrays, spans=spans, recipe=recipe),
        )
        assert_groups_close(y, expected, spans, REQUANTIZED_BOUND)
        for name, gradient in backward(dy).items():
            assert_within(gradients[name], gradient, REQUANTIZED_BOUND, name)

    return Program(function, (arrays, dy, sizes), check, ["quantize", "product"])


def _programs():
    for recipe in RECIPES:
        yield f"quantize_{recipe}", quantize_rows, recipe
    yield "quantize_swiglu", quantize_rows, "blockwise", "swiglu"
    yield "quantize_gelu", quantize_rows, "mxfp8", "gelu", F16
    yield "quantize_clamped", quantize_rows, "rowwise", oracle.Clamp(1.5, 1.25, 0.5), F32
    yield "quantize_stack", quantize_stack, "blockwise"
    yield "gradient_swiglu", quantize_gradient, "blockwise", "swiglu", 128
    yield "gradient_unaligned_halves", quantize_gradient, "mxfp8", "qgeglu", 40
    yield "gradient_srelu", quantize_gradient, "tensorwise", "srelu", 128
    yield "packed", quantize_packed, E4M3, False, False
    yield "packed_swizzled_gradient", quantize_packed, E5M2, True, True
    for size, routing in (("training", TRAINING), ("decoding", DECODING)):
        yield f"rows_blockwise_{size}", m_grouped_gemm, "blockwise", routing
        yield f"rows_bf16_{size}", m_grouped_gemm, None, routing
        yield f"rows_mxfp4_{size}", fp4_product, "mxfp4", routing
        yield f"rows_nvfp4_{size}", fp4_product, "nvfp4", routing
    yield "rows_rowwise", m_grouped_gemm, "rowwise", TRAINING, F32
    yield "rows_mxfp8", m_grouped_gemm, "mxfp8", TRAINING, F16
    for recipe in ("blockwise", "tensorwise", "mxfp8", None):
        yield f"contraction_{recipe or 'bf16'}", k_grouped_gemm, recipe
    yield "moe_mlp_step", mlp_step, "blockwise"


def _build(make, options, rng):
    return make(rng, *options)


# By name, a function from a random generator to a `Program`.
PROGRAMS = {name: functools.partial(_build, make, options) for name, make, *options in _programs()}
