"""Meshes, and running a function on one while recording the collectives that it compiles to."""

import contextlib
import re
from typing import NamedTuple

import jax
import numpy as np
from checks import assert_within
from harness import to_host
from jax.sharding import AxisType, NamedSharding

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # of one device's result


def make_mesh(kind, devices=None, **sizes):
    """A mesh whose axes are all "auto" or all "explicit", or "mixed" with the first Explicit."""
    auto, explicit = AxisType.Auto, AxisType.Explicit
    types = {"auto": [auto] * 3, "explicit": [explicit] * 3, "mixed": [explicit, auto, auto]}[kind]
    devices = np.array((devices or jax.devices("cpu"))[: np.prod(list(sizes.values()))])
    shaped = devices.reshape(list(sizes.values()))
    return jax.sharding.Mesh(shaped, tuple(sizes), axis_types=tuple(types[: len(sizes)]))


def shardings(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def collectives(compiled):
    """The collectives on real data; those on group bounds, a few integers, are left out."""
    return {
        Collective(kind, tuple(int(size) for size in shape.split(",") if size))
        for results, kind in _COLLECTIVE.findall(compiled.as_text())
        for dtype, shape in _ARRAY.findall(results)
        if dtype not in ("s32", "u32", "pred")
    }


def run_sharded(function, mesh, specs, args, out_specs=None, context=True):
    """The results of `function` on arguments sharded by `specs`, and its collectives."""
    args = jax.device_put(args, shardings(mesh, specs))
    options = {} if out_specs is None else {"out_shardings": shardings(mesh, out_specs)}
    if mesh.devices.flat[0].platform == "cpu":
        options["compiler_options"] = {"xla_backend_optimization_level": 0}
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        jitted = jax.jit(function, **options)
        # Not a call of the executable, which in jax 0.10 refuses FP4 arrays for their layout.
        return jitted(*args), collectives(jitted.lower(*args).compile())


def with_gradients(function, count):
    """A function of `(dy, *args)` that gives the result and the first `count` gradients."""

    def both(dy, *args):
        result, pull_back = jax.vjp(lambda *first: function(*first, *args[count:]), *args[:count])
        return result, *pull_back(dy.astype(result.dtype))

    return both


def assert_trees_close(actual, expected, bound=1e-5):
    leaves = (jax.tree.leaves(to_host(tree)) for tree in (actual, expected))
    for index, (one, other) in enumerate(zip(*leaves, strict=True)):
        assert one.dtype == other.dtype
        assert_within(one, other.astype(np.float64), bound, f"result {index}")
