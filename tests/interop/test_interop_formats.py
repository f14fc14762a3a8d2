"""Swizzles and checkpoint formats, against their documented byte layouts."""

import inputs
import jax
import model_folders
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal, assert_groups_close
from foreign import FP4_VALUES, random_bytes, swizzled, unpacked
from oracle import BF16, E4M3, E8M0, F16, F32, F64
from sharded import make_mesh

import jax_sgmm
from jax_sgmm import interop

SIZES = np.array([5, 0, 14], np.int32)


def test_swizzle_moves_entries_to_the_documented_places(cpu):
    scale = np.zeros((134, 12), np.uint8)
    scale[32, 0], scale[1, 0], scale[0, 4], scale[133, 6] = 1, 2, 3, 4
    flat = np.asarray(interop.swizzle_scales(scale))
    assert flat.shape == (256 * 12,)
    assert {place: flat[place] for place in flat.nonzero()[0]} == {4: 1, 16: 2, 512: 3, 2130: 4}


def test_swizzle_pads_with_zero_bytes_and_round_trips(platform):
    shapes = {(1, 1): E8M0, (128, 4): np.uint8, (300, 7): E4M3, (0, 3): E8M0, (5, 0): E4M3}
    scales = [random_bytes(shape).view(dtype) for shape, dtype in shapes.items()]

    def there_and_back(scales):
        flats = [interop.swizzle_scales(scale) for scale in scales]
        return flats, [interop.unswizzle_scales(f, *s) for f, s in zip(flats, shapes, strict=True)]

    for scale, flat, back in zip(scales, *platform.run(there_and_back, scales), strict=True):
        assert flat.dtype == back.dtype == scale.dtype
        assert_equal(flat.view(np.uint8), swizzled(scale).view(np.uint8))
        assert_equal(back.view(np.uint8), scale.view(np.uint8))


def test_the_low_nibble_comes_first(platform):
    def load(blocks, mx_scale, nv_scale, second):
        mx = interop.from_mxfp4(blocks, mx_scale)
        nv = interop.from_nvfp4(blocks[:, :, 0, :8], nv_scale, second)
        return mx.dequantize(), nv.dequantize()

    blocks, scale = np.full((1, 1, 1, 16), 0x21, np.uint8), np.full((1, 1, 1), 128, np.uint8)
    mx, nv = platform.run(load, blocks, scale, np.full((1, 1, 1), 2, E4M3), np.float32([0.25]))
    assert_equal(mx[0, :, 0], [1, 2] * 16)
    assert_equal(nv[0, :, 0], [0.25, 0.5] * 8)


def multiply(weights, x):
    return jax_sgmm.scaled_grouped_mm(x, weights, SIZES, out_dtype=F32)


def check_product(y, x, stored):
    """`stored` is the value of the checkpoint's `[G, N, K]` weights."""
    spans, expected = oracle.group_rows(SIZES, len(x)), np.zeros(y.shape)
    for rows, weight in zip(spans, stored, strict=True):
        expected[rows] = x[rows].astype(F64) @ weight.T
    assert_groups_close(y, expected, spans)


def tokens(width):
    return np.random.default_rng(1).normal(size=(20, width)).astype(BF16)


def test_fp8_scales_are_not_rounded(backend):
    def product(x, weight, scale):
        return multiply(interop.from_fp8_blocks(weight, scale), jax_sgmm.quantize(x))

    weight, scale = np.ones((3, 128, 128), E4M3), np.full((3, 1, 1), 0.75, F32)
    y = backend.run(product, np.ones((19, 128), F32), weight, scale, launches=["hopper_fp8_decode"])
    assert_equal(y, 96)


def test_fp8_blocks_take_every_scale_dtype_and_short_last_blocks(platform):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(3, 200, 144)).astype(E4M3)
    scales = [rng.uniform(0.1, 9, (3, 2, 2)).astype(dtype) for dtype in (F32, BF16, F16, E8M0)]

    def load(weight, scales):
        return [interop.from_fp8_blocks(weight, scale).dequantize() for scale in scales]

    for scale, value in zip(scales, platform.run(load, weight, scales), strict=True):
        expanded = oracle.expand(scale.astype(F32), (128, 128), weight.shape)
        assert_equal(value.mT, weight.astype(F32) * expanded)


def test_interleaved_mxfp4_gives_gate_then_up(backend):
    blocks, x = random_bytes((3, 48, 4, 16)), tokens(128)
    scales = np.random.default_rng(0).integers(120, 130, (3, 48, 4), np.uint8)

    def products(blocks, scales, x):
        halves = interop.from_mxfp4(blocks, scales, interleaved=True)
        return [multiply(w, x) for w in (interop.from_mxfp4(blocks, scales), *halves)]

    whole, gate, up = backend.run(products, blocks, scales, x, launches=["product"])
    stored = (unpacked(blocks) * 2.0 ** (scales[..., None] - 127.0)).reshape(3, 48, 128)
    check_product(whole, x, stored)
    check_product(gate, x, stored[:, 0::2])
    check_product(up, x, stored[:, 1::2])


def test_nvfp4_applies_both_scales(backend):
    rng, weight, x = np.random.default_rng(0), random_bytes((3, 24, 64)), tokens(128)
    scale, second = rng.uniform(1, 448, (3, 24, 8)).astype(E4M3), np.float32([0.3, 5, 0.007])
    y = backend.run(
        lambda x, *tensors: multiply(interop.from_nvfp4(*tensors), x), x, weight, scale, second
    )
    stored = unpacked(weight) * scale.astype(F64).repeat(16, axis=-1) * second[:, None, None]
    check_product(y, x, stored)


def test_fused_nvfp4_halves_keep_their_own_scales(backend):
    ones = np.full((3, 32, 64), 0x11 * FP4_VALUES.tolist().index(1), np.uint8)
    second = np.tile(np.float32([1, 4]).repeat(16), (3, 1))
    y = backend.run(
        lambda x, *tensors: multiply(interop.from_nvfp4(*tensors), x),
        *(np.ones((19, 128), F32), ones, np.ones((3, 32, 8), E4M3), second),
    )
    assert_equal(y[:, :16], 128)
    assert_equal(y[:, 16:], 512)


def test_tensors_may_come_as_bytes_lists_or_stacked_singletons(cpu):
    weight, scale = random_bytes((2, 3, 16)), np.full((2, 3, 2), 1.5, E4M3)
    clean = interop.from_nvfp4(weight, scale, np.float32([2, 3])).dequantize()
    for second in ([2, 3], np.float64([2, 3]), np.array([[2], [3]], BF16)):
        assert_equal(interop.from_nvfp4(weight, scale.view(np.uint8), second).dequantize(), clean)


def test_loaded_weights_are_on_the_device_with_their_contracted_axis_last(cpu):
    weights = interop.from_mxfp4(random_bytes((2, 6, 3, 16)), random_bytes((2, 6, 3)))
    assert (weights.shape, weights.data.shape) == ((2, 96, 6), (2, 6, 96))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(weights))


def test_interleaved_halves_stay_sharded(cpu):
    stored = random_bytes((2, 8, 1, 16)), np.full((2, 8, 1), 127, np.uint8)
    with jax.set_mesh(make_mesh("explicit", n=2)):
        _, up = interop.from_mxfp4(*jax.device_put(stored, jax.P(None, "n")), interleaved=True)
        assert jax.typeof(up.data).sharding.spec[1] == "n"
        assert_equal(np.asarray(up.dequantize()).mT, unpacked(stored[0])[:, 1::2, 0])


def test_a_bias_that_is_still_interleaved_is_refused(cpu):
    w_in = interop.from_mxfp4(*map(random_bytes, [(3, 64, 1, 16), (3, 64, 1)]), interleaved=True)
    with pytest.raises((TypeError, ValueError), match="b_in"):
        jax_sgmm.moe_mlp(
            tokens(32), w_in, np.ones((3, 32, 32), BF16), SIZES, b_in=np.ones((3, 64), BF16)
        )


def u8(*shape):
    return np.zeros(shape, np.uint8)


WEIGHT = np.zeros((2, 256, 128), E4M3)
ERRORS = {
    "scale must have dtype": (TypeError, lambda: interop.swizzle_scales(np.ones((2, 2), F32))),
    "scale must be": (ValueError, lambda: interop.swizzle_scales(u8(2, 2, 2))),
    "flat must have 1024": (ValueError, lambda: interop.unswizzle_scales(u8(512), 129, 4)),
    "rows must be": (TypeError, lambda: interop.unswizzle_scales(u8(512), 1.0, 4)),
    "cols must not": (ValueError, lambda: interop.unswizzle_scales(u8(0), 1, -1)),
    "weight must have": (TypeError, lambda: interop.from_fp8_blocks(WEIGHT.astype(BF16), [1.0])),
    "weight must be": (ValueError, lambda: interop.from_fp8_blocks(WEIGHT[0], [[1.0], [1.0]])),
    "weight_scale_inv": (ValueError, lambda: interop.from_fp8_blocks(WEIGHT, np.ones((2, 1, 2)))),
    "blocks must be": (ValueError, lambda: interop.from_mxfp4(u8(2, 4, 32), u8(2, 4, 2))),
    "scales must have shape": (ValueError, lambda: interop.from_mxfp4(u8(2, 4, 2, 16), u8(2, 4))),
    "even N": (
        ValueError,
        lambda: interop.from_mxfp4(u8(2, 3, 1, 16), u8(2, 3, 1), interleaved=True),
    ),
    "weight_scale must": (ValueError, lambda: interop.from_nvfp4(u8(2, 4, 16), u8(2, 4, 1), 1.0)),
    "fused halves": (
        ValueError,
        lambda: interop.from_nvfp4(u8(3, 4, 16), u8(3, 4, 2), np.ones((3, 2))),
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_argument(cpu, message):
    kind, call = ERRORS[message]
    with pytest.raises(kind, match=message):
        call()


def test_fp4_bytes_may_be_constants_of_a_jitted_function(platform):
    packed, scales = random_bytes((2, 4, 32)), np.full((2, 4, 2), 127, np.uint8)
    value = platform.run(
        lambda: interop.from_mxfp4(packed.reshape(2, 4, 2, 16), scales).dequantize()
    )
    assert_equal(value, unpacked(packed).mT)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("group", "k", "recipe"), [(32, 96, None), (64, 320, "blockwise"), (128, 256, None)]
)
def test_int4_weights_in_a_gemm_and_its_dgrad(backend, rng, group, k, recipe):
    drawn = [model_folders.int4(rng, 40, k, group) for _ in range(3)]
    packed, scale = (
        np.stack([f[name] for f, _ in drawn]) for name in ("weight_packed", "weight_scale")
    )
    weights, sizes = interop.from_int4(packed, scale), inputs.device_sizes(30, 0, 150)
    assert weights.data.dtype == "int4"
    spans, value = oracle.group_rows(sizes, 190), np.stack([value for _, value in drawn]).mT
    x, dy = (inputs.normal(rng, (190, columns), BF16) for columns in (k, 40))
    step = training.with_gradients(
        lambda w, sizes, x: jax_sgmm.ragged_dot(x, w, sizes, recipe=recipe)
    )
    actual = backend.run(step, {"x": x}, dy, weights, sizes, launches=["product"])
    expected = training.expected_dense({"x": x, "w": value}, dy, spans, recipe=recipe, frozen=True)
    training.assert_step_close(actual, expected, spans)
    with pytest.raises(ValueError, match=r"weight_scale.*32, 64 or 128"):
        interop.from_int4(packed, scale.repeat(8, axis=2))
