"""MXFP4 weights. Hopper turns those into E4M3 or bfloat16, which must lose nothing."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import serving
import tuning
from checks import assert_equal
from inputs import device_sizes
from oracle import BF16, E2M1, E8M0, F16, F32, F64

from jax_sgmm import Quantized, moe_mlp, ragged_dot

K, N = 160, 296
# Groups that give each of Hopper's two kernels the same rows.
KERNELS = {
    "hopper_mxfp4_prefill": device_sizes(200, 0, 170, 150),
    "hopper_mxfp4": device_sizes(200, 0, 170, 150, *[0] * 7),
}
# Between them, these groups take every height of each kernel's tile.
TILE_HEIGHTS = {
    "decode": ("hopper_mxfp4", (1, 17, 33, 78, 16, 0, 0)),
    "short prefill": ("hopper_mxfp4", (1, 33, 65, 97, 129, 170, *[0] * 5)),
    "prefill": ("hopper_mxfp4_prefill", (1, 65, 129, 193, 0, 530)),
}


def product(x, w, sizes):
    return ragged_dot(x, w, sizes, preferred_element_type=F32)


def with_exponents(rng, exponents):
    """Weights `[G, K, N]` whose blocks have these scales, and their values. No block is zero."""
    shape = (*exponents.shape[:2], 32 * exponents.shape[2])
    data = oracle.saturate(inputs.normal(rng, shape, scale=2), E2M1).astype(E2M1)
    data[:, :, ::32] = 0.5
    value = data.astype(F64) * np.exp2(exponents).repeat(32, axis=2)
    return Quantized(data, np.exp2(exponents).astype(E8M0), block=(1, 32)).mT, value.mT


def one_hot_tokens(sizes):
    """Each row's product is one row of its expert's weights, so no other block can hide it."""
    columns = np.arange(sizes.sum()) % K
    return np.eye(K, dtype=BF16)[columns], np.repeat(np.arange(len(sizes)), sizes), columns


@pytest.mark.cpu_every(7)
@pytest.mark.parametrize(("low", "high"), [(-100, 100), (-9, 5), (-9, 6), (-4, -4)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_weight_is_exact_at_any_spread_of_scales(backend, rng, low, high, kernel):
    sizes = KERNELS[kernel]
    w, value = with_exponents(rng, rng.integers(low, high + 1, (len(sizes), N, K // 32)))
    x, groups, columns = one_hot_tokens(sizes)
    actual = backend.run(product, x, w, sizes, launches=[kernel])
    assert_equal(actual, value[groups, columns])


@pytest.mark.cpu_every(8)
@pytest.mark.parametrize("width", [96, 384, 416, 512])
@pytest.mark.parametrize(
    ("recipe", "kernel"), [("blockwise", "hopper_mxfp4_prefill"), (None, "hopper_upcast_prefill")]
)
def test_every_count_of_slabs_meets_narrow_and_wide_panels(backend, rng, recipe, kernel, width):
    """A cluster's two CTAs split a tile's columns, or in a narrow last panel its slabs."""
    sizes = device_sizes(*(55 * slabs for slabs in range(8)), 128, 257)
    w, value = with_exponents(rng, rng.integers(-6, 0, (len(sizes), width, width // 32)))
    groups = np.repeat(np.arange(len(sizes)), sizes)
    picked = rng.integers(width, size=len(groups))

    def both_ways(x, w, sizes):
        y, pull_back = jax.vjp(lambda x: ragged_dot(x, w, sizes, recipe=recipe), x)
        return y, pull_back(x)[0]

    x, launches = np.eye(width, dtype=BF16)[picked], [kernel, "hopper_transposed"]
    y, dx = backend.run(both_ways, x, w, sizes, launches=launches)
    assert_equal(y, value[groups, picked])
    assert_equal(dx, value[groups, :, picked])


@pytest.mark.parametrize(("low", "high"), [(-90, 90), (-2, 1), (-9, -3)])
def test_a_layer_on_bfloat16_tokens_is_exact_at_any_scale(backend, rng, low, high):
    """Scales up to 2 take a shortcut, which a warp must leave if one is larger, or NaN."""
    sizes = device_sizes(70, 0, 9, 33, 17, 45, 1, 0)
    exponents = rng.integers(low, high + 1, (len(sizes), 1, K // 32))
    exponents = (exponents + rng.integers(2, size=(len(sizes), K, K // 32))).astype(F64)
    exponents[2, 150, 4] = np.nan
    w_in, value = with_exponents(rng, exponents)
    ones = np.ones(exponents.shape, E8M0)
    identity = Quantized(np.tile(np.eye(K, dtype=E2M1), (len(sizes), 1, 1)), ones, block=(1, 32))

    def layer(x, w_in, w_out, sizes):
        return moe_mlp(x, w_in, w_out, sizes, activation="relu", recipe=None)

    x, groups, columns = one_hot_tokens(sizes)
    launches = ["swapped_decode_layer"]
    actual = backend.run(layer, x, w_in, identity.mT, sizes, launches=launches)
    expected = np.where((groups == 2)[:, None], np.nan, np.maximum(value[groups, columns], 0))
    assert_equal(actual, expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_nan_scale_reaches_its_own_column_alone(backend, rng, kernel):
    sizes = KERNELS[kernel]
    exponents = rng.integers(-6, 0, (len(sizes), N, K // 32)).astype(F64)
    exponents[0, 270, 4] = exponents[3, 1, 0] = np.nan
    w, value = with_exponents(rng, exponents)
    x, groups, columns = one_hot_tokens(sizes)
    expected = np.where(np.isnan(value).any(axis=1)[groups], np.nan, value[groups, columns])
    x, expected = x * BF16.type(2**20), expected * 2**20
    assert_equal(backend.run(product, x, w, sizes, launches=[kernel]), expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_blocks_of_zeros_may_have_any_scale(backend, rng, kernel):
    sizes = KERNELS[kernel]
    exponents = rng.integers(-6, 0, (len(sizes), N, K // 32))
    is_zero = rng.random(exponents.shape) < np.resize([0.1, 0.1, 1, 0.9], (len(sizes), 1, 1))
    exponents[is_zero] = rng.choice([-127, 40], is_zero.sum())
    w, value = with_exponents(rng, exponents)
    is_zero = is_zero.repeat(32, axis=2)
    data = np.where(is_zero, 0, np.asarray(w.data).astype(F32)).astype(E2M1)
    x, groups, columns = one_hot_tokens(sizes)
    w = Quantized(data, w.scale, block=(1, 32)).mT
    actual = backend.run(product, x, w, sizes, launches=[kernel])
    assert_equal(actual, np.where(is_zero.mT, 0, value)[groups, columns])


@pytest.mark.cpu_every(15)
@pytest.mark.parametrize("inner", [96, 416])
@pytest.mark.parametrize(
    ("activation", "halves"),
    [("clamped_swiglu", True), ("swiglu", False), ("geglu", True), ("srelu", False)],
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_layers_whose_width_is_no_multiple_of_a_tile(
    backend, rng, activation, halves, inner, kernel
):
    layer = serving.Layer("mxfp4", "blockwise", BF16, activation, halves, bias=halves)
    given, values = layer.make_inputs(rng, 300, 2, len(KERNELS[kernel]), 352, inner)
    ids = rng.choice(np.array([-1, 0, 0, 0, 2, 3], np.int32), (300, 2))
    layer.check(backend.run(layer.call, given, ids, launches=[kernel]), values, ids)


@pytest.mark.cpu_every(8)
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("k", [32, 928, 2880])
@pytest.mark.parametrize("phase", TILE_HEIGHTS)
def test_scales_may_leave_their_range_anywhere_along_k(backend, rng, phase, k, dtype):
    kernel, heights = TILE_HEIGHTS[phase]
    sizes = device_sizes(*heights)
    exponents = rng.integers(-8, -5, (len(sizes), N - 1, k // 32))
    exponents += rng.choice([0, 9, -14, 30], exponents.shape, p=[0.9997, 1e-4, 1e-4, 1e-4])
    w, value = with_exponents(rng, exponents)
    x = rng.integers(-1, 2, (sizes.sum() + 5, k)) * np.exp2(rng.integers(-3, 4, (1, k)) // 2)
    x[:, -32:] *= 2**-4

    def call(x, w, sizes):
        return ragged_dot(x, w, sizes, preferred_element_type=dtype)

    actual = backend.run(call, x.astype(BF16), w, sizes, launches=[kernel])
    groups = np.repeat(np.arange(len(sizes)), sizes)
    expected = np.concatenate([x[:-5][groups == g] @ value[g] for g in range(len(sizes))])
    size = np.concatenate([abs(x[:-5][groups == g]) @ abs(value[g]) for g in range(len(sizes))])
    assert (abs(actual[:-5].astype(F64) - expected) <= 2**-8 * abs(expected) + 2**-12 * size).all()
    assert_equal(actual[-5:], 0)


@pytest.mark.cpu_every(8)
@pytest.mark.parametrize("tokens", [40, 300])
@pytest.mark.parametrize(
    ("dtype", "inner", "group_scales"), [(F16, 96, False), (BF16, 96, True), (BF16, 128, True)]
)
def test_halves_whose_activation_is_not_fused(backend, rng, dtype, inner, group_scales, tokens):
    layer = serving.Layer("mxfp4", "blockwise", dtype, "swiglu", halves=True, bias=True)
    given, values = layer.make_inputs(rng, tokens, 2, 4, 352, inner)
    if group_scales:
        scales = rng.uniform(0.5, 2, (2, 4)).astype(F32)
        given["w_in"] = tuple(
            Quantized(w.data, w.scale, block=(1, 32), group_scale=scale).mT
            for w, scale in zip(given["w_in"], scales, strict=True)
        )
        values["w_in"] *= scales.T.repeat(inner, axis=1)[:, None]
    ids = rng.integers(-1, 4, (tokens, 2), np.int32)
    layer.check(backend.run(layer.call, given, ids, launches=["product"]), values, ids)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("inner", [96, 416])
def test_a_step_whose_width_is_no_multiple_of_a_tile(backend, rng, inner):
    """The up GEMM then stores the preactivation too, whose halves meet inside a tile."""
    step = tuning.Step("mxfp4", "blockwise")
    trained, frozen, dy, values = step.make_inputs(rng, 300, 2, 4, 352, inner)
    ids = rng.choice(np.array([-1, 0, 0, 0, 2, 3], np.int32), (300, 2))
    actual = backend.run(step.call, trained, frozen, dy, ids, launches=["hopper_mxfp4_prefill"])
    step.check(actual, values, dy, ids)
