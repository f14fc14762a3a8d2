"""Shapes that reach each tile configuration, pipeline depth and schedule of the GEMM kernels."""

import inputs
import numpy as np
import oracle
import pytest
from checks import assert_groups_close
from gemm_cases import Output, Problem, Side, run_and_check
from inputs import device_sizes
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F32, F64

from jax_sgmm import Quantized, scaled_grouped_mm

# A pair of formats for each main loop, and the Hopper kernel that has to serve it.
VARIANTS = {
    "blockwise": (Side("blockwise"), Side("blockwise"), "hopper_fp8"),
    "blockwise_1x128": (Side("blockwise"), Side("blockwise", block=(1, 128)), "hopper_fp8"),
    "rowwise": (Side("rowwise"), Side("rowwise"), "hopper_fp8"),
    "bfloat16": (Side(None, BF16), Side(None, BF16), "hopper_16bit"),
    "mxfp8": (Side("mxfp8"), Side("mxfp8"), "product"),
    "bfloat16_mxfp4": (Side(None, BF16), Side("mxfp4"), "product"),
    "bfloat16_nvfp4": (Side(None, BF16), Side("nvfp4"), "product"),
}
DECODE_KERNELS = {
    "blockwise": "hopper_fp8_decode",
    "bfloat16_mxfp4": "hopper_fp4_decode",
    "bfloat16_nvfp4": "hopper_fp4_decode",
}
OUTPUTS = [Output(BF16, bias=True), Output(F32)]
MODEL_WIDTHS = [(192, 2880), (704, 1408), (768, 768), (1408, 192), (2880, 704)]


def assert_variant(backend, rng, variant, problems, outputs=OUTPUTS, decoding=False):
    """`problems` are `(form, sizes, length, k, n)`."""
    a, b, kernel = VARIANTS[variant]
    kernel = DECODE_KERNELS.get(variant, kernel) if decoding else kernel
    cases = [
        (Problem(form, a, b, len(sizes), *dimensions), outputs, sizes)
        for form, sizes, *dimensions in problems
    ]
    run_and_check(backend, rng, cases, [kernel])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rows", [1, 8, 63, 65])
@pytest.mark.cpu_every(5)
def test_model_widths_with_few_rows(backend, rng, variant, rows):
    problems = [("m_grouped", device_sizes(rows), rows, k, n) for k, n in MODEL_WIDTHS]
    assert_variant(backend, rng, variant, backend.sample(problems, 1, rng), OUTPUTS[:1], rows <= 32)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("form", ["m_grouped", "k_grouped"])
def test_model_widths_with_many_rows(gpu_backend, rng, variant, form):
    problems = [(form, device_sizes(300, 413), 720, k, n) for k, n in MODEL_WIDTHS]
    assert_variant(gpu_backend, rng, variant, problems, OUTPUTS[:1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_groups_that_end_at_every_slab_edge(gpu_backend, rng, variant):
    sizes = device_sizes(63, 64, 65, 0, 127, 128, 129, 191, 192, 193, 255, 256, 257, 1, 513, 1290)
    problems = [(form, sizes, 3800, 384, 392) for form in ("m_grouped", "k_grouped")]
    assert_variant(gpu_backend, rng, variant, problems)


@pytest.mark.parametrize("variant", VARIANTS)
def test_more_tiles_than_multiprocessors(gpu_backend, rng, variant):
    """Each persistent block takes several tiles, from more groups than a warp has lanes."""
    problems = [
        ("m_grouped", inputs.random_sizes(rng, 40, 11000), 11100, 128, 1280),
        ("k_grouped", inputs.random_sizes(rng, 70, 5000), 5100, 264, 520),
    ]
    assert_variant(gpu_backend, rng, variant, problems, OUTPUTS[:1])


@pytest.mark.parametrize("variant", ["blockwise", "bfloat16"])
def test_deep_tiles_among_shallow_ones(gpu_backend, rng, variant):
    """From a K of 8192 on, tiles are claimed later."""
    problems = [("k_grouped", device_sizes(8200, 3, 0, 8192), 16400, 1544, 2568)]
    assert_variant(gpu_backend, rng, variant, problems, OUTPUTS[:1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_decoding(gpu_backend, rng, variant):
    """At most 32 rows a group on average: every edge, a hot expert, and several tiles a block."""
    edges = device_sizes(1, 7, 8, 9, 0, 15, 16, 17, 24, 25, 31, 32, 33, 63, 64, 65, 200, *[0] * 4)
    problems = [("m_grouped", edges, 620, k, 392) for k in (32, 128, 1056, 2880)]
    problems.append(("m_grouped", inputs.random_sizes(rng, 150, 900), 1000, 160, 1280))
    assert_variant(gpu_backend, rng, variant, problems, decoding=True)


@pytest.mark.parametrize("rows", [24, 240], ids=["decoding", "many"])
def test_mxfp4_scales_of_any_size(backend, rng, rows):
    """Small scales take a shortcut, which a warp must leave if any of its scales is large."""
    codes = rng.integers(16, size=(1, 256, 384), dtype=np.uint8)
    exponents = rng.integers(126, 129, (1, 256, 12))
    exponents[0, 3::40, 5::3] += 3
    exponents[0, 70], exponents[0, 170] = 30, 200
    scale = exponents.astype(np.uint8)
    scale[0, 99, 7] = 255  # NaN
    w = Quantized(codes.view(E2M1), scale.view(E8M0), block=(1, 32))
    x = inputs.normal(rng, (rows, 384), BF16)
    actual = backend.run(lambda x, w: scaled_grouped_mm(x, w.mT, [rows], out_dtype=F32), x, w)
    value = codes.view(E2M1).astype(F64) * np.exp2(exponents - 127.0).repeat(32, -1)
    assert np.isnan(actual[:, 99]).all()
    columns = [np.delete(y, 99, 1).T[:, None] for y in (actual, x.astype(F64) @ value[0].T)]
    assert_groups_close(*columns)


@pytest.mark.parametrize("rows", [24, 240], ids=["decoding", "many"])
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=str)
@pytest.mark.cpu_every(3)
def test_fp8_codes_that_are_not_finite_spoil_only_their_line(backend, rng, rows, element):
    """Each stands beside the largest finite codes, in every byte of a word and with both signs."""
    first_bad = 0x7F if element == E4M3 else 0x7C
    codes = [rng.integers(first_bad - 2, first_bad, (n, 256), np.uint8) for n in (rows, 256)]
    for side in codes:
        side[np.arange(0, 16, 2), np.arange(8) * 33] = rng.integers(first_bad, 0x80, 8)
        side |= rng.integers(2, size=side.shape, dtype=np.uint8) << 7
    a = Quantized(codes[0].view(element), np.ones((rows, 2), F32), block=(1, 128))
    b = Quantized(codes[1].view(element)[None], np.ones((1, 2, 2), F32), block=(128, 128))
    actual = backend.run(lambda a, b: scaled_grouped_mm(a, b.mT, [rows], out_dtype=F32), a, b)
    rows_finite, cols_finite = (np.isfinite(c.view(element).astype(F32)).all(1) for c in codes)
    np.testing.assert_array_equal(np.isfinite(actual), rows_finite[:, None] & cols_finite)


@pytest.mark.parametrize("rows", [24, 240], ids=["decoding", "many"])
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=str)
@pytest.mark.cpu_every(3)
def test_fp8_scales_of_any_size(backend, rng, rows, element):
    """The largest scale of one operand meets the smallest of the other."""
    powers = np.exp2([-90, 6, 7, 8, 15, 16, 90, -8, -16]).astype(F32)
    a, a_value = inputs.stored(rng, (rows, 128 * len(powers)), element, (1, 128))
    b, b_value = inputs.stored(rng, (1, 256, 128 * len(powers)), element, (128, 128))
    a = Quantized(a.data, a.scale * powers, block=a.block)
    b = Quantized(b.data, b.scale / powers, block=b.block)
    actual = backend.run(lambda a, b: scaled_grouped_mm(a, b.mT, [rows], out_dtype=F32), a, b)
    assert_groups_close(actual[None], a_value @ b_value.mT)


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp4"])
@pytest.mark.parametrize(
    "backend", [pytest.param("cpu", marks=pytest.mark.cpu), "ampere"], indirect=True
)
def test_a_streamed_row_does_not_depend_on_the_size_of_its_group(backend, rng, recipe):
    """Rounding to 16 bits would hide another order of sums."""
    x = inputs.normal(rng, (32, 1024), BF16)
    w, _ = inputs.stored_weights(rng, 1, 1024, 256, recipe)
    first_row = backend.compile(
        lambda x, w, sizes: scaled_grouped_mm(x, w, sizes, out_dtype=F32)[0], x, w, device_sizes(1)
    )
    with backend.launching("mma_decode"):
        alone = first_row(x, w, device_sizes(1))
    assert alone.any()
    for size in (9, 17, 32):
        np.testing.assert_array_equal(first_row(x, w, device_sizes(size)), alone)


@pytest.mark.parametrize("variant", ["blockwise", "blockwise_1x128", "mxfp8"])
def test_scales_across_chunks_of_k(gpu_backend, rng, variant):
    sizes = device_sizes(270, 140)
    problems = [("m_grouped", sizes, 420, 128 * blocks, 256) for blocks in (3, 4, 5, 8, 9, 17)]
    assert_variant(gpu_backend, rng, variant, problems, OUTPUTS[1:])


@pytest.mark.parametrize("recipe", [*oracle.RECIPES, "int4"])
@pytest.mark.parametrize("rows", ["few", "many"])
@pytest.mark.cpu_every(2)
def test_bfloat16_tokens_against_stored_weights(backend, rng, recipe, rows):
    sizes = device_sizes(3, 0, 16, 1, 9) if rows == "few" else device_sizes(300, 0, 129)
    spans = oracle.group_rows(sizes, sizes.sum() + 3)
    x = inputs.poisoned(inputs.varied(rng, (sizes.sum() + 3, 2880), BF16), spans)
    w, value = inputs.stored_weights(rng, len(sizes), 2880, 200, recipe)
    bias = inputs.normal(rng, (len(sizes), 200), BF16)

    def products(x, w, bias, sizes):
        dtypes = (F32, BF16) if backend.on_gpu else (F32,)
        return [scaled_grouped_mm(x, w, sizes, bias=bias, out_dtype=dtype) for dtype in dtypes]

    for_few = dict.fromkeys(oracle.FP4_RECIPES, "hopper_fp4_decode")
    kernel = (
        for_few.get(recipe, "mma_decode" if recipe == "int4" else "hopper_upcast")
        if rows == "few"
        else "product"
    )
    expected, _ = oracle.dense(x, value, spans, bias=bias)
    for actual in backend.run(products, x, w, bias, sizes, launches=[kernel]):
        assert_groups_close(actual, expected, spans)
