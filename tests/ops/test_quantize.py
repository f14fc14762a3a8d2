"""`quantize` and `quantize_grad` against the formulas."""

import dataclasses
import itertools

import gfloat
import gfloat.formats
import inputs
import numpy as np
import oracle
import pytest
import quantize_cases
from checks import assert_equal, assert_within
from harness import assert_same_bits
from inputs import device_sizes
from oracle import BF16, E2M1, E4M3, E5M2, F16, F32, F64, RECIPES
from quantize_cases import AXES, FORMATS, FUSIONS, Case, run_and_check

from jax_sgmm import quantize, quantize_grad

# The rows, or a stack's leading dimensions, and the group sizes.
LAYOUTS = {
    "uneven": ((300,), device_sizes(37, 0, 130, 1, 100)),
    "aligned": ((256,), device_sizes(128, 0, 128)),
    "tiny_groups": ((70,), device_sizes(0, 1, 2, 0, 31, 33, 1, 0)),
    "matrix": ((161,), None),
    "stack": ((2, 150), None),
}
WIDTHS = (43, 100, 200, 256)  # of the activation's result, so also of each gated half
SHAPES = list(itertools.product(LAYOUTS, WIDTHS))
BATCHES = 2
MATRIX = [
    Case(*form, *rest)
    for form, *rest in itertools.product(
        FORMATS, AXES, FUSIONS, (None, *oracle.ACTIVATIONS), (BF16, F16, F32)
    )
]


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.parametrize(("layout", "width"), SHAPES)
@pytest.mark.cpu_every(3)
def test_every_combination_of_options(platform, rng, layout, width, batch):
    """The combinations are shuffled and dealt out among the shapes."""
    hand = SHAPES.index((layout, width)) * BATCHES + batch
    dealt = np.random.default_rng(0).permutation(len(MATRIX))[hand :: len(SHAPES) * BATCHES]
    cases = platform.sample([MATRIX[index] for index in dealt], 1, rng)
    leading, sizes = LAYOUTS[layout]
    run_and_check(platform, rng, cases, (*leading, width), sizes)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layout", ["uneven", "matrix", "stack"])
def test_plain_casts_are_exact(platform, rng, layout, recipe):
    leading, sizes = LAYOUTS[layout]
    cases = [Case(recipe, axes=(-2, -1), dtype=dtype) for dtype in (BF16, F16, F32)]
    as_users_run_it = dataclasses.replace(platform, optimized=True)
    run_and_check(as_users_run_it, rng, platform.sample(cases, 1, rng), (*leading, 272), sizes)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((1, 1), (1,)),
        ((40, 2900), (11, 25)),
        ((2700, 24), (2300, 0, 390)),
        ((900, 136), tuple(np.arange(70) % 23)),
        ((200, 64), (0, 0)),
    ],
    ids=["one_element", "wide", "tall", "many_groups", "all_dead"],
)
def test_extreme_shapes(platform, rng, shape, sizes):
    cases = [Case(recipe, dtype=BF16) for recipe in RECIPES]
    cases += [Case(r, None, (-1, -2), "gradient+dbias", "swiglu", BF16) for r in oracle.FP8_RECIPES]
    run_and_check(platform, rng, platform.sample(cases, 1, rng), shape, device_sizes(*sizes))


@pytest.mark.parametrize(("shape", "block"), [((150, 300), (128, 128)), ((2, 150, 300), (1, 128))])
def test_block_overrides_the_default(platform, rng, shape, block):
    x = inputs.varied(rng, shape, BF16, octaves=6)
    results = platform.run(lambda x: quantize(x, axis=(-1, -2), block=block), x)
    form = oracle.Format("blockwise", E4M3, block)
    for result, values in zip(results, (x, x.mT), strict=True):
        expected = [oracle.quantize_group(m, form) for m in values.reshape(-1, *values.shape[-2:])]
        assert result.block == block
        assert_equal(result.data.ravel(), np.ravel([group.data for group in expected]))
        assert_equal(result.scale.ravel(), np.ravel([group.scale for group in expected]))


def test_default_elements(platform, rng):
    cases = [Case(r, None, (-1,), fusion) for r in RECIPES for fusion in ("value", "gradient")]
    run_and_check(platform, rng, cases, (8, 32))


def test_documented_check_values(platform):
    x = np.zeros((4, 32), F32)
    x[:3, 5] = 448, 450, 1
    result = platform.run(lambda x: quantize(x, "mxfp8"), x, launches=["quantize"])
    assert_equal(result.scale.view(np.uint8)[:, 0], [127, 128, 119, 0])
    assert_equal(result.data[:, 5], [448, 224, 256, 0])


@pytest.mark.parametrize(
    ("recipe", "element", "reference"),
    [
        ("mxfp8", E4M3, gfloat.formats.format_info_ocp_e4m3),
        ("mxfp8", E5M2, gfloat.formats.format_info_ocp_e5m2),
        ("mxfp4", E2M1, gfloat.formats.format_info_ocp_e2m1),
    ],
    ids=["e4m3", "e5m2", "e2m1"],
)
def test_casts_of_every_finite_bfloat16(platform, recipe, element, reference):
    """Each value shares a block with the largest element, so its scale is 1 if it is in range."""
    values = np.arange(2**16, dtype=np.uint16).view(BF16)
    values = values[np.isfinite(values.astype(F32))]
    x = np.zeros((len(values), 32), BF16)
    x[:, 0], x[np.arange(len(x)), 1 + np.arange(len(x)) % 31] = reference.max, values
    dtype = None if element == E2M1 else element

    def both_axes(x, transposed):
        return quantize(x, recipe, dtype=dtype), quantize(transposed, recipe, axis=0, dtype=dtype)

    for result in platform.run(both_axes, x, np.ascontiguousarray(x.T), launches=["quantize"]):
        scale = result.scale.astype(F64)
        assert_equal(scale[np.abs(values.astype(F64)) <= reference.max], 1)
        assert_equal(scale, oracle.scales(x, oracle.value_format(recipe, dtype))[0])
        expected = gfloat.round_ndarray(
            reference, x[:, 1:].astype(F64).sum(1) / scale[:, 0], sat=True
        )
        assert_equal(result.data[:, 1:].astype(F64).sum(axis=1), expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_edges_of_the_range(platform, rng, recipe):
    """One program sees huge, small, zero, tiny and non-finite blocks."""
    sizes, case = device_sizes(40, 140, 20), Case(recipe)
    spans, form = oracle.group_rows(sizes, 210), case.format(stack=False)
    x = inputs.normal(rng, (210, 160))
    run = platform.compile(lambda x, sizes: case.call(x, None, sizes), x, sizes)

    def groups(x):
        results = zip(case.axes, run(x, sizes)[0], strict=True)
        return [quantize_cases.split_groups(one, axis, spans, form) for axis, one in results]

    for factor in (2.0**125, 2.0**-95, 0.0):
        scaled = x * np.float32(factor)
        quantize_cases.check(case, run(scaled, sizes), scaled, None, sizes)

    tiny = np.full_like(x, 1e-36)
    tiny[50, 7] = 9e-40
    for group in itertools.chain(*groups(tiny)):
        assert ((group.value >= 0) & (group.value <= 2e-36)).all()

    for garbage in (np.nan, np.inf, -np.inf):
        spoiled = x.copy()
        spoiled[175, 150] = garbage
        for transposed, actual in enumerate(groups(spoiled)):
            for span, group in zip(spans, actual, strict=True):
                values = spoiled[span].T if transposed else spoiled[span]
                assert_equal(group.value, oracle.quantize_group(values, form).value)


@pytest.mark.parametrize("activation", [*oracle.ACTIVATIONS, oracle.Clamp(3.0, 1.25, 0.5)], ids=str)
def test_activations_at_special_points(platform, activation):
    """Zero, the clamp's limits and huge inputs. A one-row `dbias` is the unrounded gradient."""
    huge = 1e18 if activation in ("srelu", "sreglu") else 1e37
    points = np.array([0, 0.5, 3, 3.5, 7, 7.5, 20, 100, 1e4, 1e13, huge], F32)
    points = np.concatenate([points, -points])
    if oracle.is_gated(activation):
        p, q = np.meshgrid(points, np.array([0.5, -3, 3, 3.5, -7, 7, 7.5, -7.5], F32))
        points = np.concatenate([p.ravel(), q.ravel()])
    x = points[None]
    expected = oracle.activate(activation, x)
    dy = np.full(expected.shape, 0.75, F32)
    forward = Case("rowwise", axes=(-2,), activation=activation)
    backward = Case("blockwise", None, (-1,), "gradient+dbias", activation)

    def run(x, dy):
        return forward.call(x, dy, None)[0][0], backward.call(x, dy, None)[1]

    columns, gradient = platform.run(run, x, dy, launches=["quantize"])
    value = columns.data.astype(F64) * columns.scale  # each column is a block of one element
    np.testing.assert_allclose(value.T, expected, rtol=5e-5, atol=1e-30)
    exact = oracle.activation_gradient(activation, x, dy)
    np.testing.assert_allclose(gradient, exact, rtol=5e-5, atol=1e-30)


def test_an_activation_that_overflows_its_dtype_gives_a_nan_scale(platform):
    x = np.ones((3, 128), F16)
    x[1, 9], x[2, 9] = 300, -np.inf
    result = platform.run(lambda x: quantize(x, activation="srelu"), x, launches=["quantize"])
    assert_equal(np.isnan(result.scale[:, 0]), [False, True, False])


def test_gradient_is_rounded_to_the_dtype_of_x(platform, rng):
    case = Case("mxfp8", None, (-1, -2), "gradient+dbias", "geglu", BF16)
    sizes = device_sizes(70, 90)
    x, dy = quantize_cases.make_inputs(rng, case, (170, 72), sizes)
    dy = dy.astype(F32) * np.float32(1.001)
    quantize_cases.check(case, platform.run(case.call, x, dy, sizes), x, dy, sizes)


def test_dbias_is_bitwise_repeatable(platform, rng):
    sizes = device_sizes(3000, 0, 1, 2500)
    x, dy = (inputs.varied(rng, (5600, 200), BF16) for _ in range(2))

    def dbias(x, dy, sizes):
        return quantize_grad(dy, "blockwise", sizes, axis=(1, 0), activation="gelu", x=x)[1]

    run = platform.compile(dbias, x, dy, sizes)
    first = run(x, dy, sizes)
    exact = oracle.activation_gradient("gelu", x, dy)
    expected = np.stack([exact[span].sum(axis=0) for span in oracle.group_rows(sizes, len(x))])
    assert_within(first, expected, 1e-5)
    for _ in range(5):
        assert_same_bits(run(x, dy, sizes), first)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.cpu_every(2)
def test_dequantize_undoes_the_private_layout(platform, rng, recipe):
    sizes = device_sizes(37, 0, 130, 1)
    spans = oracle.group_rows(sizes, 180)
    x = inputs.poisoned(inputs.varied(rng, (180, 43), BF16), spans)

    def values(x, sizes):
        columns, rows = quantize(x, recipe, sizes, axis=(0, 1))
        return columns.mT.dequantize().T, rows.dequantize()

    for axis, actual in enumerate(platform.run(values, x, sizes)):
        expected = np.zeros(x.shape)
        for span in spans:
            expected[span] = oracle.seen_along(axis, x[span], oracle.value_format(recipe))
        np.testing.assert_allclose(actual, expected, rtol=3e-7)


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "nvfp4"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((0, 32), (0, 0)), ((5, 0), (2, 3)), ((5, 32), ()), ((0, 4, 32), None), ((2, 0, 32), None)],
)
@pytest.mark.cpu_every(2)
def test_empty_dimensions(platform, recipe, shape, sizes):
    def run(dy, sizes):
        results, dbias = quantize_grad(dy, recipe, sizes, axis=(-1, -2))
        results += quantize(dy, recipe, sizes, axis=(-1, -2))
        return [result.dequantize() for result in results], dbias

    on_device = None if sizes is None else device_sizes(*sizes)
    values, dbias = platform.run(run, np.ones(shape, F32), on_device)
    for value in values:
        assert_equal(value, np.zeros(shape))
    assert_equal(dbias, np.zeros((shape[0] if sizes is None else len(sizes), shape[-1])))
