"""Weights that are stored `[G, N, K]`, beside the same call on their `.mT`."""

import functools
import itertools
import math
import pickle
import re

import inputs
import jax
import numpy as np
import pytest
import training
from harness import assert_same_bits, to_host
from jax.sharding import PartitionSpec as P
from layouts import WAYS, specs_of
from oracle import BF16, F32, RECIPES
from sharded import assert_trees_close, make_mesh, run_sharded, shardings
from training import split_halves, with_gradients

from jax_sgmm import (
    Parallel,
    Recipe,
    grouped_dense,
    moe_layer,
    moe_mlp,
    quantize,
    quantize_weights,
    ragged_dot,
)

SIZES = inputs.device_sizes(70, 0, 130)
ROWS, GROUPS = 210, len(SIZES)
WEIGHTS = {"w", "w_in", "w_out"}
MIXED = [Recipe("blockwise", dgrad=None), Recipe(None, dgrad="rowwise", wgrad="tensorwise")]


def swapped(arrays):
    """The arrays by name, with the `.mT` of each weight or weight's gradient."""

    def swap(w):
        return tuple(map(swap, w)) if isinstance(w, tuple) else w.mT

    return arrays | {name: swap(arrays[name]) for name in arrays.keys() & WEIGHTS}


def assert_acts_as_mT(backend, function, arrays, dy, *rest, bound=1e-5):
    """`function(*rest, **arrays, transposed=...)` has one result and one set of gradients."""

    def step(transposed):
        return with_gradients(functools.partial(function, transposed=transposed))

    actual = backend.run(step(True), swapped(arrays), dy, *rest)
    assert_trees_close(swapped(actual), backend.run(step(False), arrays, dy, *rest), bound)


def dense_inputs(rng, k=160, n=72, bias=False):
    spans = [slice(0, 70), slice(70, 70), slice(70, 200)]
    return training.dense_inputs(rng, spans, ROWS, k, n, bias=bias)


def product(sizes, *, x, w, **options):
    return ragged_dot(x, w, sizes, **options)


def dense(sizes, **arguments):
    return grouped_dense(group_sizes=sizes, **arguments)


def mlp(sizes, *, prepared=False, **arguments):
    if prepared:
        options = {name: arguments[name] for name in ("recipe", "transposed")}
        arguments["w_quantized"] = [
            quantize_weights(arguments[name], **options) for name in ("w_in", "w_out")
        ]
    return moe_mlp(group_sizes=sizes, **arguments)


def layer(ids, **arguments):
    return moe_layer(expert_ids=ids, **arguments)


@pytest.mark.cpu_every(4)
@pytest.mark.parametrize("recipe", dict.fromkeys(["mxfp4", *RECIPES, *MIXED]))
def test_quantize_weights_gives_the_same_bits(platform, rng, recipe):
    halves = tuple(inputs.varied(rng, (2, 160, 72)) for _ in range(2))

    def both(halves, stored):
        return quantize_weights(stored, recipe, transposed=True), quantize_weights(halves, recipe)

    assert_same_bits(*platform.run(both, halves, tuple(half.mT for half in halves)))


@pytest.mark.cpu_every(9)
@pytest.mark.parametrize("function", [product, dense])
@pytest.mark.parametrize("recipe", dict.fromkeys(["tensorwise", *RECIPES, None, *MIXED]))
def test_one_gemm_and_its_gradients(backend, rng, recipe, function):
    """`tensorwise` shows whether `dy` keeps its format on the other side of wgrad."""
    arrays, dy = dense_inputs(rng, bias=function is dense)
    assert_acts_as_mT(backend, functools.partial(function, recipe=recipe), arrays, dy, SIZES)


@pytest.mark.cpu_every(6)
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("halves", [True, False])
@pytest.mark.parametrize("recipe", ["blockwise", Recipe(None), MIXED[0]], ids=str)
def test_moe_mlp(backend, rng, recipe, halves, prepared):
    """The widths let one GEMM read both halves."""
    arrays = training.mlp_weights(rng, GROUPS, 384, 128, BF16)
    arrays["x"], dy = (inputs.normal(rng, (ROWS, 384), BF16) for _ in range(2))
    function = functools.partial(mlp, recipe=recipe, prepared=prepared)
    given = split_halves(arrays) if halves else arrays
    assert_acts_as_mT(backend, function, given, dy, SIZES, bound=1e-3)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("tokens", [5, 200])
@pytest.mark.parametrize("recipe", [None, "blockwise"])
@pytest.mark.parametrize("activation", [lambda h: h[:, :128] * h[:, 128:], "swiglu"])
def test_moe_layer(backend, rng, activation, recipe, tokens):
    arrays, dy, ids = training.layer_inputs(rng, tokens, 2, GROUPS, 384, 128, BF16)
    function = functools.partial(layer, recipe=recipe, activation=activation)
    assert_acts_as_mT(backend, function, split_halves(arrays), dy, ids, bound=1e-3)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize("function", [dense, product])
def test_quantized_weights(platform, rng, function, differentiable):
    def quantizing(sizes, *, w, transposed, **arrays):
        w = w if differentiable else jax.lax.stop_gradient(w)
        w = quantize(w, "mxfp8", axis=-1 if transposed else -2, differentiable=differentiable)
        return function(sizes, w=w, transposed=transposed, **arrays)

    assert_acts_as_mT(platform, quantizing, *dense_inputs(rng), SIZES)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("recipe", [None, "tensorwise"])
def test_second_derivatives(platform, rng, recipe):
    """Reverse mode over a JVP of the gradients, which reaches wgrad's own rules."""
    arrays, dy = dense_inputs(rng, 24, 8)

    def curvature(sizes, *, transposed, **arrays):
        step = with_gradients(functools.partial(product, recipe=recipe, transposed=transposed))
        _, dots = jax.jvp(lambda arrays: step(arrays, dy, sizes), (arrays,), (arrays,))
        return dots["w"].mT if transposed else dots["w"]

    assert_acts_as_mT(platform, curvature, arrays, inputs.normal(rng, (GROUPS, 24, 8)), SIZES)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("function", [product, dense])
def test_vmap(platform, rng, function, shared):
    def batch(sizes, *, x, w, transposed):
        def member(sizes, x, w):
            return function(sizes, x=x, w=w, recipe="rowwise", transposed=transposed)

        return jax.vmap(member, (0, 0, None if shared else 0))(sizes, x, w)

    x, dy = inputs.varied(rng, (2, ROWS, 48)), inputs.varied(rng, (2, ROWS, 16))
    arrays = {"x": x, "w": inputs.varied(rng, (GROUPS, 48, 16) if shared else (2, GROUPS, 48, 16))}
    assert_acts_as_mT(platform, batch, arrays, dy, np.stack([SIZES, SIZES[::-1]]))


@pytest.mark.cpu_every(8)
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", None])
@pytest.mark.parametrize("way", ["typed", "auto", "shard_map", "anywhere"])
def test_moe_layer_on_a_mesh(cpu, rng, way, recipe):
    """H and I are split over different axes. Shards of H hold whole blocks."""
    arrays, dy, ids = training.layer_inputs(rng, 16, 2, 4, 256, 64)
    arrays = arrays if way in ("auto", "anywhere") else split_halves(arrays)
    parallel = Parallel(tokens=("a", "b"), experts="b", width="c", fsdp="a")
    mesh, specs = make_mesh(WAYS[way], a=2, b=2, c=2), specs_of(parallel)

    def run(arrays, transposed):
        split = {name: specs[name] for name in arrays}
        if transposed:
            split |= {name: P(*(split[name][i] for i in (0, 2, 1))) for name in ("w_in", "w_out")}
        options = {"recipe": recipe, "parallel": None if way == "typed" else parallel}

        def whole(ids, arrays):
            return layer(ids, **arrays, **options, transposed=transposed)

        if way == "shard_map":
            whole = jax.shard_map(whole, in_specs=(specs["x"], split), out_specs=specs["x"])
        placed = dict.fromkeys(split, P()) if way == "anywhere" else split
        arguments = (arrays, dy, ids), shardings(mesh, (placed, placed["x"], placed["x"]))
        with jax.set_mesh(mesh):
            step = with_gradients(lambda ids, **arrays: whole(ids, arrays))
            return to_host(jax.jit(step)(*jax.device_put(*arguments)))

    assert_trees_close(swapped(run(swapped(arrays), True)), run(arrays, False))


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("function", [product, dense])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("rows", [None, "a"])
def test_one_gemm_on_a_mesh(cpu, rng, rows, kind, function):
    """K and N are split, and the gradient is split like the weight."""
    (arrays, dy), mesh = dense_inputs(rng, 48, 16), make_mesh(kind, a=2, b=2)

    def run(arrays, transposed, spec):
        def whole_rows(sizes, **arrays):
            y = function(sizes, **arrays, recipe="tensorwise", transposed=transposed)
            return y if kind == "auto" else jax.sharding.reshard(y, P())

        specs = {"x": P(rows), "w": spec}, P(), P()
        results, _ = run_sharded(with_gradients(whole_rows), mesh, specs, (arrays, dy, SIZES))
        assert results["w"].sharding.is_equivalent_to(shardings(mesh, spec), 3)
        return to_host(results)

    actual = run(swapped(arrays), True, P(None, "b", "a"))
    assert_trees_close(swapped(actual), run(arrays, False, P(None, "a", "b")))


def large_step(function, recipe, halves, transposed):
    """A traced training step on weights `[G, N, K]`, and a size that only weights reach.

    Unless `transposed`, the step takes their `.mT`.
    """
    groups, rows, hidden, inner = 8, 640, 1024, 384
    shapes = {"x": (rows, hidden), "w": (groups, 2 * inner, hidden)}
    if function is not product:
        shapes |= {"w_in": shapes.pop("w"), "w_out": (groups, hidden, inner)}
    arrays = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    if halves:
        arrays["w_in"] = (jax.ShapeDtypeStruct((groups, inner, hidden), BF16),) * 2
    dy = jax.ShapeDtypeStruct((rows, 2 * inner if function is product else hidden), BF16)

    def run(sizes, **arrays):
        arrays = arrays if transposed else swapped(arrays)
        return function(sizes, **arrays, recipe=recipe, transposed=transposed)

    arguments = arrays, dy, jax.ShapeDtypeStruct((groups,), np.int32)
    return jax.jit(with_gradients(run)).trace(*arguments), groups * hidden * inner


def largest(pattern, text):
    """The most elements in a shape that `pattern` finds."""
    shapes = re.findall(pattern, text)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


STEPS = [
    *itertools.product([mlp], [None, "blockwise"], [False, True]),
    *itertools.product([functools.partial(mlp, prepared=True)], ["blockwise"], [False, True]),
    *itertools.product([product], [None, "blockwise"], [False]),
]


@pytest.mark.parametrize(("function", "recipe", "halves"), STEPS)
def test_no_weight_is_transposed_in_the_trace(function, recipe, halves):
    for transposed in (True, False):
        traced, weight = large_step(function, recipe, halves, transposed)
        moved = largest(r"\[([\d,]+)\] = transpose\[", str(traced.jaxpr))
        assert (moved < weight) == transposed


@pytest.mark.parametrize(("function", "recipe", "halves"), STEPS)
def test_no_weight_is_copied_on_a_gpu(gpu, function, recipe, halves):
    traced, weight = large_step(function, recipe, halves, True)
    text = traced.lower().compile().as_text()
    assert largest(r"\[([\d,]+)\]\S* parameter\(", text) >= weight
    assert largest(r"\[([\d,]+)\]\S* (?:transpose|copy|slice|concatenate|pad)\(", text) < weight


X, W = np.ones((4, 6), F32), np.ones((2, 8, 6), F32)
W_OUT = np.ones((2, 6, 4), F32)
CALLS = {
    "ragged_dot": lambda w, **options: ragged_dot(X, w, [1, 3], **options),
    "grouped_dense": lambda w, **options: grouped_dense(X, w, [1, 3], **options),
    "moe_mlp": lambda w, **options: moe_mlp(X, w, W_OUT, [1, 3], **options),
    "moe_layer": lambda w, **options: moe_layer(X, [[0]] * 4, X[:, :1], w, W_OUT, **options),
    "quantize_weights": quantize_weights,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_flag_is_a_bool(name):
    call = functools.partial(CALLS[name], W)
    for value in (1, None, "False", (True, False)):
        with pytest.raises(TypeError, match="transposed must be True or False, but was"):
            call(transposed=value)
    with pytest.raises(TypeError, match="make it a static argument"):
        jax.jit(call)(transposed=True)
    of_numpy, of_python = (jax.eval_shape(lambda t=t: call(transposed=t)) for t in (np.True_, True))
    assert jax.tree.leaves(of_numpy) == jax.tree.leaves(of_python)


@pytest.mark.parametrize(
    ("name", "w", "options", "message"),
    [
        ("ragged_dot", W.mT, {}, r"\(2, 6, 6\) for lhs .* transposed=True, but has \(2, 6, 8\)"),
        ("moe_mlp", W[:, :, :5], {}, r"w_in must have shape \(2, 8, 6\) .* has \(2, 8, 5\)"),
        ("moe_layer", W[:, :4], {}, r"w_out must have shape \(2, 6, 2\) .* halves the width 4"),
        ("moe_mlp", W[:, :7], {}, r"second last axis of w_in.* shape \(2, 7, 6\)"),
        ("grouped_dense", W[0], {}, r"w must be \[G, N, K\]"),
        ("quantize_weights", W[0], {}, r"w must be \[G, N, K\]"),
        ("grouped_dense", W, {"bias": X[:2]}, r"bias must have shape \(2, 8\) for w .*\(2, 8, 6\)"),
    ],
)
def test_errors_describe_the_shape_as_it_was_given(name, w, options, message):
    with pytest.raises(ValueError, match=message):
        CALLS[name](w, transposed=True, **options)


def test_errors_for_weights_that_are_quantized_the_other_way():
    call = functools.partial(CALLS["grouped_dense"], transposed=True)
    with pytest.raises(ValueError, match=r"\(2, 8, 6\) is quantized along axis -2.* axis=-1"):
        jax.eval_shape(lambda: call(quantize(W, axis=-2)))
    with pytest.raises(ValueError, match=r"quantize_weights\(w, recipe, transposed=True\)"):
        jax.eval_shape(lambda: call(W, w_quantized=quantize_weights(W)))


def test_w_quantized_of_a_square_weight_is_for_one_kind_of_call(cpu, rng):
    x, w = np.ones((4, 16), F32), inputs.integers(rng, (1, 16, 16), F32)
    plain, turned = quantize_weights(w), quantize_weights(w, transposed=True)
    for pair, transposed in ((plain, True), (turned, False), (plain[::-1], False)):
        with pytest.raises(ValueError, match="w_quantized holds the copy for"):
            grouped_dense(x, w, [4], w_quantized=pair, transposed=transposed)
    # A pair that an earlier release stored has no mark.
    stored = quantize(w.mT, axis=1), quantize(w, axis=1)
    for pair in (pickle.loads(pickle.dumps(turned)), stored):
        y = grouped_dense(x, w, [4], w_quantized=pair, transposed=True)
        np.testing.assert_array_equal(y, x @ w[0].T)
