"""The kernels of one training step, in the order that they ran."""

import tempfile
from pathlib import Path

import jax

from benchmarks import workloads
from benchmarks.measure import SEED, Entry, compile_program
from benchmarks.problems import Mlp, RoutedLayer
from benchmarks.results import grid

STEPS = {w.name: (Mlp, w) for w in workloads.LAYERS} | {
    "moe_layer": (RoutedLayer, workloads.MIXTURES[0])
}


def kernel_table(name: str, shrink: int) -> str:
    kind, workload = STEPS[name]
    problem = kind(workload.shrunk(shrink))
    step = compile_program(Entry(problem, "blockwise")).step
    inputs, _ = jax.jit(problem.make)(SEED)
    operands = (*inputs, jax.device_put(problem.routing()))
    jax.block_until_ready(step(*operands))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(step(*operands))
        (path,) = Path(folder).rglob("*.xplane.pb")
        kernels = _kernels(jax.profiler.ProfileData.from_file(str(path)))
    lines = [[f"{nanoseconds / 1000:.0f}", kernel[:100]] for _, nanoseconds, kernel in kernels]
    total = sum(nanoseconds for _, nanoseconds, _ in kernels)
    return grid([["us", f"kernel of {name}"], *lines, [f"{total / 1000:.0f}", "total"]])


def _kernels(profile: jax.profiler.ProfileData) -> list[tuple[float, float, str]]:
    return sorted(
        (event.start_ns, event.duration_ns, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
