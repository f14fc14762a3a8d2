"""Starting the processes of one distributed JAX program on this machine, and reading their results.

Each process, or rank, runs `rank.py`. Together they have four devices: a GPU each for four ranks,
which talk through NCCL, or two CPU devices each for two, which talk through Gloo. All of their
sockets are on the loopback interface.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from programs import python_environment

DEVICES = 4
LOOPBACK = "127.0.0.1"
PATIENCE = 300  # seconds, for the start and for each job
POLLING_INTERVAL = 0.02


class Settings(NamedTuple):
    """What a rank reads from its standard input."""

    rank: int
    ranks: int
    gpu: int | None
    port: int
    folder: Path
    jobs: dict  # by name, in the order in which they run
    patience: float


class Shards:
    """The parts of an array that one rank holds."""

    def __init__(self, array):
        self.shape, self.dtype = array.shape, array.dtype
        self.parts = [(shard.index, np.asarray(shard.data)) for shard in array.addressable_shards]


class Report(NamedTuple):
    """What a rank writes when a job has ended."""

    results: object = None  # with `Shards` in place of each JAX array
    error: str | None = None


def report_path(folder, job, rank):
    return folder / f"{job}.{rank}.report"


def _joined(*of_ranks):
    """A whole array from its `Shards`, whose copies must be equal. Other values become a list."""
    if not isinstance(of_ranks[0], Shards):
        return list(of_ranks)
    parts = [part for shards in of_ranks for part in shards.parts]
    whole = np.empty(of_ranks[0].shape, of_ranks[0].dtype)
    for index, part in parts:
        whole[index] = part
    for index, part in parts:
        assert whole[index].tobytes() == part.tobytes(), f"the copies of shard {index} differ"
    return whole


class Ranks(NamedTuple):
    processes: list[subprocess.Popen]
    folder: Path
    jobs: dict

    def results(self, job):
        """Wait for a job, and join its results. A rank that waits too long ends by itself."""
        paths = [report_path(self.folder, job, rank) for rank in range(len(self.processes))]
        while True:
            has_died = any(process.poll() is not None for process in self.processes)
            if all(path.exists() for path in paths):
                break
            if has_died:
                self.stop()
                pytest.fail(f"A rank ended before {job!r} did.\n{self._logs()}", pytrace=False)
            time.sleep(POLLING_INTERVAL)
        reports = [pickle.loads(path.read_bytes()) for path in paths]
        if errors := [f"rank {i}: {r.error}" for i, r in enumerate(reports) if r.error]:
            pytest.fail("\n".join(errors), pytrace=False)
        return jax.tree.map(_joined, *(report.results for report in reports))

    def stop(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait(PATIENCE)
            process.stdin.close()

    def _logs(self):
        return "\n".join(
            f"--- rank {rank}, status {process.returncode}\n"
            + (self.folder / f"{rank}.log").read_text(errors="replace")[-5000:]
            for rank, process in enumerate(self.processes)
        )


def _environment(rank, gpus):
    # gRPC would send its connections to a proxy.
    variables = {k: v for k, v in python_environment().items() if not k.lower().endswith("_proxy")}
    if not gpus:
        return variables | {"JAX_PLATFORMS": "cpu"}
    variables |= {
        "JAX_PLATFORMS": "cuda,cpu",
        # Ranks share the work of autotuning, so they would have to compile in the same order.
        "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false "
        f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}",
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_NET": "Socket",
        "NCCL_RAS_ENABLE": "0",  # or it would listen on a fixed port
    }
    if gpus < DEVICES:
        # NCCL lets a host use each GPU once, so ranks that share a GPU name different hosts.
        variables |= {"NCCL_HOSTID": f"host{rank // gpus}", "NCCL_MAX_NCHANNELS": "1"}
    return variables


@contextlib.contextmanager
def started(jobs, folder, gpus=0, patience=PATIENCE):
    """Ranks that run `jobs` on this machine's `gpus`, or with none on its CPU."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    ranks, count = Ranks([], folder, jobs), DEVICES if gpus else 2
    try:
        for rank in range(count):
            with open(folder / f"{rank}.log", "w") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-u", Path(__file__).with_name("rank.py")],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=_environment(rank, gpus),
                )
            ranks.processes.append(process)
            gpu = rank % gpus if gpus else None
            pickle.dump(Settings(rank, count, gpu, port, folder, jobs, patience), process.stdin)
            process.stdin.flush()
        yield ranks
    finally:
        ranks.stop()
