"""Every function under JAX's stricter modes, less usual shardings, and export."""

import jax
import numpy as np
import oracle
import pytest
from calls import CALLS, SIZES, G, K, M, arguments, step
from checks import assert_equal
from inputs import device_sizes, stored_weights
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P
from oracle import BF16, F16, F32
from programs import run_python
from sharded import assert_trees_close, make_mesh, run_sharded, shardings

import jax_sgmm as sgmm
from jax_sgmm._src.core.checks import MAX_DIMENSION
from jax_sgmm._src.core.groups import bounds_of

pytestmark = pytest.mark.usefixtures("cpu")

REDUCED = (P("a"), P(None, None, None, reduced={"a"}), P(None, None, reduced={"a"}), P())


def trace(function, specs, args):
    mesh = make_mesh("explicit", a=2, b=2)
    with jax.set_mesh(mesh):
        return jax.eval_shape(function, *jax.device_put(args, shardings(mesh, specs)))


@pytest.mark.parametrize("name", CALLS)
def test_every_call_traces_with_strict_promotion_and_any_sharding(name):
    (x, w, bias, sizes), batch = arguments(BF16), arguments(batch=(2,))[0]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        trace(step(name), (P(), P("b"), P("b"), P("a")), (x, w.astype(F16), bias, sizes))
    batched = jax.vmap(step(name), (0, None, None, 0))
    trace(batched, (P("a"), P(), P(), P("a")), (batch, w, bias, np.stack([sizes] * 2)))
    trace(step(name), (P(), *REDUCED[1:]), (x, w, bias, sizes))


@pytest.mark.parametrize("name", ["moe_layer", "split N", "dequantize", "pytorch, split K"])
def test_checkify_finds_nothing_in_a_valid_call(name):
    error, _ = jax.jit(checkify.checkify(step(name), checkify.index_checks))(*arguments())
    assert error.get() is None


def test_a_sharded_batch_of_layers():
    x, w, _, _ = arguments(batch=(2,))
    ids, gates = (x[..., :2] + 2 * x[..., 2:4]).astype(np.int32), x[..., 4:6]
    layer = jax.vmap(lambda *args: sgmm.moe_layer(*args, w, w, activation="relu", recipe=None))
    y, found = run_sharded(layer, make_mesh("explicit", a=2), (P("a"),) * 3, (x, ids, gates))
    members = zip(x, ids, gates, strict=True)
    assert_equal(y, [oracle.layer(*one, w, w, activation="relu")[0] for one in members])
    assert not found


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_sizes(kind):
    x, w, _, sizes = arguments()
    y, _ = run_sharded(sgmm.ragged_dot, make_mesh(kind, a=2), (P(), P(), P("a")), (x, w, sizes))
    assert_equal(y, oracle.dense(x, w, oracle.group_rows(sizes, M))[0])


def test_huge_sizes_stop_at_the_last_row():
    sizes = device_sizes(70000, 2**30 + 65535, 2**31 - 1, 2**31 - 1, 2**31 - 1)
    bounds = jax.jit(lambda sizes: bounds_of(sizes, MAX_DIMENSION))(sizes)
    assert_equal(bounds[:, 1], np.minimum(np.cumsum(sizes, dtype=np.int64), MAX_DIMENSION))


@pytest.mark.parametrize("name", ["ragged_dot", "moe_mlp", "moe_layer"])
def test_reduced_weights_get_an_unreduced_gradient(name):
    mesh = make_mesh("explicit", a=2)
    (y, (dx, dw, _)), found = run_sharded(step(name), mesh, REDUCED, arguments())
    assert dw.sharding.spec.unreduced == {"a"}
    assert ("all-reduce", (G, K, K)) not in found
    with jax.set_mesh(mesh):
        dw = jax.jit(lambda dw: jax.sharding.reshard(dw, P()))(dw)
    expected, gradients = jax.jit(step(name))(*arguments())
    assert_trees_close((y, dx, dw), (expected, *gradients[:2]))


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "nvfp4"])
def test_an_export_with_a_quantized_can_be_serialized(rng, recipe):
    def function(x, w):
        return sgmm.ragged_dot(x, w, SIZES, recipe=None), sgmm.quantize(x, "mxfp8", SIZES, axis=0)

    x, (w, value) = arguments()[0], stored_weights(rng, G, K, 8, recipe)
    exported = jax.export.export(jax.jit(function), platforms=["cpu"])(x, w)
    y, tiled = jax.export.deserialize(exported.serialize()).call(x, w)
    np.testing.assert_allclose(y, oracle.dense(x, value, oracle.group_rows(SIZES, M))[0], atol=1e-4)
    assert_equal(tiled.dequantize()[:14], x[:14])


@pytest.mark.parametrize(
    ("name", "argument"), [("ragged_dot", "lhs"), ("moe_layer", "x"), ("split M", "x")]
)
def test_a_symbolic_token_count_is_refused_by_name(name, argument):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"t, {K}"), F32)
    with pytest.raises(ValueError, match=f"^{argument} has the symbolic shape.*each size"):
        jax.export.export(jax.jit(CALLS[name].function))(x, *arguments()[1:])


CACHED_CALLS = """
import jax, numpy as np, jax_sgmm
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
rows = NamedSharding(Mesh(np.array(jax.devices()), ("a",)), P("a"))
x, w = jax.device_put(np.full((4, 32), 5, np.float32), rows), np.ones((1, 32, 4), np.float32)
for recipe, value in [("mxfp4", 128), (None, 160)]:
    y = jax.jit(lambda x: jax_sgmm.ragged_dot(x, w, [4], recipe=recipe))(x)
    assert (np.asarray(y) == value).all(), recipe
for activation, value in [("relu", 20), ("srelu", 100)]:
    y = jax.jit(lambda x: jax_sgmm.quantize_grad(x, activation=activation, x=x / 2)[1])(x)
    assert (np.asarray(y) == value).all(), activation
"""


def test_the_persistent_cache_tells_calls_apart_and_finds_them_again(tmp_path):
    def entries_after_a_run():
        run_python(
            "-c",
            CACHED_CALLS,
            JAX_PLATFORMS="cpu",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1",
        )
        return set(tmp_path.glob("*-cache"))

    first = entries_after_a_run()
    assert len(first) >= 4
    assert entries_after_a_run() == first
