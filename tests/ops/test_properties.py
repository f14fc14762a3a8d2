"""Seeded random problems against the oracle. `--stress` makes over 2,000 draws on each backend.

A program is compiled for a drawn shape and format, then called with many drawn sizes and values.
"""

import gemm_cases
import inputs
import numpy as np
import oracle
import pytest
import quantize_cases
import serving
import training
import tuning
from checks import assert_equal
from gemm_cases import Output, Problem, Side
from oracle import BF16, E4M3, E5M2, F16, F32, RECIPES

from jax_sgmm import moe_mlp, quantize, scaled_grouped_mm

PROGRAMS, QUICK_PROGRAMS = 20, 2
DRAWS, QUICK_DRAWS = 36, 6
DTYPES = (BF16, F16, F32)
INT32 = np.iinfo(np.int32)


def pytest_generate_tests(metafunc):
    if "program" in metafunc.fixturenames:
        stress = metafunc.config.getoption("--stress")
        metafunc.parametrize("program", range(PROGRAMS if stress else QUICK_PROGRAMS))


@pytest.fixture
def draws(stress):
    return range(DRAWS if stress else QUICK_DRAWS)


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_length(rng, smallest=1):
    """Often at or next to a multiple of some tile's edge."""
    if rng.random() < 0.3:
        return int(rng.integers(smallest, 270))
    edge = pick(rng, (16, 32, 64, 128))
    return max(smallest, edge * int(rng.integers(1, 256 // edge + 1)) + pick(rng, (0, 0, -1, 1, 8)))


def draw_sizes(rng, groups, rows):
    """Sizes that fill all or part of the rows. One draw in four has a hostile entry or two."""
    sizes = inputs.random_sizes(rng, groups, pick(rng, (rows, rng.integers(rows + 1))))
    if rng.random() < 0.25:
        hostile = (-1, -rows, INT32.min, rows, rows + 1, INT32.max)
        sizes[rng.integers(groups, size=2)] = rng.choice(hostile, 2)
    return sizes


def draw_offset(rng, groups):
    return np.int32(pick(rng, (INT32.min, INT32.max, *range(-2, groups + 1), *range(groups))))


def draw_side(rng):
    recipe = pick(rng, (*RECIPES, "blockwise", None))
    if recipe is None:
        return Side(None, pick(rng, DTYPES))
    return Side(recipe, pick(rng, (E4M3, E5M2)) if recipe in oracle.FP8_RECIPES else None)


def test_quantizers(platform, rng, program, draws):
    case = quantize_cases.Case(
        *pick(rng, quantize_cases.FORMATS),
        pick(rng, quantize_cases.AXES),
        pick(rng, quantize_cases.FUSIONS),
        pick(rng, (None, pick(rng, oracle.ACTIVATIONS))),
        pick(rng, DTYPES),
    )
    shape, groups = (draw_length(rng) + draw_length(rng), draw_length(rng)), rng.integers(1, 9)

    def draw():
        sizes = draw_sizes(rng, groups, shape[0])
        return *quantize_cases.make_inputs(rng, case, shape, sizes), sizes

    run = platform.compile(case.call, *draw())
    with platform.launching("quantize"):
        for args in (draw() for _ in draws):
            print(case, shape, args[-1])
            quantize_cases.check(case, run(*args), *args)


def test_products(backend, rng, program, draws):
    a = draw_side(rng)
    form, b = pick(rng, gemm_cases.FORMS[:3]), pick(rng, (a, a, draw_side(rng)))
    length, k, n = draw_length(rng) + draw_length(rng), draw_length(rng, 8), draw_length(rng, 16)
    assert_draws(backend, rng, draws, Problem(form, a, b, int(rng.integers(1, 7)), length, k, n))


def test_decoding_products(backend, rng, program, draws):
    a, b = Side(pick(rng, ("blockwise", "rowwise", "mxfp8"))), Side(pick(rng, RECIPES))
    plain = Side(None, pick(rng, (BF16, F16)))
    formats = [
        (Side("blockwise"),) * 2,
        (plain, b),
        (plain, plain),
        (a, a),
        (plain, draw_side(rng)),
    ]
    length, k, n = draw_length(rng), 5 * draw_length(rng, 8), draw_length(rng, 16)
    groups = length // 32 + int(rng.integers(1, 4))
    assert_draws(
        backend, rng, draws, Problem("m_grouped", *formats[program % 5], groups, length, k, n)
    )


def assert_draws(backend, rng, draws, problem):
    outputs = [Output(pick(rng, DTYPES), bias=rng.random() < 0.5)]

    def draw():
        sizes = draw_sizes(rng, problem.groups, problem.length)
        return *problem.make_inputs(rng, sizes), sizes

    run = backend.compile(lambda *args: gemm_cases.call(problem, outputs, *args), *draw())
    with backend.launching("product"):
        for args in (draw() for _ in draws):
            print(problem, args[-1])
            gemm_cases.check(problem, outputs, run(*args), *args)


def test_training_steps(backend, rng, program, draws):
    recipe, layer = pick(rng, (*RECIPES, "blockwise", "blockwise", None)), rng.random() < 0.5
    rows, k, n = draw_length(rng) + draw_length(rng), draw_length(rng, 16), draw_length(rng, 16)
    weights, dtypes = int(rng.integers(1, 5)), (pick(rng, DTYPES),) * 2
    groups = weights + int(rng.integers(3))

    def draw():
        sizes, offset = draw_sizes(rng, groups, rows), draw_offset(rng, groups)
        spans = oracle.group_rows(sizes, rows, offset, weights)
        return spans, (*training.dense_inputs(rng, spans, rows, k, n, dtypes, layer), sizes, offset)

    step = training.dense_step if layer else training.ragged_dot_step
    run = backend.compile(step(recipe), *draw()[1])
    with backend.launching("product"):
        for spans, args in (draw() for _ in draws):
            print(recipe, (rows, k, n), dtypes, *args[2:])
            expected = training.expected_dense(*args[:2], spans, recipe=recipe)
            training.assert_step_close(run(*args), expected, spans)


def draw_ids(rng, shape, experts):
    """Uneven routing, in which any share of the choices may name no expert."""
    sizes = inputs.random_sizes(rng, experts, pick(rng, (1, 1, rng.random())) * np.prod(shape))
    ids = rng.choice(np.array([INT32.min, -1, experts, INT32.max], np.int32), np.prod(shape))
    ids[: sizes.sum()] = np.repeat(np.arange(experts), sizes)
    return rng.permutation(ids).reshape(shape)


def test_layers(backend, rng, program, draws):
    recipe = pick(rng, (*oracle.FP8_RECIPES, "blockwise", None))
    dtype = pick(rng, (BF16, *DTYPES))
    options = {"recipe": recipe, "activation": pick(rng, ("swiglu", "geglu", "silu", "qgelu"))}
    tokens, choices, experts = draw_length(rng, 32), *map(int, rng.integers(1, 6, 2))
    widths = draw_length(rng, 64), pick(rng, (128, 256, 384, draw_length(rng, 64)))
    gated, bias = oracle.is_gated(options["activation"]), rng.random() < 0.5
    arrays, dy, ids = training.layer_inputs(
        rng, tokens, choices, experts, *widths, dtype, gated=gated, bias=bias
    )
    given = training.split_halves(arrays) if gated and rng.random() < 0.5 else arrays
    if recipe == "tensorwise":  # other gates, or halves, would have other scales than the oracle's
        given = arrays = arrays | {"gates": np.sign(arrays["gates"])}
    run = backend.compile(training.layer_step(**options), given, dy, ids)
    with backend.launching("sort", "product", "combine"):
        for ids in (draw_ids(rng, (tokens, choices), experts) for _ in draws):
            print(options, dtype, (tokens, choices, experts, *widths), (ids == 0).sum())
            actual = training.join_halves(run(given, dy, ids))
            expected = training.expected_layer(arrays, dy, ids, **options)
            # A gate's gradient is a dot product, whose error does not shrink when its terms cancel.
            typical = np.sqrt(widths[0] * np.count_nonzero(expected["gates"]))
            error = np.linalg.norm(actual.pop("gates") - expected["gates"])
            assert error <= (0.2 if recipe else 2e-2) * typical
            training.assert_step_within(actual, expected, 6e-2 if recipe else 1e-2)


def check_served(platform, rng, draws, layer, kernel, tokens, choices, experts, widths):
    given, values = layer.make_inputs(rng, tokens, choices, experts, *widths)
    run = platform.compile(layer.call, given, draw_ids(rng, (tokens, choices), experts))
    with platform.launching(kernel):
        for ids in (draw_ids(rng, (tokens, choices), experts) for _ in draws):
            print(layer, (tokens, choices, experts, *widths), (ids == 0).sum())
            layer.check(run(given, ids), values, ids)


def test_served_layers(platform, rng, program, draws):
    stored = pick(rng, (None, "int4", *RECIPES))
    recipe = stored and pick(rng, (None, "blockwise", "mxfp8"))
    activation, dtype = pick(rng, ("swiglu", "geglu", "silu")), pick(rng, (BF16, F16))
    tokens, choices = int(rng.integers(1, 40)), int(rng.integers(1, 6))
    experts = tokens * choices // 9 + int(rng.integers(1, 9))
    widths = 32 * int(rng.integers(1, 24)), 32 * int(rng.integers(1, 12))
    layer = serving.Layer(stored, recipe, dtype, activation, *rng.random(2) < 0.5)
    check_served(platform, rng, draws, layer, "decode_layer", tokens, choices, experts, widths)


@pytest.mark.parametrize("gpu_backend", ["hopper"], indirect=True)
def test_layers_on_very_few_choices(gpu_backend, rng, program, draws):
    stored = pick(rng, ("int4", "int4/128", *RECIPES))
    recipe, dtype = pick(rng, (None, "blockwise", "mxfp8")), pick(rng, (BF16, F16))
    choices, experts = int(rng.integers(1, 11)), int(rng.integers(3, 9))
    tokens = int(rng.integers(1, 24 // choices + 1))
    unit = 64 if stored in ("int4", "nvfp4") else 32  # the GEMV takes their scales in whole words
    widths = [unit * int(rng.integers(1, longest // unit + 1)) for longest in (2560, 1024)]
    activation = pick(rng, ("swiglu", "gelu"))
    layer = serving.Layer(stored, recipe, dtype, activation, *rng.random(2) < 0.5)
    sizes = tokens, choices, experts, widths
    check_served(gpu_backend, rng, draws, layer, "gemv_decode_layer", *sizes)


def test_layers_that_hopper_swaps(gpu, rng, program, draws):
    stored = pick(rng, ("mxfp4", "mxfp4", "blockwise", "int4", "int4/128"))
    recipes = {"mxfp4": ("blockwise", None), "blockwise": ("blockwise",)}
    recipe = pick(rng, recipes.get(stored, (None,)))
    tokens, choices = int(rng.integers(64, 200)), int(rng.integers(1, 5))
    experts = tokens * choices // pick(rng, (4, 30, 150)) + 1
    widths = 32 * int(rng.integers(1, 40)), 32 * int(rng.integers(1, 12))
    layer = serving.Layer(stored, recipe, BF16, pick(rng, ("swiglu", "gelu")), *rng.random(2) < 0.5)
    check_served(gpu, rng, draws, layer, "product", tokens, choices, experts, widths)


def test_steps_on_frozen_experts(gpu_backend, rng, program, draws):
    stored = pick(rng, ("blockwise", "blockwise", "mxfp4", "mxfp4", "nvfp4", "int4", "rowwise"))
    recipe, rank = (
        pick(rng, ("blockwise", "blockwise", None)),
        pick(rng, (0, 16, int(rng.integers(3, 140)))),
    )
    activation = pick(rng, ("swiglu", "swiglu", "gelu"))
    step = tuning.Step(
        stored, recipe, rank, activation == "swiglu" and rng.random() < 0.4, activation
    )
    tokens, choices = int(rng.integers(100, 400)), int(rng.integers(1, 5))
    experts = tokens * choices // pick(rng, (40, 150, 400)) + 1
    widths = 32 * int(rng.integers(2, 30)), pick(rng, (128, 384, 32 * int(rng.integers(2, 12))))
    trained, frozen, dy, values = step.make_inputs(rng, tokens, choices, experts, *widths)
    run = gpu_backend.compile(step.call, trained, frozen, dy, np.zeros((tokens, choices), np.int32))
    with gpu_backend.launching("product"):
        for ids in (draw_ids(rng, (tokens, choices), experts) for _ in draws):
            print(step, (tokens, choices, experts, *widths), (ids == 0).sum())
            step.check(run(trained, frozen, dy, ids), values, dy, ids)


def test_mlp_results_ignore_dead_rows_and_other_groups(backend, rng, draws):
    """The first expert's results keep their bits, whatever the rest of the buffer holds."""
    weights = training.mlp_weights(rng, 4, 136, 72, BF16)
    x, dy = (inputs.normal(rng, (400, 136), BF16) for _ in range(2))
    step = training.with_gradients(lambda sizes, **arrays: moe_mlp(group_sizes=sizes, **arrays))
    run = backend.compile(step, {"x": x, **weights}, dy, np.zeros(4, np.int32))

    def first_expert(sizes):
        spans = oracle.group_rows(sizes, 400)
        results = run(
            {"x": inputs.poisoned(x, spans), **weights}, inputs.poisoned(dy, spans), sizes
        )
        for name, value in results.items():
            assert np.isfinite(value.astype(F32)).all(), (name, sizes)
        return {name: value[: 70 if name in ("x", "y") else 1] for name, value in results.items()}

    alone = first_expert(inputs.device_sizes(70, 0, 0, 0))
    for _ in draws:
        for name, value in first_expert(inputs.device_sizes(70, *draw_sizes(rng, 3, 330))).items():
            assert_equal(value, alone[name], name)


@pytest.mark.parametrize("recipe", ["blockwise", "nvfp4"])
def test_mismatched_sizes_stay_inside_their_buffers(backend, rng, recipe, draws):
    """A group of other rows gives NaN, and no value may come from the dirtied memory around."""
    x, w = inputs.normal(rng, (300, 136), BF16), inputs.normal(rng, (4, 136, 72), BF16)

    def products(x, w, made_with, used_with):
        rows, columns = quantize(x, recipe, made_with, axis=(1, 0))
        y = scaled_grouped_mm(rows, quantize(w, recipe, axis=-2), used_with)
        return y, scaled_grouped_mm(columns.mT, columns, used_with)

    run = backend.compile(products, x, w, *np.zeros((2, 4), np.int32))
    for _ in draws:
        sizes = draw_sizes(rng, 4, 300), draw_sizes(rng, 4, 300)
        y, dw = (result.astype(F32) for result in run(x, w, *sizes))
        assert np.isfinite(y).all()
        for own, used, product in zip(*(oracle.group_rows(s, 300) for s in sizes), dw, strict=True):
            assert np.isfinite(product).all() if own == used else not np.nan_to_num(product).any()
