"""Compiling, checking and timing contenders."""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.clock import jax_stream, median_seconds
from benchmarks.contenders import CONTENDERS, Program, TorchPeer
from benchmarks.problems import Problem, worst_error

SELF_COMPILING = ("deepgemm", "sglang", "humming")
SEED = np.uint32(1)
PEER_COMPILERS = 7  # each holds a workload's operands on the device


class Entry(NamedTuple):
    """One contender on one problem."""

    problem: Problem
    name: str

    @property
    def contender(self) -> Program | TorchPeer:
        return CONTENDERS[self.problem.job][self.name]


class Timing(NamedTuple):
    """What was measured, or else why it could not be."""

    seconds: float | None = None
    error: float | None = None
    residual_bytes: int | None = None
    memory_bytes: int | None = None  # inputs, results and temporaries
    failure: str | None = None


class Executables(NamedTuple):
    """A `Program`, compiled for one problem."""

    prepare: jax.stages.Compiled
    step: jax.stages.Compiled
    sample: jax.stages.Compiled
    residual_bytes: int | None


def measure(entries: list[Entry]) -> Iterator[tuple[Entry, Timing]]:
    """Check and time each entry, problem by problem. A failure does not stop the others."""
    problems = list(dict.fromkeys(entry.problem for entry in entries))
    makers, programs = _compile_ahead(problems, entries)
    for problem in problems:
        load = functools.cache(functools.partial(_load, problem, makers[problem]))
        for entry in (entry for entry in entries if entry.problem == problem):
            try:
                if entry in programs:
                    timing = _time_program(entry, programs[entry].result(), *load())
                else:
                    timing = _time_torch(entry, *load())
            except Exception as error:
                timing = Timing(failure=f"{type(error).__name__}: {error}")
            yield entry, timing


def compile_program(entry: Entry) -> Executables:
    program, problem = entry.contender, entry.problem
    inputs, _ = jax.eval_shape(problem.make, SEED)
    prepare = _compile_untimed(program.prepare, *inputs, problem.routing())
    operands = prepare.out_info
    with program.context():
        step = jax.jit(program.step).lower(*operands).compile()
    residual_bytes = None
    if program.residuals:
        residuals = jax.tree.leaves(jax.eval_shape(program.residuals, *operands))
        residual_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in residuals)
    sample = _compile_untimed(lambda result: problem.sample(program.restore(result)), step.out_info)
    return Executables(prepare, step, sample, residual_bytes)


def _compile_untimed(function: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    return jax.jit(function).lower(*args).compile({"xla_gpu_autotune_level": 0})


def _compile_ahead(
    problems: list[Problem], entries: list[Entry]
) -> tuple[dict[Problem, Future], dict[Entry, Future]]:
    """Compile everything in parallel, and finish before anything is timed."""
    with ThreadPoolExecutor() as pool:
        peers = pool.submit(_compile_peers, entries)
        makers = {p: pool.submit(_compile_untimed, p.make, SEED) for p in problems}
        ours = [entry for entry in entries if isinstance(entry.contender, Program)]
        programs = {entry: pool.submit(compile_program, entry) for entry in ours}
    if peers.exception():
        print(f"Peers will compile one by one, after {peers.exception()!r}", flush=True)
    return makers, programs


def _compile_peers(entries: list[Entry]) -> None:
    """Fill the peers' disk caches from other processes, and Inductor's from this one."""
    if jax.default_backend() != "gpu":
        return
    jobs = [
        (peer.module, peer.function, entry.problem.shapes(), entry.problem.routing())
        for entry in entries
        if isinstance(peer := entry.contender, TorchPeer)
    ]
    if not jobs:
        return
    from benchmarks.peers import dry_run

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(PEER_COMPILERS, spawn) as pool:
        pending = [pool.submit(dry_run, *job) for job in jobs if job[0] in SELF_COMPILING]
        for job in jobs:
            if job[1] in ("bf16_mlp", "bf16_layer"):
                dry_run(*job)
    for future in pending:
        future.result()


def _load(problem: Problem, maker: Future) -> tuple[list[jax.Array], list[np.ndarray]]:
    inputs, probed = jax.block_until_ready(maker.result()(SEED))
    return inputs, problem.expect(*_on_host(probed))


def _on_host(arrays: list[jax.Array]) -> list[np.ndarray]:
    return [np.asarray(array).astype(np.float32) for array in arrays]


def _time_program(
    entry: Entry, compiled: Executables, inputs: list[jax.Array], expected: list[np.ndarray]
) -> Timing:
    operands = compiled.prepare(*inputs, entry.problem.routing())
    run = functools.partial(compiled.step, *operands)
    error = _checked(entry, _on_host(compiled.sample(run())), expected)
    use = compiled.step.memory_analysis()
    memory = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    seconds = median_seconds(run, jax_stream) / entry.problem.repeats()
    return Timing(seconds, error, compiled.residual_bytes, memory)


def _time_torch(entry: Entry, inputs: list[jax.Array], expected: list[np.ndarray]) -> Timing:
    import torch

    from benchmarks import peers

    peer, problem = entry.contender, entry.problem
    peers.release()
    tensors = [torch.from_dlpack(array) for array in inputs]
    call = peers.build(peer.module, peer.function, tensors, problem.routing())
    samples = [part.float().cpu().numpy() for part in problem.sample(call.unpad(call.run()))]
    error = _checked(entry, samples, expected)
    seconds = median_seconds(call.run, peers.stream) / problem.repeats()
    return Timing(seconds, error, call.residual_bytes)


def _checked(entry: Entry, samples: list[np.ndarray], expected: list[np.ndarray]) -> float:
    error, tolerance = worst_error(samples, expected), entry.contender.tolerance
    if not error <= tolerance:
        raise ArithmeticError(f"wrong result: a row is off by {error:.3g}, past {tolerance}")
    return error
