"""The kernels of a build with SGMM_BLACKWELL, on 10.x or as stand-ins on Hopper.

In such a build, every other test that takes `backend` or `gpu_backend` runs on them too.
"""

import functools

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal, assert_groups_close, assert_within
from gemm_cases import Output, Problem, Side, run_and_check
from harness import BLACKWELL_KERNELS, GEMM_KERNELS, activated
from inputs import device_sizes
from oracle import BF16, E2M1, E4M3, F32, F64

from jax_sgmm import Quantized, moe_mlp, scaled_grouped_mm
from jax_sgmm import __main__ as self_check
from jax_sgmm._src.backends import cuda

SIZES, ROWS = device_sizes(0, 5, 0, 21, 128, 275, 0), 470
OTHER_GEMMS = set(GEMM_KERNELS) - set(BLACKWELL_KERNELS)
FORWARD = {
    "blockwise": "cutlass_mxfp8",
    "mxfp8": "cutlass_mxfp8",
    "mxfp4": "cutlass_mxfp4",
    "nvfp4": "cutlass_nvfp4",
    None: "cutlass_bf16",
}
SERVED = [
    *((None, form) for form in ("m_grouped", "k_grouped", "batched")),
    *(("mxfp8", form) for form in ("m_grouped", "k_grouped", "batched")),
    *((recipe, "m_grouped") for recipe in oracle.FP4_RECIPES),
]


@pytest.fixture
def blackwell():
    with activated("blackwell") as active:
        yield active


def side(recipe):
    return Side(recipe) if recipe else Side(None, BF16)


@pytest.mark.parametrize(("recipe", "form"), SERVED)
def test_gemms(blackwell, rng, recipe, form):
    outputs = [Output(BF16), Output(BF16, bias=True), *[Output(F32, True)] * (recipe == "mxfp8")]
    cases = [
        (Problem(form, side(recipe), side(recipe), len(sizes), ROWS, k, n), outputs, sizes)
        for sizes, k, n in ((SIZES, 416, 264), (SIZES[3:5], 128, 8), (0 * SIZES, 32, 136))
    ]
    with blackwell.launching(never=OTHER_GEMMS):
        run_and_check(blackwell, rng, cases, [FORWARD[recipe]])


@pytest.mark.parametrize(("recipe", "form"), SERVED)
def test_add_to(blackwell, rng, recipe, form):
    problem = Problem(form, side(recipe), side(recipe), len(SIZES), ROWS, 160, 264)
    a, b, bias = problem.make_inputs(rng, SIZES)
    product, added = problem.expected(a, b, bias, SIZES)
    total = inputs.normal(rng, product.shape, BF16, 16)

    def run(a, b, bias, sizes, total):
        operands = (*problem.operands(a, b, sizes), sizes if problem.ragged else None)
        return scaled_grouped_mm(*operands, bias=bias, add_to=total)

    actual = blackwell.run(run, a, b, bias, SIZES, total, launches=[FORWARD[recipe]])
    assert_within(actual, total.astype(F64) + product + added, 3e-3)
    assert_equal(actual[product + added == 0], total[product + added == 0])


@pytest.mark.parametrize("recipe", FORWARD)
@pytest.mark.parametrize("k", [288, 48])
def test_ragged_dot(blackwell, rng, recipe, k):
    """The first group of `sizes` is another device's, so dead rows lie on both sides."""
    sizes = device_sizes(30, *SIZES)
    spans = oracle.group_rows(sizes, ROWS, 1, len(SIZES))
    arrays, dy = training.dense_inputs(rng, spans, ROWS, k, 144, (BF16, BF16))
    with blackwell.launching(FORWARD[recipe], never=OTHER_GEMMS):
        actual = blackwell.run(training.ragged_dot_step(recipe), arrays, dy, sizes, np.int32(1))
    expected = training.expected_dense(arrays, dy, spans, recipe=recipe)
    training.assert_step_close(actual, expected, spans, 5e-3)


@pytest.mark.parametrize("recipe", ["mxfp8", None])
def test_more_groups_than_one_launch_takes(blackwell, rng, recipe):
    sizes = np.zeros(1030, np.int32)
    sizes[[0, 1023, 1024, 1029]] = 3, 140, 20, 1
    spans = oracle.group_rows(sizes, 34_000)
    arrays, dy = training.dense_inputs(rng, spans, 34_000, 32, 16, (BF16, BF16))
    with blackwell.launching(FORWARD[recipe], never=OTHER_GEMMS):
        actual = blackwell.run(training.ragged_dot_step(recipe), arrays, dy, sizes)
    expected = training.expected_dense(arrays, dy, spans, recipe=recipe)
    training.assert_step_close(actual, expected, spans, 5e-3)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_group_scales_beside_bfloat16(blackwell, rng, recipe):
    """CUTLASS's own epilogue applies them here, also in the build for Hopper."""
    pairs = (Side(recipe), side(None)), (side(None), Side(recipe))
    outputs = [Output(BF16, bias=True)]
    cases = [
        (Problem("m_grouped", *pair, len(SIZES), ROWS, 96, 136), outputs, SIZES) for pair in pairs
    ]
    with cuda.using_kernel("cutlass_bf16"):
        run_and_check(blackwell, rng, cases, ["cutlass_bf16"])


@pytest.mark.parametrize(
    ("recipe", "w_in"),
    [*((recipe, "joined") for recipe in FORWARD), ("mxfp8", "halves"), (None, "halves")],
)
def test_moe_layers(blackwell, rng, recipe, w_in):
    arrays, dy, ids = training.layer_inputs(rng, 170, 3, 3, 288, 160, BF16)
    ids[ids == 1] = 2
    given = training.split_halves(arrays) if w_in == "halves" else arrays
    launches = [FORWARD[recipe], *["quantize_swizzled"] * bool(recipe)]
    with blackwell.launching(*launches, never=OTHER_GEMMS):
        actual = blackwell.run(training.layer_step(recipe=recipe), given, dy, ids)
    expected = training.expected_layer(arrays, dy, ids, recipe=recipe)
    if recipe in oracle.FP4_RECIPES:
        # The oracle takes this gradient through the FP4 GEMM, and the layer through MXFP8's dgrad.
        assert_within(actual.pop("gates"), expected["gates"], 0.25)
    training.assert_step_within(training.join_halves(actual), expected, 8e-2 if recipe else 1e-2)


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_mlp_layers_with_float32_weights(blackwell, rng, recipe):
    """Without router weights, every pass over rows is the swizzling quantizer's."""
    spans = oracle.group_rows(SIZES, ROWS)
    x, dy = (inputs.poisoned(inputs.normal(rng, (ROWS, 144), BF16), spans) for _ in range(2))
    arrays = {"x": x, **training.mlp_weights(rng, len(SIZES), 144, 128)}
    layer = functools.partial(moe_mlp, recipe=recipe)
    step = training.with_gradients(lambda sizes, **arrays: layer(group_sizes=sizes, **arrays))
    with blackwell.launching("cutlass_mxfp8", "quantize_swizzled", never=OTHER_GEMMS):
        actual = blackwell.run(step, arrays, dy, SIZES)
    expected = training.expected_from(oracle.mlp(spans=spans, recipe=recipe, **arrays), dy)
    training.assert_step_within(actual, expected, training.REQUANTIZED_BOUND)


def test_stored_nvfp4_with_a_scale_for_each_row(blackwell, rng):
    """A negative scale, whose sign the tensor cores would drop, gives NaN."""
    a, a_value = inputs.stored(rng, (ROWS, 96), E2M1, (1, 16), E4M3, ())
    b, b_value = inputs.stored(rng, (len(SIZES), 136, 96), E2M1, (1, 16), E4M3, (len(SIZES), 136))
    scale = np.array(b.scale)
    scale[:, 0, 0] *= -1
    b = Quantized(b.data, scale, block=(1, 16), group_scale=b.group_scale)
    actual = blackwell.run(scaled_grouped_mm, a, b.mT, SIZES, launches=["cutlass_nvfp4"])
    spans = oracle.group_rows(SIZES, ROWS)
    assert np.isnan(actual[: SIZES.sum(), 0].astype(F32)).all()
    assert_groups_close(actual[:, 1:], oracle.dense(a_value, b_value.mT, spans)[0][:, 1:], spans)


@pytest.mark.parametrize("recipe", ["nvfp4", None])
def test_a_cuda_graph_follows_new_sizes(blackwell, rng, recipe):
    arrays, dy = training.dense_inputs(rng, [slice(0, ROWS)] * 4, ROWS, 160, 144, (BF16, BF16))
    on_device, graphs = jax.device_put((arrays, dy)), {"xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(training.ragged_dot_step(recipe), compiler_options=graphs)
    before = cuda.launch_counts()[FORWARD[recipe]]
    for total in (ROWS, 300, 0, 7) * 5:
        sizes = inputs.random_sizes(rng, 4, total)
        spans = oracle.group_rows(sizes, ROWS)
        expected = training.expected_dense(arrays, dy, spans, recipe=recipe)
        actual = jax.tree.map(np.array, step(*on_device, sizes))
        training.assert_step_close(actual, expected, spans, 5e-3)
    calls_without_a_graph = 20 if recipe else 60
    assert 0 < cuda.launch_counts()[FORWARD[recipe]] - before < calls_without_a_graph


def test_the_self_check(blackwell, monkeypatch, capsys):
    monkeypatch.setattr(self_check, "TIMED", ((256, 256), 512, 256, 256))
    with blackwell.launching(*BLACKWELL_KERNELS, "mma_upcast", "mma_16bit"):
        assert self_check._report_blackwell(blackwell.device)
    assert capsys.readouterr().out.count("TFLOPS") == len(FORWARD)
