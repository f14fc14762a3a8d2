"""The layouts, and a training step of each."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_sgmm import LoRA, Parallel, Quantized, moe_layer, quantize

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""


class Model(NamedTuple):
    """One layer, and the number of devices that it runs on."""

    devices: int
    tokens: int  # over the number of devices
    k: int
    experts: int
    hidden: int
    width: int


QWEN, DEEPSEEK = Model(8, 8192, 8, 128, 2048, 768), Model(64, 4096, 8, 256, 7168, 2048)
# The specs of the tokens, of gate and up, and of w_out.
SPECS = {
    "experts": (P("a"), P("a"), P("a")),
    "data": (P("a"), P(), P()),
    "fsdp": (P("a"), P(None, "a"), P(None, None, "a")),
    "width": (P(), P(None, None, "a"), P(None, "a")),
    "nodes": (P(("node", "gpu")),) * 3,
}
NODE = 8  # GPUs
EXPERT_PARALLEL = Parallel(tokens="a", experts="a")


class Layout(NamedTuple):
    """One row of the table."""

    split: str
    axes: str  # "Auto", "Explicit" or "shard_map"
    parallel: Parallel | None = None
    recipe: Any = "blockwise"
    weights: Any = jnp.bfloat16
    model: Model = QWEN
    rank: int = 0  # if not 0, the weights are frozen in FP8, and adapters of this rank are trained
    layers: int = 1  # with more, they form a residual stack, whose result is also its `dy`

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis."""
        devices = self.model.devices
        return {"node": devices // NODE, "gpu": NODE} if self.split == "nodes" else {"a": devices}


def over_nodes(**options: Any) -> Layout:
    """deepseek-v3, with its tokens and experts split over nodes and then over their GPUs."""
    parallel = Parallel(tokens=("node", "gpu"), experts=("node", "gpu"), **options)
    return Layout("nodes", "shard_map", parallel, model=DEEPSEEK)


LAYOUTS = {
    "experts, in `shard_map`": Layout("experts", "shard_map", EXPERT_PARALLEL),
    "experts, Explicit": Layout("experts", "Explicit"),
    "experts, Auto with `parallel`": Layout("experts", "Auto", EXPERT_PARALLEL),
    "experts, Explicit, adapters on frozen FP8": Layout("experts", "Explicit", rank=16),
    "data parallel, Auto": Layout("data", "Auto"),
    "FSDP, Explicit": Layout("fsdp", "Explicit"),
    "FSDP, Explicit, float32 weights": Layout("fsdp", "Explicit", weights=jnp.float32),
    "FSDP, Auto": Layout("fsdp", "Auto"),
    "FSDP, Auto with `parallel`": Layout("fsdp", "Auto", Parallel(tokens="a", fsdp="a")),
    "FSDP, Explicit, `rowwise`": Layout("fsdp", "Explicit", recipe="rowwise"),
    "width, Explicit": Layout("width", "Explicit"),
    "deepseek-v3, experts over 64": Layout("experts", "shard_map", EXPERT_PARALLEL, model=DEEPSEEK),
    "deepseek-v3, two levels": over_nodes(exchange=("all_gather", "all_to_all")),
    "deepseek-v3, two all-to-alls": over_nodes(
        exchange=("all_to_all", "all_to_all"), capacity_factor=(0.52, 2.0)
    ),
    "three layers, FSDP": Layout("fsdp", "Explicit", layers=3),
    "three layers, FSDP, Auto": Layout("fsdp", "Auto", layers=3),
    "three layers, experts": Layout("experts", "Explicit", layers=3),
}


def simulated_mesh(sizes: dict[str, int], kind: AxisType) -> Mesh:
    """A mesh of H100s in nodes of eight, for which programs compile but do not run."""
    jax.devices()  # which loads the CUDA plugin
    count = math.prod(sizes.values())
    nodes = f"1x{math.ceil(count / NODE)}x{NODE}"
    topology = topologies.get_topology_desc(platform="cuda", topology=nodes, target_config=_H100)
    devices = np.reshape(topology.devices[:count], list(sizes.values()))
    return Mesh(devices, tuple(sizes), (kind,) * len(sizes))


def frozen(weight: jax.ShapeDtypeStruct) -> Quantized:
    """The type of a stack that is split by expert, once it is stored in blocks of FP8."""
    stored = jax.eval_shape(lambda w: quantize(w, axis=-2), weight)
    return jax.tree.map(lambda leaf: leaf.update(sharding=weight.sharding), stored)


def compile_step(layout: Layout) -> jax.stages.Compiled:
    """The result and all gradients of a layer with `(gate, up)`, each split like its input."""
    devices, tokens, k, experts, hidden, width = layout.model
    mesh = simulated_mesh(
        layout.mesh, AxisType.Auto if layout.axes == "Auto" else AxisType.Explicit
    )
    rows, w_in, w_out = SPECS[layout.split]

    def array(spec: P, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    x = array(rows, jnp.bfloat16, devices * tokens, hidden)
    ids, gates = (array(rows, dtype, devices * tokens, k) for dtype in (jnp.int32, jnp.float32))
    half = array(w_in, layout.weights, experts, hidden, width)
    weights = (half, half), array(w_out, layout.weights, experts, width, hidden)

    def factors(weight: jax.ShapeDtypeStruct) -> tuple[jax.ShapeDtypeStruct, ...]:
        (_, k, n), rank = weight.shape, layout.rank
        shapes = (experts, k, rank), (experts, rank, n)
        return tuple(array(weight.sharding.spec, weight.dtype, *shape) for shape in shapes)

    def layer(ids: jax.Array, x: jax.Array, gates: jax.Array, *weights: Any) -> jax.Array:
        return moe_layer(x, ids, gates, *weights, recipe=layout.recipe, parallel=layout.parallel)

    specs = (rows, rows, rows, w_in, w_out)
    on_shards = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=rows)
    run = on_shards if layout.axes == "shard_map" else layer

    def step(ids: jax.Array, dy: jax.Array, trained: Any, bases: Any) -> Any:
        def forward(x: jax.Array, gates: jax.Array, weights: Any) -> jax.Array:
            if bases:
                weights = jax.tree.map(
                    lambda base, pair: LoRA(base, *pair),
                    bases,
                    weights,
                    is_leaf=lambda node: isinstance(node, Quantized),
                )
            if layout.layers == 1:
                return run(ids, x, gates, *weights)
            for index, of_layer in enumerate(weights):
                x += run((ids + index) % experts, x, gates, *of_layer)
            return x

        y, backward = jax.vjp(forward, *trained)
        return y, backward(dy if layout.layers == 1 else y)

    weights = weights if layout.layers == 1 else [weights] * layout.layers
    trained = x, gates, jax.tree.map(factors, weights) if layout.rank else weights
    results = jax.tree.map(lambda leaf: leaf.sharding, (x, trained))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        bases = jax.tree.map(frozen, weights) if layout.rank else None
        traced = jax.jit(step, out_shardings=results).trace(ids, x, trained, bases)
        return traced.lower(lowering_platforms=("cuda",)).compile()
