"""The products and quantizers on eight CPU devices: values, gradients and collectives.

The XLA backend runs under the same partitioning rule as the kernels. Left to itself, XLA would
gather the operands of its loops, so these sets of collectives hold only because of that rule.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits, to_host
from inputs import device_sizes, integers, stored_weights, varied
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharded import assert_trees_close, make_mesh, run_sharded, shardings, with_gradients

from jax_sgmm import quantize, quantize_grad, ragged_dot, scaled_grouped_mm

pytestmark = pytest.mark.usefixtures("cpu")

M, G, K, N = 96, 4, 64, 48
SIZES = device_sizes(30, 0, 41, 17)
SUM, GATHER = "all-reduce", "all-gather"

# On a mesh of a=2 by b=4: the specs of x, w and y, and the collectives forward and backward.
LAYOUTS = {
    "rows": (P("b"), P(), P("b"), {(SUM, (G, K, N))}),
    "experts": (P(), P("b"), P(), {(SUM, (M, N)), (SUM, (M, K))}),
    "n": (P(), P(None, None, "b"), P(None, "b"), {(SUM, (M, K))}),
    "k": (P(None, "b"), P(None, "b"), P(), {(SUM, (M, N))}),
    "fsdp": (P("b"), P(None, "b"), P("b"), {(GATHER, (G, K, N)), (SUM, (G, K, N))}),
    "rows and experts": (
        P("a"), P("b"), P("a"), {(SUM, (M // 2, N)), (SUM, (M // 2, K)), (SUM, (1, K, N))},
    ),
    "rows and experts on one axis": (
        P("b"), P("b"), P("b"), {(GATHER, (M, K)), (GATHER, (M, N)), (SUM, (M, N)), (SUM, (M, K))},
    ),
    "experts and k": (P(None, "a"), P("b", "a"), P(), {(SUM, (M, N)), (SUM, (M, K // 2))}),
    "fsdp and n": (
        P("a"), P(None, "a", "b"), P("a", "b"),
        {(GATHER, (G, K, N // 4)), (SUM, (G, K, N // 4)), (SUM, (M // 2, K))},
    ),
    "rows on both axes": (P(("a", "b")), P(), P(("a", "b")), {(SUM, (G, K, N))}),
}  # fmt: skip


def training_step(recipe):
    return with_gradients(functools.partial(ragged_dot, recipe=recipe), 2)


@functools.cache
def problem(recipe, make=integers):
    """Arguments for `training_step`, and its results on one device."""
    rng = np.random.default_rng(0)
    args = (make(rng, (M, N)), make(rng, (M, K)), make(rng, (G, K, N)), SIZES)
    return args, to_host(jax.jit(training_step(recipe))(*args))


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_ragged_dot_layouts(kind, layout):
    x, w, y, expected_collectives = LAYOUTS[layout]
    (args, expected), mesh = problem("blockwise"), make_mesh(kind, a=2, b=4)
    results, found = run_sharded(training_step("blockwise"), mesh, (y, x, w, P()), args)
    assert_trees_close(results, expected, 0)
    assert found == expected_collectives
    for result, spec in zip(results, (y, x, w), strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)


@pytest.mark.parametrize("layout", ["experts", "fsdp"])
def test_in_shardings_alone_suffice(layout):
    x, w, y, _ = LAYOUTS[layout]
    (args, expected), mesh = problem("blockwise"), make_mesh("auto", a=2, b=4)
    step = jax.jit(training_step("blockwise"), in_shardings=shardings(mesh, (y, x, w, P())))
    results = step(*args)
    assert_trees_close(results, expected, 0)
    assert results[0].sharding.is_equivalent_to(NamedSharding(mesh, y), 2)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("kind", "context"), [("auto", False), ("explicit", False), ("mixed", True)]
)
def test_other_kinds_of_mesh(kind, context):
    x, w, y, expected_collectives = LAYOUTS["rows and experts"]
    (args, expected), mesh = problem("blockwise"), make_mesh(kind, a=2, b=4)
    specs = (y, x, w, P("b"))
    results, found = run_sharded(training_step("blockwise"), mesh, specs, args, (y, x, w), context)
    assert_trees_close(results, expected, 0)
    assert found == expected_collectives


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("recipe", "kind", "layout"),
    [
        ("tensorwise", "auto", "rows and experts"),
        ("tensorwise", "explicit", "fsdp and n"),
        ("rowwise", "auto", "experts and k"),
        ("rowwise", "explicit", "fsdp and n"),
        ("nvfp4", "explicit", "k"),
    ],
)
def test_scales_that_span_shards_do_not_depend_on_the_mesh(recipe, kind, layout):
    x, w, y, _ = LAYOUTS[layout]
    (args, expected), mesh = problem(recipe, varied), make_mesh(kind, a=2, b=4)
    results, _ = run_sharded(training_step(recipe), mesh, (y, x, w, P()), args)
    assert_trees_close(results, expected)


def test_out_sharding():
    (_, x, w, sizes), (expected, *_) = problem("blockwise")
    function = functools.partial(ragged_dot, out_sharding=P(None, "b"))
    mesh = make_mesh("explicit", a=2, b=4)
    result, _ = run_sharded(function, mesh, (P("a"), P(), P()), (x, w, sizes))
    assert result.sharding.spec == P(None, "b")
    assert_trees_close(result, expected, 0)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_batch_needs_no_collective(rng, kind):
    args = (integers(rng, (4, M, K)), integers(rng, (G, K, N)), np.stack([SIZES, SIZES[::-1]] * 2))
    function = jax.vmap(ragged_dot, in_axes=(0, None, 0))
    result, found = run_sharded(function, make_mesh(kind, b=4), (P("b"), P(), P("b")), args)
    assert_trees_close(result, jax.jit(function)(*args), 0)
    assert found == set()


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_split_rows(check_vma):
    def step(x, w, sizes):
        def layer(carry, _):
            return ragged_dot(carry, w, sizes) / 128, None

        return jax.lax.scan(layer, x, length=1)[0] * 128

    specs, mesh = (P("a"), P(), P("a")), make_mesh("explicit", a=2)
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P("a"), check_vma=check_vma)
    ones = np.ones((8, 128), np.float32)
    args = (ones, ones, np.ones((2, 128, 128), np.float32), device_sizes(3, 1, 2, 2))
    (y, dx, dw), found = run_sharded(with_gradients(mapped, 2), mesh, (P("a"), *specs), args)
    assert_trees_close((y, dx), (ones * 128, ones * 128), 0)
    assert_trees_close(dw, args[2] * np.float32([5, 3])[:, None, None], 0)
    assert found == {(SUM, (2, 128, 128))}


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("manual", [{"a", "b"}, {"b"}])
def test_shard_map_with_group_offset(kind, manual):
    def step(x, w, sizes):
        offset = jax.lax.axis_index("b") * len(w)
        return jax.lax.psum(ragged_dot(x, w, sizes, group_offset=offset), "b")

    (args, expected), mesh = problem("blockwise"), make_mesh(kind, a=2, b=4)
    mapped = jax.shard_map(step, in_specs=(P(), P("b"), P()), out_specs=P(), axis_names=manual)
    rows = P() if "a" in manual else P("a")
    results, _ = run_sharded(with_gradients(mapped, 2), mesh, (rows, rows, P("b"), P()), args)
    assert_trees_close(results, expected, 0)


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("recipe", "shape", "spec", "axis", "gathers"),
    [
        ("blockwise", (4, 256, 256), P("b", "a"), (1, 2), False),
        ("blockwise", (M, 256), P("b", "a"), 1, False),
        ("blockwise", (M, 256), P(None, "b"), 1, True),  # a shard edge inside a block
        ("mxfp8", (M, 128), P("a", "b"), (0, 1), True),  # tiles need all the rows
        ("rowwise", (M, 128), P("a", "b"), 1, False),
        ("tensorwise", (M, 128), P("a", "b"), 1, False),
        ("nvfp4", (4, 32, 128), P(None, "a", "b"), (1, 2), False),
    ],
)
def test_quantizers_give_the_same_bytes(rng, kind, recipe, shape, spec, axis, gathers):
    sizes = SIZES if len(shape) == 2 else None

    def function(x):
        quantized = quantize(x, recipe, sizes, axis=axis)
        _, dbias = quantize_grad(x, recipe, sizes)
        return (
            quantized,
            (quantized[0] if isinstance(axis, tuple) else quantized).dequantize(),
            dbias,
        )

    x = varied(rng, shape)
    (*results, dbias), found = run_sharded(function, make_mesh(kind, a=2, b=4), (spec,), (x,))
    *expected, expected_dbias = jax.jit(function)(x)
    assert_same_bits(results, expected)
    assert_trees_close(dbias, expected_dbias)
    assert any(collective.kind == GATHER for collective in found) == gathers


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("recipe", "spec"),
    [("blockwise", P("b", "a")), ("mxfp4", P("a", None, "b")), ("nvfp4", P("b"))],
)
def test_quantized_weights_stay_where_they_are(rng, kind, recipe, spec):
    weights, _ = stored_weights(rng, G, 128, 256, recipe)
    specs = jax.tree.map(lambda leaf: P(*spec[: leaf.ndim]), weights)
    args = (varied(rng, (M, 128)), weights, varied(rng, (G, 256)))

    def function(x, w, bias):
        return scaled_grouped_mm(x, w, SIZES, bias=bias, out_dtype=jnp.float32)

    result, found = run_sharded(function, make_mesh(kind, a=2, b=4), (P(), specs, P()), args)
    assert_trees_close(result, jax.jit(function)(*args))
    assert {collective.kind for collective in found} == {SUM}


# The shapes and specs of a, b, the bias and the result.
FORMS = {
    "rows": ((M, K), (G, K, N), (G, N), (M, N), P("a"), P("b"), P("b"), P("a")),
    "sum": ((K, M), (M, N), (G, N), (G, K, N), P("a"), P(None, "b"), P(), P(None, "a", "b")),
    "split sum": ((K, M), (M, N), (G, N), (G, K, N), P(None, "a"), P("a"), P("b"), P("b")),
    "columns": ((G, N, K), (K, M), (M,), (N, M), P("b"), P(None, "a"), P(), P(None, "a")),
    "stacks": ((G, M, K), (G, K, N), (G, N), (G, M, N), P(None, "a"), P("b"), P(), P("b", "a")),
    "dense": ((M, K), (K, N), (N,), (M, N), P("a", "b"), P("b"), P(), P("a")),
}  # fmt: skip


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_gradients(rng, kind, form):
    shapes, specs = FORMS[form][:4], FORMS[form][4:]
    sizes = None if form in ("stacks", "dense") else SIZES

    def product(a, b, bias):
        ragged = sizes if form == "sum" else None
        b = quantize(b, "mxfp8", ragged, axis=-2, differentiable=True)
        return scaled_grouped_mm(a, b, sizes, bias=bias, out_dtype=jnp.float32)

    *args, dy = (integers(rng, shape) for shape in shapes)
    step, mesh = with_gradients(product, 3), make_mesh(kind, a=2, b=4)
    results, _ = run_sharded(step, mesh, (specs[3], *specs[:3]), (dy, *args))
    assert_trees_close(results, jax.jit(step)(dy, *args), 0)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("recipe", ["blockwise", "rowwise"])
def test_tiled_operands_give_each_device_its_own_groups(rng, recipe):
    def weight_gradient(x, dy):
        x, dy = (quantize(one, recipe, SIZES, axis=0) for one in (x, dy))
        return scaled_grouped_mm(x.mT, dy, SIZES, out_dtype=jnp.float32)

    args, mesh = (varied(rng, (M, K)), varied(rng, (M, N))), make_mesh("auto", b=2)
    result, found = run_sharded(weight_gradient, mesh, (P(), P()), args, P("b"))
    assert_trees_close(result, jax.jit(weight_gradient)(*args))
    assert found == set()
