"""Every compiled kernel variant once, on small awkward shapes: what the sanitizers are run on."""

import functools
import itertools

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import quantize_cases
import serving
import training
from checks import assert_equal, assert_groups_close, assert_within, check_each
from gemm_cases import Output, Problem, Side, run_and_check
from inputs import device_sizes
from oracle import BF16, E4M3, E5M2, F16, F32
from quantize_cases import Case
from routers import MODELS, SCORES, reference_balance

from jax_sgmm import Quantized, balance_loss, quantize, ragged_dot, route, scaled_grouped_mm
from jax_sgmm._src import ops
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.recipes import RECIPES
from jax_sgmm._src.core.specs import GemmSpec, QuantizeSpec
from jax_sgmm._src.layers.rows import Forms, Groups, dispatched
from jax_sgmm.interop import quantize_packed

# Every width of instruction and count of slabs, an empty group, two tiles in a group, dead rows.
SIZES = device_sizes(5, 0, 21, 50, 100, 275)
# initcheck does not see bulk stores, so no result here is of a width that XLA would have to slice.
ROWS, LONG_K, WIDE = 470, 1190, 264
# The same rows among so many groups take the kernels for decoding.
DECODING = device_sizes(*SIZES, 9, 0, 1, *[0] * 6)
OUTPUTS = [Output(BF16), Output(F16, bias=True), Output(F32, bias=True)]


def case(form, a, b, outputs=OUTPUTS, sizes=SIZES):
    k = LONG_K if form == "m_grouped" else WIDE
    return Problem(form, a, b, len(sizes), ROWS, k, WIDE), outputs, sizes


@pytest.mark.parametrize(
    ("left", "right"), list(itertools.product((E4M3, E5M2), repeat=2)), ids=str
)
def test_fp8_gemms(gpu_backend, rng, left, right):
    blocks, rowwise = ((Side(name, left), Side(name, right)) for name in ("blockwise", "rowwise"))
    cases = [
        case("m_grouped", *blocks),
        case("m_grouped", *blocks, sizes=DECODING),
        case("k_grouped", *blocks),
        case("m_grouped", *rowwise, [Output(BF16), Output(BF16, fast_accum=True)]),
    ]
    run_and_check(gpu_backend, rng, cases, ["hopper_fp8", "hopper_fp8_decode"])


def test_column_scales_along_a_whole_axis(gpu_backend, rng):
    cases = [case("m_grouped", Side("blockwise"), Side("blockwise", block=(1, 128)))]
    run_and_check(gpu_backend, rng, cases, ["hopper_fp8"])


@pytest.mark.parametrize("rows", [480, 4800], ids=["decoding", "training"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        (Side("blockwise"), Side("blockwise")),
        (Side(None, BF16), Side("mxfp4")),
        (Side("blockwise"), Side("mxfp4")),
    ],
    ids=repr,
)
def test_a_queue_of_tiles_that_wraps(gpu_backend, rng, a, b, rows):
    sizes = device_sizes(*[3] * 139, 40)
    problem = Problem("m_grouped", a, b, len(sizes), rows, 32, 776)
    run_and_check(gpu_backend, rng, [(problem, [Output(BF16, bias=True)], sizes)])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_gemms(gpu_backend, rng, dtype):
    plain = Side(None, dtype)
    cases = [case(form, plain, plain) for form in ("m_grouped", "k_grouped")]
    cases.append(case("n_grouped", plain, plain, [Output(F32)]))
    cases.append(case("m_grouped", plain, plain, sizes=DECODING))
    cases.append(case("n_grouped", plain, plain, [Output(F32)], DECODING))
    cases.append(case("k_grouped", Side("mxfp8"), Side("mxfp8"), OUTPUTS[:1]))
    run_and_check(gpu_backend, rng, cases, ["hopper_16bit"])


@pytest.mark.parametrize(
    "weights",
    [
        *(Side(name, element) for name in ("mxfp8", "blockwise") for element in (E4M3, E5M2)),
        *map(Side, oracle.FP4_RECIPES),
    ],
    ids=repr,
)
def test_upcast_gemms(gpu_backend, rng, weights):
    cases = [
        case("m_grouped", Side(None, BF16), weights, sizes=sizes) for sizes in (SIZES, DECODING)
    ]
    cases.append(case("m_grouped", Side(None, F16), weights, OUTPUTS[:1], DECODING))
    decode = ["hopper_fp4_decode"] if weights.recipe in oracle.FP4_RECIPES else []
    run_and_check(gpu_backend, rng, cases, ["hopper_upcast", "mma_decode", *decode])


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize(
    ("tokens", "kernel"), [(70, "hopper_mxfp4"), (190, "hopper_mxfp4_prefill")]
)
def test_layers_of_fp8_tokens_and_mxfp4_weights(gpu_backend, rng, halves, tokens, kernel):
    """The scales of `w_out` are too far apart for one window."""
    layer = serving.Layer("mxfp4", "blockwise", BF16, "swiglu", halves, bias=True)
    given, values = layer.make_inputs(rng, tokens, 3, 4, 1184, 288)
    scale = np.array(given["w_out"].scale)
    scale.view(np.uint8)[:, :, 0] -= 20
    given["w_out"] = Quantized(given["w_out"].data, scale, block=(1, 32)).mT
    values["w_out"][:, :32] *= 2.0**-20
    ids = rng.choice(np.array([-1, 0, 0, 0, 2, 3], np.int32), (tokens, 3))
    layer.check(gpu_backend.run(layer.call, given, ids, launches=[kernel]), values, ids)


@pytest.mark.parametrize("stored", ["mxfp4", "nvfp4", "int4/128", "blockwise", "rowwise", "mxfp8"])
def test_dgrad_through_stored_weights(gpu_backend, rng, stored):
    sizes = device_sizes(20, 0, 50, 90, 130)
    w, value = inputs.stored_weights(rng, len(sizes), 288, 648, stored)
    x, dy = (inputs.normal(rng, (sizes.sum(), width), BF16) for width in (288, 648))

    def dgrad(x, w, dy):
        return jax.vjp(lambda x: ragged_dot(x, w, sizes, recipe=None), x)[1](dy)[0]

    actual = gpu_backend.run(dgrad, x, w, dy, launches=["hopper_transposed"])
    weights = value[np.repeat(np.arange(len(sizes)), sizes)]
    assert_within(actual, np.einsum("mn,mkn->mk", dy.astype(np.float64), weights), 4e-3)


@pytest.mark.parametrize(("experts", "k"), [(8, 2), (72, 36), (1024, 9)])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_routers(gpu, rng, experts, k, dtype):
    logits = rng.normal(0, 2, (7, experts)).astype(dtype)
    bias = rng.normal(0, 0.3, experts).astype(F32)

    def run(logits, bias):
        return {
            name: route(logits, k, bias=bias if "DeepSeek" in name else None, **options)
            for name, (options, _) in MODELS.items()
        }

    for name, (ids, gates) in gpu.run(run, logits, bias, launches=["route"]).items():
        for token, row in enumerate(logits.astype(np.float64)):
            expected = MODELS[name][1](row, bias, k)
            assert_equal(ids[token], list(expected), name)
            assert_within(gates[token], np.array(list(expected.values())), 1e-5, name)


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "dtype"),
    [(7, 8, 2, F32), (4200, 160, 3, BF16), (70, 288, 36, F16), (21, 1024, 9, F32)],
    ids=str,
)
def test_balance_losses(gpu, rng, tokens, experts, k, dtype):
    logits = rng.normal(0, 2, (tokens, experts)).astype(dtype)
    ids = rng.integers(-1, experts + 1, (tokens, k), np.int32)
    ids[3], logits[3] = -1, np.nan

    def run(logits, ids):
        return {scoring: balance_loss(logits, ids, scoring=scoring) for scoring in SCORES}

    for scoring, loss in gpu.run(run, logits, ids, launches=["balance"]).items():
        assert loss == pytest.approx(reference_balance(logits, ids, scoring), 1e-5)


@pytest.mark.parametrize("scale_dtype", [BF16, F16, F32], ids=str)
def test_upcast_of_int4(gpu, rng, scale_dtype):
    """A row's 37 scales start at every alignment."""
    x = inputs.varied(rng, (ROWS, 37 * 32), BF16)
    for sizes, kernel in ((SIZES, "mma_upcast"), (DECODING, "mma_decode")):
        w, value = inputs.stored(
            rng, (len(sizes), WIDE, 37 * 32), oracle.INT4, (1, 32), scale_dtype
        )
        product = functools.partial(scaled_grouped_mm, out_dtype=F32)
        actual = gpu.run(product, x, w.mT, sizes, launches=[kernel])
        spans = oracle.group_rows(sizes, ROWS)
        assert_groups_close(actual, oracle.dense(x, value.mT, spans)[0], spans)


@pytest.mark.parametrize("block", [32, 64, 128])
def test_int4_with_a_bfloat16_result(gpu_backend, rng, block):
    """A row's scales fill several chunks, and their count is odd."""
    x = inputs.varied(rng, (ROWS, 33 * block), BF16)
    w, value = inputs.stored(rng, (len(SIZES), WIDE, x.shape[1]), oracle.INT4, (1, block), BF16)
    actual = gpu_backend.run(scaled_grouped_mm, x, w.mT, SIZES, launches=["hopper_upcast"])
    spans = oracle.group_rows(SIZES, ROWS)
    assert_groups_close(actual, oracle.dense(x, value.mT, spans)[0], spans)


def test_gemms_of_planes(gpu_backend, rng):
    wide, half, narrow = (Side(None, dtype) for dtype in (F32, F16, BF16))
    cases = [
        *(case(form, wide, wide, OUTPUTS[2:]) for form in ("m_grouped", "k_grouped")),
        case("k_grouped", narrow, half, OUTPUTS[:1]),
        case("m_grouped", Side("nvfp4"), wide, OUTPUTS[:1]),
        case("m_grouped", half, Side("blockwise"), OUTPUTS[:1]),
    ]
    with gpu_backend.launching(never=["portable"]):
        run_and_check(gpu_backend, rng, cases, ["hopper_16bit", "mma_upcast"])


def test_portable_gemms(gpu, rng):
    wide, half = Side(None, F32), Side(None, F16)
    cases = [
        case("m_grouped", Side("nvfp4"), wide),
        case("m_grouped", half, Side("mxfp8", E5M2), OUTPUTS[:1]),
        case("k_grouped", wide, Side("blockwise"), OUTPUTS[:1]),
    ]
    with cuda.using_kernel("portable"):
        run_and_check(gpu, rng, cases, ["portable"])


@pytest.mark.parametrize(
    "layer",
    [
        serving.Layer("blockwise", "blockwise", BF16, "swiglu"),
        serving.Layer("mxfp8", "mxfp8", F16, "geglu", halves=True),
        serving.Layer("mxfp4", None, BF16, "clamped_swiglu", bias=True),
        serving.Layer("mxfp4", None, F16, "clamped_swiglu", bias=True),
        serving.Layer("int4", "blockwise", BF16, "srelu", bias=True),
        serving.Layer(None, None, F16, "reglu", halves=True),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden"),
    [(3, 5, 1216), (10, 5, 1184), (37, 14, 1184), (37, 13, 4128)],
    ids=["gemv", "within_a_warp", "resident", "converted_first"],
)
def test_decode_calls(gpu, rng, layer, tokens, experts, hidden):
    given, values = layer.make_inputs(rng, tokens, 3, experts, hidden, 160)
    ids = rng.choice(np.array([-1, 0, 0, 0, 2, 3, 3, 4, 99], np.int32), (tokens, 3))
    layer.check(gpu.run(layer.call, given, ids, launches=["decode_layer"]), values, ids)


@pytest.mark.parametrize(
    "layer",
    [
        serving.Layer("blockwise", "blockwise", BF16, "swiglu", halves=True),
        serving.Layer("mxfp4", "blockwise", BF16, "clamped_swiglu", bias=True),
        serving.Layer("mxfp4", None, BF16, "swiglu"),
        serving.Layer("int4", None, BF16, "srelu", bias=True),
    ],
    ids=repr,
)
def test_swapped_layers(gpu_backend, rng, layer):
    given, values = layer.make_inputs(rng, 50, 3, 7, 1184, 160)
    ids = rng.choice(np.array([-1, 0, 0, 0, 0, 2, 3, 3, 99], np.int32), (50, 3))
    ids[0, 0] = 6
    actual = gpu_backend.run(layer.call, given, ids, launches=["swapped_decode_layer"])
    layer.check(actual, values, ids)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("stack", [False, True])
def test_quantizers(gpu, rng, dtype, stack):
    shape, sizes = ((2, 150, 144), None) if stack else ((ROWS, 144), SIZES)
    cases = [
        Case("blockwise", dtype=dtype),
        Case("mxfp8", dtype=dtype),
        Case("mxfp8", E5M2, fusion="gradient+dbias", activation="swiglu", dtype=dtype),
        Case("rowwise", fusion="gradient+dbias", activation="srelu", dtype=dtype),
        Case("tensorwise", activation="gelu", dtype=dtype),
        Case("rowwise", dtype=dtype),
        Case("rowwise", axes=(-1,), dtype=dtype),
        Case("rowwise", axes=(-1,), activation="swiglu", dtype=dtype),
        Case("mxfp4", activation="reglu", dtype=dtype),
        Case("nvfp4", dtype=dtype),
    ]
    data = [quantize_cases.make_inputs(rng, one, shape, sizes) for one in cases]

    def run(data, sizes):
        return [one.call(*arrays, sizes) for one, arrays in zip(cases, data, strict=True)]

    results = gpu.run(run, data, sizes, launches=["quantize"])
    outcomes = [(result, *arrays, sizes) for result, arrays in zip(results, data, strict=True)]
    check_each(cases, outcomes, lambda one, outcome: quantize_cases.check(one, *outcome))


@pytest.mark.parametrize("matrices", [3, 1])
def test_a_stack_of_more_tiles_than_run_at_once(gpu, rng, matrices):
    """Each CTA holds a tile while it measures the next. One large matrix is read twice instead."""
    cases = [Case(recipe, dtype=BF16) for recipe in ("rowwise", "tensorwise")]
    quantize_cases.run_and_check(gpu, rng, cases, (matrices, 128 * 600 // matrices, 16))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_the_packed_quantizer(gpu, rng, dtype):
    member = inputs.varied(rng, (256, 128), dtype)
    flat = np.append(member, np.full(128 * 128, np.nan, dtype))
    call = functools.partial(quantize_packed, axis=(1, 0))
    results = gpu.run(
        call, flat, device_sizes(0, 256), device_sizes(128, 128), launches=["quantize_packed"]
    )
    for (data, _), view in zip(results, (np.asarray, np.transpose), strict=True):
        expected = oracle.quantize_group(
            view(member.astype(F32)), oracle.value_format("mxfp8", None, stack=False)
        )
        assert_equal(view(data[: member.size].reshape(member.shape)), expected.data, "data")


@pytest.mark.parametrize(
    ("recipe", "dtype", "activation", "inner", "w_in"),
    [
        ("blockwise", BF16, "swiglu", 128, "joined"),
        ("blockwise", BF16, "geglu", 384, "halves"),
        ("blockwise", BF16, "srelu", 256, "joined"),
        ("blockwise", F16, "reglu", 144, "joined"),
        ("mxfp8", F32, "clamped_swiglu", 96, "halves"),
        ("mxfp8", BF16, "swiglu", 160, "joined"),
        ("rowwise", BF16, "gelu", 80, "joined"),
        ("tensorwise", BF16, "swiglu", 144, "joined"),
        (None, BF16, "swiglu", 128, "halves"),
        (None, BF16, "silu", 256, "joined"),
    ],
    ids=str,
)
def test_layers(gpu_backend, rng, recipe, dtype, activation, inner, w_in):
    gated, options = oracle.is_gated(activation), {"recipe": recipe, "activation": activation}
    arrays, dy, ids = training.layer_inputs(rng, 170, 3, 3, 272, inner, dtype, gated=gated)
    ids[ids == 1] = 2
    if recipe == "tensorwise":  # other gates would give the oracle's gradients another scale
        arrays["gates"] = np.sign(arrays["gates"])
    given = training.split_halves(arrays) if w_in == "halves" else arrays
    launches = ["sort", "quantize_gathered", "hidden_gradient", "combine"]
    actual = gpu_backend.run(training.layer_step(**options), given, dy, ids, launches=launches)
    expected = training.expected_layer(arrays, dy, ids, **options)
    training.assert_step_within(training.join_halves(actual), expected, 8e-2)


@pytest.mark.parametrize(
    ("recipe", "inner", "transposed"),
    [("blockwise", 384, False), ("blockwise", 640, False), (None, 384, False), (None, 384, True)],
)
@pytest.mark.parametrize("gpu_backend", ["hopper"], indirect=True)
def test_layers_with_fused_dact(gpu_backend, rng, recipe, inner, transposed):
    """There are more tiles than clusters, and some lie past the columns."""
    arrays, dy, ids = training.layer_inputs(rng, 420, 3, 38, 144, inner, BF16, bias=False)
    ids[ids == 1], ids[:200, 0], ids[200:260, 0] = 2, 3, 4

    def as_stored(arrays):
        return {name: x.mT if transposed and x.ndim == 3 else x for name, x in arrays.items()}

    make_step = training.two_copies_step if recipe else training.layer_step
    step = make_step(recipe=recipe, transposed=transposed)
    kernel = "hopper_fp8_dact" if recipe else "hopper_16bit_dact"
    actual = as_stored(gpu_backend.run(step, as_stored(arrays), dy, ids, launches=[kernel]))
    expected = training.expected_layer(arrays, dy, ids, recipe=recipe)
    training.assert_step_within(actual, expected, 8e-2 if recipe else 1e-2)


@pytest.mark.cpu_every(4)
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
@pytest.mark.parametrize(("choices", "width"), [(1, 136), (3, 1040)])
def test_dispatch_of_fp8_tokens(platform, rng, recipe, choices, width):
    """It equals the dispatch of their values, whose bytes may differ by a power of two."""
    x, ids = inputs.varied(rng, (170, width)), rng.integers(-1, 3, (170, choices), np.int32)
    fmt = RECIPES[recipe].forward.a

    def run(x, ids):
        routes, bounds = ops.sort_by_expert(ids, 3)
        tokens = ops.quantize_tokens(x, fmt)
        spec, results = QuantizeSpec(fmt, fmt, zero_padding=False), []
        for source in (tokens, dequantize(tokens, BF16)):
            rows = dispatched(source, Forms(spec), Groups(bounds, bounds, routes))
            live = (jnp.arange(ids.size) < bounds[-1, 1])[:, None]
            gram = ops.Gemm(ops.Mode.WGRAD, GemmSpec(F32), None)
            rowwise = jnp.where(live, dequantize(rows.rowwise, F32), 0)
            results.append((rowwise, gram(rows.columnwise, rows.columnwise, bounds)))
        return results

    of_fp8, of_values = platform.run(run, x, ids, launches=["quantize_gathered"])
    jax.tree.map(assert_equal, of_fp8, of_values)
    tokens = np.concatenate([np.nonzero(ids == expert)[0] for expert in range(3)])
    assert_within(of_fp8[0][: len(tokens)], x[tokens], 4e-2)


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp4"])
@pytest.mark.parametrize("sizes", [SIZES, DECODING], ids=["training", "decoding"])
def test_gemms_that_accumulate(gpu_backend, rng, recipe, sizes):
    x, w = (
        inputs.normal(rng, (ROWS, WIDE), BF16),
        inputs.normal(rng, (len(sizes), WIDE, WIDE), BF16),
    )
    totals = [inputs.normal(rng, (ROWS, WIDE), dtype, 16) for dtype in (BF16, F32)]

    def run(x, w, sizes, totals):
        a, b = quantize(x, recipe, sizes), quantize(w, recipe, axis=1)
        return [scaled_grouped_mm(a, b, sizes, add_to=total) for total in totals]

    product, _ = oracle.dense(x, w, oracle.group_rows(sizes, ROWS), recipe=recipe)
    for actual, total in zip(gpu_backend.run(run, x, w, sizes, totals), totals, strict=True):
        assert_within(actual, product + total.astype(F32), 3e-3)
