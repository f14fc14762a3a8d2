"""Running `moe_layer` in a layout, in each of the ways that a user can."""

import jax
import numpy as np
import training
from harness import to_host
from jax.sharding import PartitionSpec as P
from sharded import make_mesh, shardings

from jax_sgmm import Parallel, moe_layer

MESH = {"a": 2, "b": 2, "c": 2}
LAYOUTS = {
    "experts": Parallel(tokens=("a", "b"), experts=("a", "b")),
    "data and experts": Parallel(tokens=("a", "b", "c"), experts=("c", "a")),
    "experts beside the tokens": Parallel(tokens="a", experts=("b", "c")),
    "experts partly beside the tokens": Parallel(tokens=("b", "a"), experts=("a", "c")),
    "data": Parallel(tokens=("a", "b")),
    "width": Parallel(width=("a", "b")),
    "sequence and width": Parallel(tokens=("a", "b"), width="b"),
    "fsdp": Parallel(tokens=("a", "b"), fsdp=("a", "b")),
    "fsdp beside the tokens": Parallel(tokens="a", fsdp=("b", "a")),
    "experts and width": Parallel(tokens=("a", "b"), experts="a", width=("b", "c")),
    "all four": Parallel(tokens=("a", "b"), experts="b", width="c", fsdp="a"),
}
# "typed" leaves `parallel`'s axes to the types, and "anywhere" passes arrays in another layout.
WAYS = {
    "auto": "auto",
    "typed": "explicit",
    "shard_map": "explicit",
    "anywhere": "explicit",
    "unchecked shard_map": "auto",
    "mixed": "mixed",
}


def specs_of(parallel):
    """The spec of each of the layer's arrays, by name."""
    experts, width, fsdp = (a or None for a in (parallel.experts, parallel.width, parallel.fsdp))
    tokens = parallel.tokens if isinstance(parallel.tokens, P) else P(parallel.tokens or None)
    return {
        "x": tokens,
        "gates": tokens,
        "w_in": P(experts, fsdp, width),
        "w_out": P(experts, width, fsdp),
        "b_in": P(experts, width),
        "b_out": P(experts),
        "lora_a_in": P(experts, fsdp),
        "lora_b_in": P(experts, None, width),
        "lora_a_out": P(experts, width),
        "lora_b_out": P(experts, None, fsdp),
    }


def layer_in(way, parallel, layer=moe_layer, **options):
    """`(arrays, ids) -> y`, for whole arrays."""
    specs = specs_of(parallel)
    if way == "typed":
        parallel = type(parallel)(
            exchange=parallel.exchange, capacity_factor=parallel.capacity_factor
        )

    def run(arrays, ids):
        return layer(expert_ids=ids, **arrays, parallel=parallel, **options)

    def on_shards(arrays, ids):
        in_specs = {name: specs[name] for name in arrays}, specs["x"]
        checked = way == "shard_map"
        mapped = jax.shard_map(run, in_specs=in_specs, out_specs=specs["x"], check_vma=checked)
        return mapped(arrays, ids)

    return on_shards if "shard_map" in way else run


def compile_step(way, parallel, sizes, arrays, dy, devices=None, **options):
    """`ids -> {"y": ..., name: gradient}` on a mesh of `sizes`, as NumPy arrays."""
    mesh, specs = make_mesh(WAYS[way], devices, **sizes), specs_of(parallel)
    if way == "anywhere":
        specs = dict.fromkeys(specs, P())
    placed = {name: jax.device_put(a, shardings(mesh, specs[name])) for name, a in arrays.items()}
    layer, rows = layer_in(way, parallel, **options), shardings(mesh, specs["x"])
    step = training.with_gradients(lambda ids, **arrays: layer(arrays, ids))
    quick = {} if devices else {"xla_backend_optimization_level": 0}
    step = jax.jit(step, compiler_options=quick)

    def run(ids):
        with jax.set_mesh(mesh):
            results = step(placed, *jax.device_put((dy, ids), rows))
        if mesh.explicit_axes and not mesh.auto_axes:
            for name, array in placed.items():
                types = jax.tree.map(lambda a: jax.typeof(a).sharding, (array, results[name]))
                assert types[0] == types[1], name
        return training.join_halves(to_host(results))

    return run


def routings(rng, shape, experts):
    """Even with strays, all on one expert, and absent."""
    even = rng.integers(-2, experts + 2, shape, np.int32)
    even.flat[:2] = -(2**31), 2**31 - 1
    return even, np.full(shape, experts - 2, np.int32), np.full(shape, -1, np.int32)
