"""`quantize_packed` against the oracle, member by member."""

import functools

import jax
import numpy as np
import oracle
import pytest
from checks import assert_equal
from foreign import swizzled
from harness import assert_same_bits
from oracle import BF16, E4M3, E5M2, E8M0, F16, F32

from jax_sgmm.interop import quantize_packed

TILE = 128 * 128
MEMBERS = [(128, 384), (0, 256), (256, 128), (128, 0), (256, 256)]
BIG = 2**31 - 128


def values(size, dtype=BF16, seed=0):
    """Magnitudes that vary within blocks of either axis."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=size) * 2.0 ** rng.integers(-8, 4, size)).astype(dtype)


def dimensions(members, dtype=np.int32):
    return np.array(members, dtype).reshape(-1, 2).T


def expected(flat, members, axis, element=E4M3, swizzle=False):
    data, scale = np.zeros(flat.size, element), np.zeros(flat.size // 32, np.uint8).view(E8M0)
    start = 0
    for rows, cols in (member for member in members if 0 not in member):
        end, turn = start + rows * cols, (np.transpose if axis == 0 else np.asarray)
        member = turn(flat[start:end].reshape(rows, cols))
        blocks = oracle.quantize_group(member, oracle.value_format("mxfp8", element))
        data[start:end], scales = turn(blocks.data).ravel(), blocks.scale.astype(E8M0)
        scale[start // 32 : end // 32] = swizzled(scales) if swizzle else turn(scales).ravel()
        start = end
    return data, scale


def assert_pair_equal(actual, wanted):
    for part, wanted_part in zip(actual, wanted, strict=True):
        assert part.dtype == wanted_part.dtype
        assert_equal(part, wanted_part)


@pytest.mark.parametrize(
    ("axis", "dtype", "element", "swizzle", "slack"),
    [
        (-1, BF16, E4M3, False, 0),
        (0, F16, E5M2, False, TILE),
        ((1, 0), F32, E4M3, True, 2 * TILE),
        ((-2, -1), BF16, E5M2, False, 1000),
    ],
)
def test_members_equal_the_formulas(platform, axis, dtype, element, swizzle, slack):
    flat = np.concatenate([values(9 * TILE, dtype), np.full(slack, np.nan, dtype)])
    call = functools.partial(quantize_packed, axis=axis, dtype=element, swizzle=swizzle)
    results = platform.run(call, flat, *dimensions(MEMBERS), launches=["quantize_packed"])
    axes, results = (axis, results) if isinstance(axis, tuple) else ([axis], [results])
    for one, result in zip(axes, results, strict=True):
        assert_pair_equal(result, expected(flat, MEMBERS, one % 2, element, swizzle))


@pytest.mark.parametrize(("activation", "gradient"), [("gelu", False), ("silu", True)])
def test_activations_and_their_derivatives_are_fused(platform, activation, gradient):
    x, dy = values(9 * TILE), values(9 * TILE, F32, seed=1)

    def call(x, dy, rows, cols):
        flat, x = (dy, x) if gradient else (x, None)
        return quantize_packed(flat, rows, cols, axis=(1, 0), activation=activation, x=x)

    results = platform.run(call, x, dy, *dimensions(MEMBERS))
    u = (
        oracle.activation_gradient(activation, x, dy)
        if gradient
        else oracle.activate(activation, x)
    )
    for axis, result in zip((1, 0), results, strict=True):
        wanted = expected(oracle.rounded(u, BF16), MEMBERS, axis)
        for part, wanted_part in zip(result, wanted, strict=True):
            assert np.mean(part.astype(F32) != wanted_part.astype(F32)) <= 1e-3


def test_there_may_be_more_than_64_members(platform):
    members = np.random.default_rng(0).choice([0, 128, 128, 256], (100, 2)).tolist()
    flat = values(sum(rows * cols for rows, cols in members))
    call = functools.partial(quantize_packed, axis=0, swizzle=True)
    result = platform.run(call, flat, *dimensions(members))
    assert_pair_equal(result, expected(flat, members, 0, swizzle=True))


def test_a_bad_member_ends_the_list(platform):
    flat, first, last = values(6 * TILE), (128, 256), (256, 128)
    call = functools.partial(quantize_packed, axis=(1, 0))
    compiled = platform.compile(call, flat, *dimensions([first] * 3))
    illegal = [(-128, 128), (-128, -128), (128, 100), (64, 256), (0, -128), (0, 1), (-(2**31), 0)]
    overruns = [(640, 128), (BIG, BIG), (2**16, 2**16), (2**23, 2**23), (2**31 - 1, 128)]
    lists = {bad: [first] for bad in illegal + overruns}
    lists |= {(BIG, 0): [first, last], (0, BIG): [first, last], (256, 256): [first, (256, 256)]}
    for middle, kept in lists.items():
        results = compiled(flat, *dimensions([first, middle, last]))
        for axis, result in zip((1, 0), results, strict=True):
            assert_pair_equal(result, expected(flat, kept, axis))


def test_dimensions_may_be_lists_or_any_integers(cpu):
    flat = values(9 * TILE)
    clean = quantize_packed(flat, *jax.device_put(dimensions(MEMBERS)))
    for given in (
        dimensions(MEMBERS).tolist(),
        dimensions(MEMBERS, np.uint64),
        jax.device_put(dimensions(MEMBERS, np.int16)),
        jax.device_put(dimensions(MEMBERS, np.uint32)),
    ):
        assert_same_bits(quantize_packed(flat, *given), clean)
    would_wrap = quantize_packed(flat, [128, 2**32 + 128], [128, 128])
    assert_pair_equal(would_wrap, expected(flat, [(128, 128)], 1))


@pytest.mark.parametrize(("size", "members"), [(0, [(128, 128)]), (TILE, []), (96, [(128, 128)])])
def test_without_a_member_that_fits_all_bytes_are_zero(platform, size, members):
    result = platform.run(quantize_packed, values(size), *dimensions(members))
    assert_pair_equal(result, expected(values(size), [], 1))


def test_vmap_equals_a_loop(platform):
    flats, rows, cols = values((2, 3 * TILE)), np.int32([[128, 256], [384, 0]]), [128, 128]
    batch = platform.run(jax.vmap(lambda flat, r: quantize_packed(flat, r, cols)), flats, rows)
    for flat, heights, *result in zip(flats, rows, *batch, strict=True):
        assert_pair_equal(result, expected(flat, list(zip(heights, cols, strict=True)), 1))


@pytest.mark.parametrize(
    ("kind", "message", "changes"),
    [
        (ValueError, "flat must have one axis", {"flat": np.ones((128, 128), F32)}),
        (TypeError, "flat must have dtype", {"flat": np.ones(TILE, np.int32)}),
        (TypeError, "rows must hold integers", {"rows": [128.0]}),
        (ValueError, "rows must be", {"rows": 128}),
        (ValueError, "cols must have shape", {"cols": [128, 128]}),
        (ValueError, "axis must be", {"axis": 2}),
        (ValueError, "'swiglu' is gated", {"activation": "swiglu"}),
        (ValueError, "without activation", {"x": np.ones(TILE, F32)}),
        (ValueError, "x must have shape", {"x": np.ones(32, F32), "activation": "relu"}),
        (TypeError, "dtype must be", {"dtype": BF16}),
    ],
)
def test_errors_name_the_argument(cpu, kind, message, changes):
    with pytest.raises(kind, match=message):
        quantize_packed(**{"flat": np.ones(TILE, F32), "rows": [128], "cols": [128]} | changes)
