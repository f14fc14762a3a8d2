"""The program of each process that `ranks.py` starts.

A job's `prepare(folder)` compiles without any collective, and returns a function that gives the
job's results. Threads prepare later jobs while the earlier ones run.
"""

import faulthandler
import functools
import gc
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from ranks import DEVICES, LOOPBACK, POLLING_INTERVAL, Report, Shards, report_path

from jax_sgmm import FallbackWarning

COMPILING_THREADS = 3


def exit_with_launcher():
    """The pipe closes when the launcher ends, even if that is killed."""
    sys.stdin.buffer.read()
    os._exit(1)


def connect(settings):
    address = f"{LOOPBACK}:{settings.port}"
    jax.config.update("jax_num_cpu_devices", DEVICES // settings.ranks)
    jax.distributed.initialize(
        address,
        settings.ranks,
        settings.rank,
        local_device_ids=settings.gpu,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # No public option keeps Gloo from listening on the address of the host's name.
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=LOOPBACK)
    cpu_client = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", cpu_client, fail_quietly=False)
    assert jax.device_count() == DEVICES


def wait_for_all_ranks(settings, name):
    """A rank that waited inside a collective would keep the GPU busy."""
    paths = [settings.folder / f"{name}.{rank}.ready" for rank in range(settings.ranks)]
    paths[settings.rank].touch()
    while not all(path.exists() for path in paths):
        time.sleep(POLLING_INTERVAL)


def to_shards(leaf):
    return Shards(leaf) if isinstance(leaf, jax.Array) else leaf


def run_job(settings, name, prepared):
    prepared.exception()  # which waits
    wait_for_all_ranks(settings, name)
    print(f"{time.strftime('%X')} running {name}")
    try:
        report = Report(jax.tree.map(to_shards, prepared.result()()))
    except Exception:
        report = Report(error=traceback.format_exc())
    print(f"{time.strftime('%X')} ended {name}")
    path = report_path(settings.folder, name, settings.rank)
    path.with_suffix(".partial").write_bytes(pickle.dumps(report))
    path.with_suffix(".partial").rename(path)


def main():
    gc.set_threshold(50_000)  # tracing makes many small objects, and few of them form cycles
    warnings.simplefilter("error", FallbackWarning)
    settings = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_launcher, daemon=True).start()
    # This watchdog prints each thread's stack and exits, even if a hung call holds the GIL.
    restart_watchdog = functools.partial(
        faulthandler.dump_traceback_later, settings.patience, exit=True
    )
    restart_watchdog()
    connect(settings)
    own_folder = settings.folder / str(settings.rank)
    with ThreadPoolExecutor(COMPILING_THREADS) as pool:
        futures = [pool.submit(job.prepare, own_folder / n) for n, job in settings.jobs.items()]
        for name, prepared in zip(settings.jobs, futures, strict=True):
            restart_watchdog()
            run_job(settings, name, prepared)
    # The others may still need this rank, so it stays until the launcher ends them all.
    faulthandler.cancel_dump_traceback_later()
    threading.Event().wait()


if __name__ == "__main__":
    main()
