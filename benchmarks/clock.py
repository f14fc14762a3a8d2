"""Times calls that run back to back, with CUDA events on the stream that runs them."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

ROUNDS, CALLS, PAUSE_SECONDS = 5, 10, 0.05
# About 3 ms of fills go ahead of a round. After a pause, the first JAX dispatch of anything takes
# most of a millisecond, which would otherwise count as time of the GPU.
LEAD_FILLS, LEAD_BYTES = 8, 1 << 30


def median_seconds(run: Callable[[], Any], find_stream: Callable[[], int]) -> float:
    """The time of one call of `run`, whose GPU work goes to the stream that `find_stream` gives."""
    jax.block_until_ready([run(), run()])
    if jax.default_backend() == "gpu":
        time_round = functools.partial(_gpu().time_round, c_void_p(find_stream()))
    else:
        time_round = _time_round_on_host
    rounds = []
    for _ in range(ROUNDS):
        time.sleep(PAUSE_SECONDS)
        rounds.append(time_round(run) / CALLS)
    return statistics.median(rounds)


@functools.cache
def jax_stream() -> int:
    streams = []
    ask = buffer_callback(
        lambda context, _: streams.append(context.stream), jax.ShapeDtypeStruct((1,), "float32")
    )
    jax.block_until_ready(jax.jit(ask)())
    return streams[0]


def _time_round_on_host(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready([run() for _ in range(CALLS)])
    return time.perf_counter() - start


class _Gpu:
    """The first GPU, through the driver, so that one clock serves JAX and PyTorch."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context, self._ballast, self._start, self._end = (c_void_p() for _ in range(4))
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", byref(self._ballast), c_size_t(LEAD_BYTES))
        self._call("cuEventCreate", byref(self._start), 0)
        self._call("cuEventCreate", byref(self._end), 0)

    def time_round(self, stream: c_void_p, run: Callable[[], Any]) -> float:
        self._call("cuCtxSynchronize")
        for _ in range(LEAD_FILLS):
            self._call("cuMemsetD32Async", self._ballast, 0, c_size_t(LEAD_BYTES // 4), stream)
        self._call("cuEventRecord", self._start, stream)
        for _ in range(CALLS):
            run()
        self._call("cuEventRecord", self._end, stream)
        self._call("cuEventSynchronize", self._end)
        milliseconds = c_float()
        self._call("cuEventElapsedTime", byref(milliseconds), self._start, self._end)
        return milliseconds.value / 1000

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")


_gpu = functools.cache(_Gpu)
