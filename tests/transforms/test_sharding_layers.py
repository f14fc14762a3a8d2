"""The layers on meshes: eight CPU devices for every layout, and one device for every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import to_host
from inputs import device_sizes, integers, normal, stored_weights
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharded import assert_trees_close, make_mesh, run_sharded, shardings, with_gradients

from jax_sgmm import grouped_dense, moe_layer, moe_mlp, quantize_weights, ragged_dot
from jax_sgmm._src.backends import cuda

M, G, H, WIDTH = 96, 4, 32, 80
SIZES = device_sizes(30, 0, 41, 17)

# Blocks restart at a shard's edge. With power-of-two scales that moves only the smallest elements.
BOUNDS = {None: 1e-5, "blockwise": 1e-2}

# On a mesh of a=2 by b=4: the specs of x, of the gate and up weights, and of w_out.
LAYOUTS = {
    "rows": (P("b"), P(), P()),
    "rows and experts": (P("a"), P("b"), P("b")),
    "rows and experts on one axis": (P("b"), P("b"), P("b")),
    "tensor": (P(), P(None, None, "b"), P(None, "b")),
    "experts and tensor": (P(), P("b", None, "a"), P("b", "a")),
    "fsdp and experts": (P("a"), P("b", "a"), P("b", None, "a")),
    "fsdp and tensor": (P("a"), P(None, "a", "b"), P(None, "b", "a")),
}


def mlp(recipe, x, weights, sizes=SIZES, **options):
    gate, up, w_out, b_out = weights
    return moe_mlp(x, (gate, up), w_out, sizes, b_out=b_out, recipe=recipe, **options)


def mixture(recipe, x, weights, gates, ids, **options):
    gate, up, w_out, b_out = weights
    return moe_layer(x, ids, gates, (gate, up), w_out, b_out=b_out, recipe=recipe, **options)


def layer_step(layer, recipe):
    return with_gradients(functools.partial(layer, recipe), 2 if layer is mlp else 3)


def arguments(layer):
    rng = np.random.default_rng(0)
    shapes = [(G, H, WIDTH), (G, H, WIDTH), (G, WIDTH, H), (G, H)]
    weights = tuple(normal(rng, shape, scale=0.2) for shape in shapes)
    routing = (normal(rng, (M, 2)), rng.integers(-1, G + 1, (M, 2), np.int32))
    return normal(rng, (M, H)), normal(rng, (M, H)), weights, *(() if layer is mlp else routing)


@functools.cache
def on_one_device(layer, recipe):
    with jax.default_device(jax.devices("cpu")[0]):
        return to_host(jax.jit(layer_step(layer, recipe))(*arguments(layer)))


def specs_for(layer, layout):
    x, w_in, w_out = LAYOUTS[layout]
    return x, x, (w_in, w_in, w_out, P(*w_out[:1])), *(() if layer is mlp else (x, x))


def gathers_weights(found):
    return any(kind != "all-reduce" and len(shape) == 3 and shape[0] <= G for kind, shape in found)


def check_layout(layer, recipe, kind, layout, context=True):
    mesh, specs = make_mesh(kind, a=2, b=4), specs_for(layer, layout)
    outputs = specs[: 3 if layer is mlp else 4]
    step, pinned = (
        layer_step(layer, recipe),
        outputs if layer is mixture and kind == "auto" else None,
    )
    results, found = run_sharded(step, mesh, specs, arguments(layer), pinned, context)
    assert_trees_close(results, on_one_device(layer, recipe), BOUNDS.get(recipe, 1e-2))
    for result, spec in zip(jax.tree.leaves(results), jax.tree.leaves(outputs), strict=True):
        if kind == "explicit" or result.shape != (G, H):  # XLA may leave a bias gradient whole
            assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)
    assert gathers_weights(found) == ("fsdp" in layout)
    return found


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_moe_mlp_layouts(cpu, kind, layout):
    found = check_layout(mlp, None, kind, layout)
    if layout == "rows":
        assert {shape for _, shape in found} == {(G, H, WIDTH), (G, WIDTH, H), (G, H)}
    if layout == "tensor":
        assert found - {("all-reduce", (G, H))} == {("all-reduce", (M, H))}
    if (kind, layout) == ("explicit", "rows and experts"):
        assert not any(shape[-1] == WIDTH and len(shape) == 2 for _, shape in found)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("recipe", "kind", "layout", "context"),
    [
        ("blockwise", "auto", "fsdp and tensor", False),
        ("blockwise", "explicit", "rows and experts", False),
        ("tensorwise", "explicit", "rows and experts", True),
        (None, "explicit", "fsdp and tensor", False),
        (None, "mixed", "rows and experts", True),
    ],
)
def test_moe_mlp_with_recipes_and_other_meshes(cpu, recipe, kind, layout, context):
    check_layout(mlp, recipe, kind, layout, context)


@pytest.mark.cpu_every(3)
@pytest.mark.filterwarnings("ignore:moe_layer does not know how to split")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    "layout", ["rows and experts", "rows and experts on one axis", "fsdp and tensor"]
)
def test_moe_layer_layouts(cpu, kind, layout):
    check_layout(mixture, None, kind, layout)


def test_a_mesh_that_tracing_cannot_see_still_gives_the_result(cpu):
    specs = shardings(make_mesh("auto", a=2, b=4), specs_for(mlp, "rows and experts"))
    results = jax.jit(layer_step(mlp, "blockwise"), in_shardings=specs)(*arguments(mlp))
    assert_trees_close(results, on_one_device(mlp, "blockwise"), BOUNDS["blockwise"])


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_joined_halves_are_not_mixed_by_a_split(cpu, rng, kind):
    def layer(x, w, bias):
        return grouped_dense(x, w, SIZES, bias=bias, activation="swiglu", recipe=None)

    args = tuple(normal(rng, shape) for shape in [(M, 8), (M, H), (G, H, 16), (G, 16)])
    step, specs = with_gradients(layer, 3), (P("a"), P("a"), P(None, None, "b"), P(None, "b"))
    results, _ = run_sharded(step, make_mesh(kind, a=2, b=4), specs, args)
    assert_trees_close(results, jax.jit(step)(*args))


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_frozen_and_prepared_weights(cpu, rng, kind):
    def layer(x, w_in, w_out):
        return moe_mlp(x, w_in, w_out, SIZES, w_quantized=(quantize_weights(w_in), None))

    frozen, _ = stored_weights(rng, G, 64, H, "nvfp4")
    args = (normal(rng, (M, H)), normal(rng, (M, H)), normal(rng, (G, H, 128), scale=0.2), frozen)
    step, specs = with_gradients(layer, 2), (P("a"), P("a"), P("b"), P("b"))
    results, found = run_sharded(step, make_mesh(kind, a=2, b=4), specs, args)
    assert_trees_close(results, jax.jit(step)(*args), BOUNDS["blockwise"])
    assert not gathers_weights(found)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gate_and_up_split_inside_shard_map(cpu, check_vma):
    def local(x, weights):
        return jax.lax.psum(mlp(None, x, (*weights[:3], weights[3] / 2)), "b")

    mesh, specs = make_mesh("explicit", b=2), specs_for(mlp, "tensor")
    mapped = jax.shard_map(local, in_specs=specs[1:], out_specs=P(), check_vma=check_vma)
    results, found = run_sharded(with_gradients(mapped, 2), mesh, specs, arguments(mlp))
    assert_trees_close(results, on_one_device(mlp, None))
    assert {kind for kind, _ in found} == {"all-reduce"}


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("recipe", "check_vma"), [(None, True), (None, False), ("blockwise", True)]
)
def test_expert_parallel_layer(cpu, recipe, check_vma):
    rows = P(("a", "b"))
    specs = (rows, rows, P("b"), rows, rows)
    local = functools.partial(mixture, recipe, axis_name="b")
    mapped = jax.shard_map(local, in_specs=specs[1:], out_specs=rows, check_vma=check_vma)
    mesh = make_mesh("explicit", a=2, b=4)
    results, found = run_sharded(with_gradients(mapped, 3), mesh, specs, arguments(mixture))
    assert_trees_close(results, on_one_device(mixture, recipe), BOUNDS[recipe])
    assert ("all-gather", (M // 2, H)) in found
    assert "all-to-all" in {kind for kind, _ in found}
    assert not gathers_weights(found)


def test_expert_parallel_layer_beside_an_explicit_axis(cpu):
    rows = P(("b", "a"))
    specs = (rows, rows, specs_for(mixture, "experts and tensor")[2], rows, rows)
    local = functools.partial(mixture, None, axis_name="b")
    mapped = jax.shard_map(local, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
    mesh = make_mesh("explicit", a=2, b=4)
    results, _ = run_sharded(with_gradients(mapped, 3), mesh, specs, arguments(mixture))
    assert_trees_close(results, on_one_device(mixture, None))


def test_axis_name_outside_shard_map_is_refused():
    with pytest.raises(ValueError, match=r"axis_name='b'.*shard_map"):
        mixture(None, *arguments(mixture)[1:], axis_name="b")


def every_primitive(route):
    """A step through a layer and a bare product, with the specs of its arguments."""

    def function(x, w, gates, ids):
        name = "b" if route.startswith("shard_map") else None
        y = moe_layer(x, ids, gates, w, w, activation=None, axis_name=name)
        return y + ragged_dot(x, w, jnp.full(len(w), 5))

    specs = (P("a"), P("b"), P("a"), P("a"))
    if route.startswith("shard_map"):
        specs = (P(("a", "b")), P("b"), P(("a", "b")), P(("a", "b")))
        check = route == "shard_map"
        function = jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=check)
    rng = np.random.default_rng(0)
    dy, x, w, gates = (integers(rng, s, largest=1) for s in [(M, 8), (M, 8), (G, 8, 8), (M, 2)])
    args = (dy, x, w, gates, rng.integers(0, G, (M, 2), np.int32))
    return with_gradients(function, 3), (specs[0], *specs), args


ROUTES = {
    "auto": "auto",
    "explicit": "explicit",
    "shard_map": "explicit",
    "shard_map unchecked": "auto",
}


@functools.cache
def without_a_mesh():
    step, _, args = every_primitive("auto")
    with jax.default_device(jax.devices("cpu")[0]):
        return to_host(jax.jit(step)(*args))


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_on_one_device(backend, route):
    step, specs, args = every_primitive(route)
    mesh = make_mesh(ROUTES[route], [backend.device], a=1, b=1)
    with backend.launching("quantize", "product"):
        results = to_host(run_sharded(step, mesh, specs, args)[0])
    assert_trees_close(results, without_a_mesh(), 0)


@pytest.mark.skipif(cuda.obstacle() is not None, reason="needs the CUDA extension")
@pytest.mark.parametrize(
    ("route", "a", "b"),
    [*((route, 1, 1) for route in ROUTES), ("explicit", 2, 4), ("shard_map", 2, 4)],
)
def test_each_route_lowers_to_the_kernels(cpu, route, a, b):
    step, specs, args = every_primitive(route)
    mesh = make_mesh(ROUTES[route], a=a, b=b)
    with jax.set_mesh(mesh):
        traced = jax.jit(step).trace(*jax.device_put(args, shardings(mesh, specs)))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "@jax_sgmm_gemm_v2" in line]
    assert "@jax_sgmm_quantize_v3" in text
    assert products
    assert all(f"tensor<{G // b}x2xi32>" in line for line in products)  # one device's groups
