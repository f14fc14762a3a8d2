"""`one_of_two_processes.py PORT INDEX`: this process's half of a layer, against the oracle."""

import sys

import jax
import numpy as np
import training
from checks import assert_within
from jax.sharding import AxisType, NamedSharding
from layouts import routings, specs_of

from jax_sgmm import Parallel

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]))
mesh = jax.make_mesh((2, 2), ("process", "local"), (AxisType.Auto,) * 2)
rng = np.random.default_rng(0)
arrays, dy, ids = training.layer_inputs(rng, 48, 2, 4, 32, 16)


def placed(array, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


for exchange, recipe, bound in (("all_gather", None, 1e-5), ("all_to_all", "blockwise", 0.12)):
    parallel = Parallel(
        tokens=("process", "local"),
        experts="process",
        fsdp="local",
        exchange=exchange,
        capacity_factor=0.9,
    )
    specs = specs_of(parallel)
    step = jax.jit(
        training.layer_step(recipe=recipe, parallel=parallel),
        out_shardings=NamedSharding(mesh, jax.P()),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    for routing in routings(rng, ids.shape, 4):
        on_mesh = {name: placed(array, specs[name]) for name, array in arrays.items()}
        results = step(on_mesh, placed(dy, specs["x"]), placed(routing, specs["x"]))
        for name, value in training.expected_layer(arrays, dy, routing).items():
            assert_within(np.asarray(results[name]), value, bound, name)
