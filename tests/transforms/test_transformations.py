"""The public functions under JAX's transformations, on every backend."""

import collections
import functools
import itertools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits, to_host
from inputs import device_sizes, integers, normal, stored_weights, varied
from jax.experimental.compilation_cache import compilation_cache
from jax.test_util import check_grads
from sharded import assert_trees_close, with_gradients

from jax_sgmm import (
    grouped_dense,
    moe_layer,
    moe_mlp,
    quantize,
    quantize_grad,
    quantize_weights,
    ragged_dot,
    scaled_grouped_mm,
)
from jax_sgmm._src.backends import cuda, xla

B, M, G, K, N = 2, 24, 3, 16, 32
SIZES = device_sizes(9, 0, 11)
BATCH_OF_SIZES = np.stack([SIZES, device_sizes(1, 20, 30)])
SUBSETS = [axes for axes in itertools.product((0, None), repeat=3) if 0 in axes]


def mlp(x, w, sizes, recipe="blockwise"):
    return moe_mlp(x, w, w[:, :, :K], sizes, b_in=w[:, 0], recipe=recipe)


def mixture(x, w, sizes, recipe="blockwise"):
    ids = jnp.stack([jnp.arange(M) % sizes[0], jnp.arange(M) % (G + 1)], axis=1)
    return moe_layer(x, ids, x[:, :2], w, w[:, :, :K], recipe=recipe)


def dense(x, w, sizes, recipe="blockwise"):
    halves, bias = (w[..., :K], w[..., K:]), (w[:, 0, :K], w[:, 1, :K])
    return grouped_dense(x, halves, sizes, bias=bias, activation="geglu", recipe=recipe)


def product(x, w, sizes, recipe="blockwise"):
    x = quantize(x, recipe, sizes, activation="silu", differentiable=True)
    w = quantize(w, recipe, axis=1, differentiable=True)
    return scaled_grouped_mm(x, w, sizes, bias=w.dequantize()[:, 0], out_dtype=jnp.float32)


def quantizers(x, w, sizes):
    (dy, dy_tiled), dbias = quantize_grad(x, "tensorwise", sizes, axis=(1, 0))
    dw = scaled_grouped_mm(quantize(x, "mxfp8", sizes, axis=0).mT, dy_tiled, sizes)
    return dy, dy_tiled.dequantize(), dbias, dw, quantize_weights(w, "rowwise")


def value_and_gradients(function):
    def loss(x, w, sizes):
        y = function(x, w, sizes)
        return (y * (jnp.arange(y.size).reshape(y.shape) % 5 - 2)).sum(), y

    return jax.grad(loss, (0, 1), has_aux=True)


def arguments(rng, axes=(None, None, None), make=normal):
    batches = (make(rng, (B, M, K)), make(rng, (B, G, K, N)), BATCH_OF_SIZES)
    return tuple(
        batch if axis == 0 else batch[0] for batch, axis in zip(batches, axes, strict=True)
    )


def loop(function, args, axes):
    """What `vmap` should give, from a compiled function of one member."""
    members = [
        function(*(arg[index] if axis == 0 else arg for arg, axis in zip(args, axes, strict=True)))
        for index in range(B)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def test_vmap_over_every_subset_equals_a_loop(backend, rng):
    step = value_and_gradients(ragged_dot)
    one = backend.compile(step, *arguments(rng))
    for axes in backend.sample(SUBSETS, 3, rng):
        args = arguments(rng, axes, integers)
        batched = backend.run(jax.vmap(step, axes), *args, launches=["quantize", "product"])
        assert_trees_close(batched, loop(one, args, axes), 0)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("function", "recipe", "axes"),
    [
        (ragged_dot, "tensorwise", (0, None, None)),  # members must not share a scale
        (mlp, "blockwise", (0, None, None)),
        (dense, None, (0, 0, 0)),
        (mixture, None, (None, 0, 0)),
        (product, "rowwise", (0, None, 0)),
    ],
)
def test_vmap_around_grad(backend, rng, function, recipe, axes):
    step = value_and_gradients(functools.partial(function, recipe=recipe))
    args, one = arguments(rng, axes, varied), backend.compile(step, *arguments(rng))
    assert_trees_close(backend.run(jax.vmap(step, axes), *args), loop(one, args, axes), 1e-3)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None)])
def test_vmap_of_the_quantizers(platform, rng, axes):
    args, one = arguments(rng, axes, varied), platform.compile(quantizers, *arguments(rng))
    assert_same_bits(platform.run(jax.vmap(quantizers, axes), *args), loop(one, args, axes))


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("function", [ragged_dot, grouped_dense])
def test_nested_vmap_inside_grad(backend, rng, function):
    def nested(x, w, sizes):
        return jax.vmap(jax.vmap(function, (1, None, None)), (None, 0, 0))(x, w, sizes)

    x, w = integers(rng, (M, 3, K)), integers(rng, (B, G, K, N))
    dy = integers(rng, (B, 3, M, N))
    owners = [np.repeat(np.arange(G + 1), [*sizes, M])[:M] for sizes in BATCH_OF_SIZES]
    member = np.eye(G + 1, G, dtype=np.float32)[np.stack(owners)]
    expected = (
        np.einsum("bmg,mck,bgkn->bcmn", member, x, w),
        np.einsum("bmg,bcmn,bgkn->mck", member, dy, w),
        np.einsum("bmg,mck,bcmn->bgkn", member, x, dy),
    )
    results = backend.run(with_gradients(nested, 2), dy, x, w, BATCH_OF_SIZES)
    assert_trees_close(results, expected, 0)


@pytest.mark.parametrize(
    ("axes", "rows", "groups"),
    [((0, 0, 0), B * M, B * G), ((0, None, None), B * M, G), ((0, None, 0), M, G)],
)
def test_a_batch_becomes_one_launch_unless_that_copies_weights(
    cpu, rng, monkeypatch, axes, rows, groups
):
    launches, m_grouped_gemm = [], xla.m_grouped_gemm

    def recording(inputs, spec):
        launches.append((len(inputs.a.data), len(inputs.b.data)))
        return m_grouped_gemm(inputs, spec)

    monkeypatch.setattr(xla, "m_grouped_gemm", recording)
    jax.jit(jax.vmap(ragged_dot, axes)).lower(*arguments(rng, axes))
    assert launches == [(rows, groups)]


def test_program_size_does_not_depend_on_the_batch(platform):
    def operations(batch):
        shapes = ((batch, M, K), jnp.float32), ((G, K, N), jnp.float32), ((batch, G), jnp.int32)
        step = jax.jit(jax.vmap(value_and_gradients(mlp), (0, None, 0)))
        return step.lower(*itertools.starmap(jax.ShapeDtypeStruct, shapes)).as_text().count("\n")

    # A binary search over the groups is unrolled.
    assert operations(300) < 1.05 * operations(3)


def test_an_empty_batch(platform, rng):
    x, w, sizes = arguments(rng)
    result = platform.run(jax.vmap(ragged_dot, (0, None, None)), x[None][:0], w, sizes)
    assert result.shape == (0, M, N)


def test_eager_calls_and_eval_shape_agree_with_jit(platform, rng):
    def calls(x, w, sizes):
        return ragged_dot(x, w, sizes), quantize(x, "mxfp8", sizes), grouped_dense(x, w, sizes)

    args = arguments(rng, make=integers)
    expected = platform.run(calls, *args)
    assert_same_bits(calls(*args), expected)
    with jax.disable_jit():
        assert_same_bits(ragged_dot(*args), expected[0])
    types = jax.tree.map(
        lambda leaf: (leaf.shape, leaf.dtype), (jax.eval_shape(calls, *args), expected)
    )
    assert jax.tree.leaves(types[0]) == jax.tree.leaves(types[1])


def test_scan_over_stacked_quantized_weights(backend, rng):
    def layer(x, w):
        return x + grouped_dense(x, w, SIZES, recipe=None), None

    layers, values = zip(*(stored_weights(rng, G, K, K, "mxfp4") for _ in range(3)), strict=True)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    step = with_gradients(lambda x, w: jax.lax.scan(layer, x, w)[0], 1)
    dy, x = normal(rng, (M, K)), normal(rng, (M, K))
    expected = backend.run(step, dy, x, np.stack(values).astype(np.float32))
    assert_trees_close(backend.run(step, dy, x, stacked), expected, 1e-3)


def primitive_counts(jaxpr):
    counts = collections.Counter(equation.primitive.name for equation in jaxpr.eqns)
    return sum(map(primitive_counts, jax.extend.core.subjaxprs(jaxpr)), counts)


def step_that_keeps(names):
    policy = jax.checkpoint_policies.save_only_these_names(*(f"moe_mlp_{name}" for name in names))
    return value_and_gradients(jax.checkpoint(mlp, policy=policy))


@pytest.mark.parametrize(
    ("names", "quantizers", "products"),
    [
        ((), 10, 7),
        (("preactivation",), 10, 6),
        (("input", "preactivation", "hidden", "weights"), 6, 6),
    ],
)
def test_checkpoint_keeps_named_residuals(rng, names, quantizers, products):
    counts = primitive_counts(jax.make_jaxpr(step_that_keeps(names))(*arguments(rng)).jaxpr)
    assert (counts["jax_sgmm_quantize"], counts["jax_sgmm_product"]) == (quantizers, products)


@pytest.mark.parametrize("names", [(), ("input", "preactivation", "hidden", "weights")])
def test_checkpoint_changes_no_gradient(backend, rng, names):
    args = arguments(rng)
    expected = backend.run(value_and_gradients(mlp), *args)
    assert_trees_close(backend.run(step_that_keeps(names), *args), expected)


def test_forward_mode_and_its_transpose(backend, rng):
    def derivatives(x, w, x_dot, w_dot, dy):
        function = functools.partial(ragged_dot, group_sizes=SIZES)
        _, linear = jax.linearize(function, x, w)
        transposed = jax.linear_transpose(linear, x, w)(dy)
        return jax.jvp(function, (x, w), (x_dot, w_dot))[1], linear(x_dot, w_dot), *transposed

    x, w, x_dot, w_dot, dy = (integers(rng, s) for s in [(M, K), (G, K, N)] * 2 + [(M, N)])
    member = np.eye(G + 1, G, dtype=np.float32)[np.repeat(np.arange(G + 1), [*SIZES, M])[:M]]
    dot = sum(np.einsum("mg,mk,gkn->mn", member, *pair) for pair in ((x_dot, w), (x, w_dot)))
    dx, dw = np.einsum("mg,mn,gkn->mk", member, dy, w), np.einsum("mg,mk,mn->gkn", member, x, dy)
    assert_trees_close(backend.run(derivatives, x, w, x_dot, w_dot, dy), (dot, dot, dx, dw), 0)


def test_hessian(backend, rng):
    def loss(w, x):
        return (ragged_dot(x, w, [3, 4]) ** 2).sum() / 2

    x, w = integers(rng, (8, 3)), integers(rng, (2, 3, 2), largest=1)
    gram = np.stack([rows.T @ rows for rows in (x[:3], x[3:7])])
    expected = np.einsum("gkl,gh,no->gknhlo", gram, *[np.eye(2, dtype=np.float32)] * 2)
    assert_trees_close(backend.run(jax.hessian(loss), w, x), expected, 0)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("function", [ragged_dot, dense, mlp, mixture])
def test_second_derivatives_match_finite_differences(cpu, rng, function):
    x, w, sizes = (arg / 2 if arg.ndim > 1 else arg for arg in arguments(rng))
    modes = ("fwd", "rev") if function is ragged_dot else ("rev",)
    with jax.enable_x64():
        jitted = jax.jit(lambda x, w: function(x, w, sizes, recipe=None))
        args = (x.astype(np.float64), w.astype(np.float64))
        check_grads(jitted, args, order=2, modes=modes, atol=1e-8, rtol=1e-8, eps=1e-5)


def test_second_derivatives_ignore_what_dead_rows_hold(backend, rng):
    def curvature(x, w):
        def size_of_gradient(x, w):
            gradients, _ = value_and_gradients(functools.partial(mlp, recipe=None))(x, w, SIZES)
            return sum((gradient**2).sum() for gradient in gradients)

        return jax.grad(size_of_gradient, (0, 1))(x, w)

    x, w, _ = arguments(rng)
    poisoned = np.where(np.arange(M)[:, None] < SIZES.sum(), x, np.nan).astype(np.float32)
    run = backend.compile(curvature, x, w)
    assert_trees_close(run(poisoned, w), run(x, w), 0)


@pytest.mark.parametrize("prepared", [False, True])
def test_quantized_layers_refuse_a_second_derivative(rng, prepared):
    x, w, sizes = arguments(rng)

    def slope(w):
        ready = quantize_weights(w) if prepared else None
        return jax.grad(lambda x: grouped_dense(x, w, sizes, w_quantized=ready).sum())(x).sum()

    with pytest.raises(TypeError, match="only ragged_dot has higher derivatives"):
        jax.eval_shape(jax.grad(slope), w)


def test_export(backend, rng):
    step, args = jax.jit(value_and_gradients(mlp)), arguments(rng)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(target) for target in cuda.TARGETS]
    platforms = ["cuda" if backend.on_gpu else "cpu"]
    exported = jax.export.export(step, platforms=platforms, disabled_checks=unchecked)(*args)
    results = backend.run(exported.call, *args, launches=["quantize", "product"])
    assert_trees_close(results, backend.run(step, *args))


def test_the_persistent_cache_serves_a_new_trace(platform, rng, tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before, events = {name: getattr(jax.config, name) for name in settings}, []
    args = jax.device_put(arguments(rng), platform.device)

    def listen(event, **_):
        events.append(event.rpartition("/")[2])

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    jax.monitoring.register_event_listener(listen)
    try:
        first, second = (to_host(jax.jit(lambda *a: ragged_dot(*a))(*args)) for _ in range(2))
    finally:
        jax.monitoring.unregister_event_listener(listen)
        configure(before)
    assert_same_bits(first, second)
    assert (events.count("cache_misses"), events.count("cache_hits")) == (1, 1)


@pytest.mark.parametrize("function", [ragged_dot, grouped_dense])
def test_a_differentiable_quantized_weight_passes_its_gradient_on(backend, rng, function):
    def straight_through(x, w, sizes):
        return function(x, quantize(w, "mxfp8", axis=1, differentiable=True), sizes)

    args = arguments(rng, make=integers)
    results, expected = (
        backend.run(value_and_gradients(one), *args) for one in (straight_through, function)
    )
    assert_trees_close(results, expected, 0)
