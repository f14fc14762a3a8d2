"""A layout that cannot work is refused, with the name of its field."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from oracle import F32
from sharded import make_mesh

from jax_sgmm import Parallel, grouped_dense, moe_layer, moe_mlp, quantize

pytestmark = pytest.mark.usefixtures("cpu")

ARRAYS = {
    "x": np.ones((6, 6), F32),
    "expert_ids": np.zeros((6, 2), np.int32),
    "gates": np.ones((6, 2), F32),
    "w_in": np.ones((6, 6, 12), F32),
    "w_out": np.ones((6, 6, 6), F32),
}


def test_it_is_a_value():
    one, other = Parallel(tokens="a", experts=["a"]), Parallel(tokens=("a",), experts="a")
    assert one == other == pickle.loads(pickle.dumps(one))
    assert hash(one) == hash(other)
    with pytest.raises(AttributeError):
        one.tokens = "b"


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"tokens": ("a", "a")}, ValueError, "tokens.*'a' twice"),
        ({"tokens": P("a", ("b", "a"))}, ValueError, "tokens.*'a' twice"),
        ({"experts": "a", "fsdp": ("b", "a")}, ValueError, "experts and fsdp.*'a'"),
        ({"width": P("a")}, TypeError, "width"),
        ({"exchange": "ring"}, ValueError, "exchange.*'ring'"),
        ({"exchange": ("all_gather", "ring")}, ValueError, "exchange.*'ring'"),
        ({"exchange": ()}, ValueError, "one entry for each axis"),
        ({"experts": "a", "exchange": ("all_gather",) * 2}, ValueError, "one entry for each axis"),
        ({"experts": ("a", "b"), "capacity_factor": (1, 2)}, ValueError, "give both a tuple"),
        ({"exchange": (None, None), "capacity_factor": (1, 0)}, ValueError, "capacity_factor"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor"),
        ({"capacity_factor": float("nan")}, ValueError, "capacity_factor"),
        ({"capacity_factor": "2"}, TypeError, "capacity_factor"),
        ({"mesh": "a"}, TypeError, "mesh"),
    ],
)
def test_fields(fields, error, words):
    with pytest.raises(error, match=words):
        Parallel(**fields)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("field", ["tokens", "experts", "width", "fsdp"])
def test_axes_must_exist_and_divide(kind, field):
    with jax.set_mesh(make_mesh(kind, a=4)):
        with pytest.raises(ValueError, match=f"parallel's {field}.*4 devices.*divide 6"):
            moe_layer(**ARRAYS, parallel=Parallel(**{field: "a"}))
        with pytest.raises(ValueError, match=f"parallel's {field}.*'b'.*only"):
            moe_layer(**ARRAYS, parallel=Parallel(**{field: "b"}))


def test_a_mesh_out_of_sight_names_both_remedies():
    with pytest.raises(ValueError, match=r"jax\.set_mesh.*Parallel\(mesh="):
        moe_layer(**ARRAYS, parallel=Parallel(tokens="a"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"parallel": Parallel(tokens=P(None, "a"))}, "tokens.*leading"),
        (lambda: {"parallel": Parallel(), "axis_name": "a"}, "axis_name and parallel"),
        (lambda: {"parallel": Parallel(mesh=make_mesh("auto", b=2))}, "mesh.*one mesh"),
        (
            lambda: {"parallel": Parallel(width="a"), "activation": lambda rows: rows[:, :6]},
            "width.*activation",
        ),
        (
            lambda: {"parallel": Parallel(width="a"), "w_out": quantize(ARRAYS["w_out"], axis=1)},
            "width.*blocks",
        ),
    ],
)
def test_under_jit(options, words):
    arguments = ARRAYS | options()
    with jax.set_mesh(make_mesh("auto", a=2)), pytest.raises(ValueError, match=words):
        moe_layer(**arguments)


@pytest.mark.parametrize(
    ("parallel", "words"),
    [(Parallel(width="a"), r"width.*\(gate, up\)"), (Parallel(tokens="b"), "tokens.*axis_names")],
)
def test_inside_shard_map(parallel, words):
    def layer(arrays):
        return moe_layer(**arrays, parallel=parallel)

    mapped = jax.shard_map(layer, in_specs=P(), out_specs=P(), axis_names={"a"})
    with jax.set_mesh(make_mesh("auto", a=2, b=2)), pytest.raises(ValueError, match=words):
        jax.eval_shape(mapped, ARRAYS)


def on_shards(function, specs):
    """`function(**ARRAYS)` in a `shard_map` over "a", with `specs` for some of them."""
    in_specs = ({name: specs.get(name, P()) for name in ARRAYS},)
    mapped = jax.shard_map(
        lambda arrays: function(**arrays)[None], in_specs=in_specs, out_specs=P("a")
    )
    with jax.set_mesh(make_mesh("auto", a=2)):
        return jax.eval_shape(mapped, ARRAYS)


BY_EXPERT = {"w_in": P("a"), "w_out": P("a")}
BY_WIDTH = {"w_in": P(None, None, "a"), "w_out": P(None, "a")}
BY_TOKEN = dict.fromkeys(("x", "expert_ids", "gates"), P("a"))


@pytest.mark.parametrize(
    ("parallel", "specs", "words"),
    [
        (Parallel(width="a"), {}, "width.*same weights"),
        (Parallel(experts="a"), {}, "experts.*same weights"),
        (Parallel(tokens="a", experts="a"), BY_TOKEN, "experts.*same weights"),
        (Parallel(experts="a"), BY_EXPERT | BY_TOKEN, "experts.*tokens too"),
        (Parallel(width="a"), BY_WIDTH | BY_TOKEN, "width.*tokens too"),
    ],
)
def test_a_layout_that_the_types_contradict(parallel, specs, words):
    def layer(w_in, **arrays):
        return moe_layer(w_in=tuple(jnp.split(w_in, 2, axis=2)), **arrays, parallel=parallel)

    with pytest.raises(ValueError, match=words):
        on_shards(layer, specs)


SORTED_OR_ROUTED = [
    moe_layer,
    lambda x, w_in, w_out, **_: moe_mlp(x, w_in, w_out, [1] * 6),
    lambda x, w_in, w_out, **_: moe_mlp(x, quantize(w_in, axis=1), w_out, [1] * 6),
    lambda x, w_in, w_out, **_: moe_mlp(x, w_in, w_out, [1] * 6, activation=jax.nn.glu),
    lambda x, w_in, **_: grouped_dense(x, w_in, [1] * 6, activation="geglu"),
]


@pytest.mark.parametrize("layer", SORTED_OR_ROUTED)
def test_a_joined_weight_that_is_split_along_its_width(layer):
    with pytest.raises(ValueError, match=r"w(_in)?=\(gate, up\)"):
        on_shards(layer, BY_WIDTH)

    def with_own_rows(x, **arrays):
        return layer(x=jax.lax.pcast(x, "a", to="varying"), **arrays)

    assert on_shards(with_own_rows, BY_WIDTH).shape[:2] == (2, 6)
