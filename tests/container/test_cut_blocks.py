"""A `Quantized` that is split or sliced gives the right product, or an error with a way out."""

import pickle

import jax
import numpy as np
import pytest
from checks import assert_equal, assert_within
from inputs import integers, stored
from jax.sharding import PartitionSpec as P
from oracle import E2M1, E4M3, E8M0, F32
from sharded import make_mesh

import jax_sgmm as sgmm

pytestmark = pytest.mark.usefixtures("cpu")

SIZES = [3, 5]
REFUSAL = r"block=\(\d+, \d+\).*multiples of the block"
USES = {
    "ragged_dot": lambda x, w: sgmm.ragged_dot(x, w, SIZES, recipe=None),
    "product": lambda x, w: sgmm.scaled_grouped_mm(x, w, SIZES, out_dtype=F32),
    "grouped_dense": lambda x, w: sgmm.grouped_dense(x, w, SIZES, recipe=None),
    "moe_mlp": lambda x, w: sgmm.moe_mlp(x, (w, w), w.dequantize().mT, SIZES),
    "moe_layer": lambda x, w: sgmm.moe_layer(x, [[0]] * 8, x[:, :1], (w, w), np.ones(w.mT.shape)),
    "dequantize": lambda x, w: w.dequantize(),
}


def mapped(function, devices, in_specs, out_specs, **options):
    mesh = make_mesh("auto", a=devices)
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def product(x, value):
    return np.concatenate([x[:3] @ value[0].T, x[3:] @ value[1].T])


@pytest.mark.parametrize("seed", range(32))
def test_any_even_split_is_right_or_refused(seed):
    rng = np.random.default_rng(seed)
    devices, axis = int(rng.choice([2, 3, 4, 8])), 1 + seed % 2
    element, unit, scale_dtype = [(E4M3, 128, F32), (E2M1, 32, E8M0)][seed // 2 % 2]
    shape = [2, 8, 8]
    piece = int(rng.choice([1, 4, 6, 7, 8, 15, 16])) * unit // 8
    shape[axis] = devices * piece
    w, value = stored(rng, tuple(shape), element, (unit, unit), scale_dtype)
    x, split = integers(rng, (8, shape[2])), P(*[None] * axis, "a")
    specs = jax.tree.map(lambda leaf: P() if leaf.shape[axis] % devices else split, w)
    use = USES[list(USES)[seed % 3]]

    def local(x, w):
        return use(x, w.mT) if axis == 1 else jax.lax.psum(use(x, w.mT), "a")

    x_spec, y_spec = (P(), P(None, "a")) if axis == 1 else (P(None, "a"), P())
    run = jax.jit(mapped(local, devices, (x_spec, specs), y_spec, check_vma=seed % 5 > 0))
    if piece % unit == 0 or shape[axis] <= unit:
        assert_within(np.asarray(run(x, w)), product(x, value), 1e-5)
    else:
        with pytest.raises(ValueError, match=REFUSAL):
            run(x, w)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("k", "devices", "scale_spec"), [(512, 8, P()), (448, 2, P(None, None, "a"))]
)
def test_every_function_refuses_a_cut_block(rng, use, k, devices, scale_spec):
    w = pickle.loads(pickle.dumps(stored(rng, (2, 128, k), E4M3, (128, 128))[0].mT))
    specs = jax.tree.structure(w).unflatten([P(None, None, "a"), scale_spec])
    run = mapped(USES[use], devices, (P(None, "a"), specs), P("a"))
    with pytest.raises(ValueError, match=REFUSAL):
        jax.eval_shape(run, np.ones((8, k), F32), w)


def test_prepared_weights_are_checked():
    def local(x, w, prepared):
        return sgmm.grouped_dense(x, w, SIZES, w_quantized=prepared)

    x, w, columns = np.ones((8, 16), F32), np.ones((2, 16, 448), F32), P(None, None, "a")
    run = mapped(local, 2, (P(), columns, (P(None, "a"), columns)), P(None, "a"))
    with pytest.raises(ValueError, match="w_quantized.*" + REFUSAL):
        jax.eval_shape(lambda: run(x, w, sgmm.quantize_weights(w)))


def test_rows_may_not_leave_the_sizes_of_their_group_scales():
    tokens = sgmm.Quantized(np.ones((8, 4), E4M3), group_scale=[1, 2], group_sizes=SIZES)
    specs = jax.tree.structure(tokens).unflatten([P("a"), P(), P()])
    with pytest.raises(ValueError, match=r"4 of its 8 rows.*inside shard_map"):
        jax.eval_shape(mapped(sgmm.Quantized.dequantize, 2, (specs,), P("a")), tokens)


def test_partial_blocks_survive_what_keeps_them_whole(rng):
    w, value = stored(rng, (2, 8, 448), E4M3, (1, 128))
    split = P(None, None, "a")
    specs = jax.tree.map(lambda _: split, w)

    def gathered(w):
        whole = jax.tree.map(lambda x, _: jax.lax.all_gather(x, "a", axis=2, tiled=True), w, specs)
        return whole.dequantize()

    tail = jax.tree.structure(w).unflatten([w.data[..., 384:], w.scale[..., 3:]])
    for actual, expected in [
        (jax.jit(mapped(sgmm.Quantized.dequantize, 2, P("a"), P("a")))(w), value),
        (jax.jit(mapped(gathered, 2, (specs,), P(), check_vma=False))(w), value),
        (tail.dequantize(), value[..., 384:]),
    ]:
        assert_within(np.asarray(actual), expected, 1e-6)


def test_shards_quantized_apart_are_used_apart(rng):
    x, columns = integers(rng, (8, 448)), P(None, "a")
    joined = jax.jit(mapped(sgmm.quantize, 2, columns, columns))(x)
    assert_equal(jax.jit(mapped(sgmm.Quantized.dequantize, 2, columns, columns))(joined), x)
    with pytest.raises(ValueError, match=REFUSAL):
        joined.dequantize()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_jit_may_shard_inside_a_block(rng, kind):
    w, value = stored(rng, (2, 8, 448), E4M3, (128, 128))
    x, mesh = integers(rng, (8, 448)), make_mesh(kind, a=2)
    with jax.set_mesh(mesh):
        w = jax.device_put(w.mT, P(None, None, "a"))
        y, whole = jax.jit(lambda w: (USES["ragged_dot"](x, w), w.dequantize()))(w)
    assert_within(np.asarray(y), product(x, value), 1e-5)
    assert_within(np.asarray(whole), value.mT, 1e-6)
