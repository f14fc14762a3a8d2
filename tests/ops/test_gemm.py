"""`scaled_grouped_mm` in every form and format."""

import itertools

import inputs
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_groups_close
from gemm_cases import FORMS, Output, Problem, Side, run_and_check
from inputs import device_sizes
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, F64

from jax_sgmm import Quantized, quantize, scaled_grouped_mm

MATCHED = [
    (Side(recipe, left), Side(recipe, right))
    for recipe in oracle.FP8_RECIPES
    for left, right in itertools.product((E4M3, E5M2), repeat=2)
]
MATCHED += [(Side(recipe),) * 2 for recipe in oracle.FP4_RECIPES]
MATCHED += [(Side(None, dtype),) * 2 for dtype in (BF16, F16, F32)]
MIXED = [
    (Side("blockwise", block=(1, 128)),) * 2,
    (Side("blockwise"), Side("rowwise")),
    (Side("rowwise", E5M2), Side("tensorwise")),
    (Side("tensorwise"), Side("blockwise", E5M2)),
    (Side("blockwise"), Side("mxfp4")),
    (Side("mxfp8"), Side("mxfp4")),
    (Side("mxfp8", E5M2), Side("blockwise")),
    (Side("nvfp4"), Side("mxfp8")),
    (Side("rowwise"), Side("nvfp4")),
    (Side(None, BF16), Side("blockwise")),
    (Side(None, BF16), Side("nvfp4")),
    (Side(None, F16), Side("mxfp8")),
    (Side(None, F32), Side("rowwise")),
    (Side("mxfp4"), Side(None, BF16)),
    (Side(None, BF16), Side(None, F16)),
    (Side(None, BF16), Side(None, F32)),
]
SIZES = device_sizes(37, 0, 130, 1, 100)
WIDTHS = [(256, 128), (200, 43), (43, 200), (320, 264)]


@pytest.mark.parametrize(("a", "b"), MATCHED + MIXED, ids=repr)
@pytest.mark.cpu_every(2)
def test_every_form_and_format(backend, rng, a, b):
    cases = []
    for form in backend.sample(FORMS, 1, rng):
        k, n = WIDTHS[rng.integers(len(WIDTHS))]
        groups, length = (2, 140) if form == "batched" else (len(SIZES), 300)
        outputs = [Output(dtype, bias=rng.random() < 0.5) for dtype in (BF16, F16, F32)]
        outputs.append(Output(BF16, bias=rng.random() < 0.5, fast_accum=True))
        problem = Problem(form, a, b, groups, length, k, n)
        cases.append((problem, backend.sample(outputs, 1, rng), SIZES))
    run_and_check(backend, rng, cases)


@pytest.mark.parametrize(
    ("element", "block", "scale_dtype", "group_shape"),
    [
        (E4M3, (128, 128), F32, None),
        (E4M3, (128, 128), BF16, None),
        (E5M2, (128, 128), F16, (3,)),
        (E4M3, (128, 128), E8M0, None),
        (E4M3, (1, 128), F32, (3, 200)),
        (E4M3, (1, None), F32, None),
        (E4M3, (64, 64), F32, None),
        (E4M3, (3, 50), F32, ()),
        (E4M3, (1, 32), F32, None),
        (E5M2, None, None, None),
        (E2M1, (1, 16), E4M3, (3, 200)),
        (E2M1, (1, 128), BF16, None),
    ],
    ids=str,
)
def test_stored_scales_are_used_as_given(backend, rng, element, block, scale_dtype, group_shape):
    sizes = device_sizes(70, 1, 140)
    a, a_value = inputs.stored(rng, (220, 320), E4M3, (1, 128))
    b, b_value = inputs.stored(rng, (3, 200, 320), element, block, scale_dtype, group_shape)
    actual = backend.run(
        lambda a, b, sizes: scaled_grouped_mm(a, b.mT, sizes, out_dtype=F32),
        *(a, b, sizes),
        launches=["product"],
    )
    spans = oracle.group_rows(sizes, 220)
    assert_groups_close(actual, oracle.dense(a_value, b_value.mT, spans)[0], spans)


def test_left_blocks_may_span_rows_and_groups(backend, rng):
    sizes = device_sizes(70, 1, 140)
    a, a_value = inputs.stored(rng, (220, 256), E4M3, (128, 128), group_shape=())
    b, b_value = inputs.stored_weights(rng, 3, 256, 136, "blockwise")
    actual = backend.run(lambda *args: scaled_grouped_mm(*args, out_dtype=F32), a, b, sizes)
    spans = oracle.group_rows(sizes, 220)
    assert_groups_close(actual, oracle.dense(a_value, b_value, spans)[0], spans)


def test_sizes_may_split_a_k_that_was_quantized_whole(backend, rng):
    sizes = device_sizes(70, 0, 140)
    a, a_value = inputs.stored(rng, (48, 220), E4M3, (1, 128))
    b, b_value = inputs.stored(rng, (72, 220), E5M2, (1, None))
    actual = backend.run(lambda a, b, s: scaled_grouped_mm(a, b.mT, s, out_dtype=F32), a, b, sizes)
    expected = [a_value[:, span] @ b_value[:, span].T for span in oracle.group_rows(sizes, 220)]
    assert_groups_close(actual, np.stack(expected))


@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise", "nvfp4"])
@pytest.mark.cpu_every(2)
def test_group_offset_picks_the_groups(backend, rng, recipe):
    sizes = device_sizes(30, 70, 0, 140, 9)
    x, bias = inputs.varied(rng, (260, 160), BF16), inputs.normal(rng, (2, 72), BF16)
    w, w_value = inputs.stored_weights(rng, 2, 160, 72, recipe)

    def product(x, w, bias, sizes, offset):
        tokens = quantize(x, recipe, sizes)
        return scaled_grouped_mm(tokens, w, sizes, bias=bias, group_offset=offset, out_dtype=F32)

    run = backend.compile(product, x, w, bias, sizes, np.int32(0))
    for offset in (0, 1, 3, 4, 5, -1, 2**31 - 1, -(2**31)):
        spans = oracle.group_rows(sizes, len(x), offset, 2)
        expected, _ = oracle.dense(x, w_value, spans, bias=bias, recipe=recipe, frozen=True)
        assert_groups_close(run(x, w, bias, sizes, np.int32(offset)), expected, spans)


def test_the_result_is_rounded_once_after_the_bias(backend):
    """257 is a tie in bfloat16, which rounds down unless the bias is added first."""
    a = np.zeros((8, 128), BF16)
    a[:, :2] = 256, 1
    b, bias = np.ones((1, 128, 16), BF16), np.full((1, 16), 0.25, F32)

    def products(a, b, bias):
        pairs = [(a, b), (quantize(a), quantize(b, axis=-2))]
        return [scaled_grouped_mm(*pair, [8], bias=bias) for pair in pairs]

    for result in backend.run(products, a, b, bias, launches=["product"]):
        assert result.dtype == BF16
        assert_equal(result, 258)


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "tensorwise", "mxfp8", None])
@pytest.mark.cpu_every(4)
def test_a_long_sum_of_positive_values(backend, rng, recipe):
    a, b = (rng.uniform(0.5, 1, shape).astype(BF16) for shape in [(16, 65536), (1, 65536, 16)])
    side = Side(recipe, None if recipe else BF16)

    def product(a, b):
        left, right = side.operand(a, None, -1), side.operand(b, None, -2)
        return scaled_grouped_mm(left, right, [16], out_dtype=F32)

    expected = side.seen(1, a) @ side.seen(0, b[0], stack=True)
    assert_groups_close(backend.run(product, a, b, launches=["product"])[None], expected[None])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("empty", ["groups", "length", "k", "n"])
def test_empty_dimensions(platform, rng, form, empty):
    problem = Problem(form, Side("blockwise"), Side("blockwise"), 2, 8, 32, 16)
    problem = problem._replace(**{empty: 0})
    sizes = device_sizes(3, 4)[: problem.groups]
    a, b, bias = problem.make_inputs(rng, sizes)

    def product(a, b, bias, sizes):
        operands = problem.operands(a, b, sizes)
        return scaled_grouped_mm(
            *operands, sizes if problem.ragged else None, bias=bias, out_dtype=F32
        )

    actual = platform.run(product, a, b, bias, sizes)
    if problem.groups == 0 and form in ("k_grouped", "batched"):
        assert actual.shape == (0, 32 if form == "k_grouped" else 8, 16)
    else:
        problem.assert_close(actual, np.add(*problem.expected(a, b, bias, sizes)), sizes, None)


def test_inputs_as_people_pass_them(platform, rng):
    """Eager calls on NumPy arrays, with sizes of any integer type."""
    data = inputs.integers(rng, (300, 32), E4M3)
    w = inputs.integers(rng, (3, 32, 16))
    expected, _ = oracle.dense(data.astype(F64), w, oracle.group_rows([100, 120, 70], 300))
    for convert in (list, tuple, np.int8, np.uint8, np.int64, np.uint64):
        actual = scaled_grouped_mm(Quantized(data), w, convert([100, 120, 70]), out_dtype="float32")
        assert_equal(actual, expected)
    for dtype in (np.int8, np.uint16):  # the sum does not fit in the first
        sizes = np.array([100, 120, 70], dtype)
        run = platform.run(
            lambda *a: scaled_grouped_mm(*a, out_dtype=F32), Quantized(data), w, sizes
        )
        assert_equal(run, expected)
