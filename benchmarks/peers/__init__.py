"""Peers that run on PyTorch tensors. Each function lays out its inputs, untimed, as a `Call`."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

E4M3_MAX = 448


class Call(NamedTuple):
    """What is timed, and how to bring its result into the library's layout."""

    run: Callable[[], Any]
    unpad: Callable[[Any], Any] = lambda result: result
    residual_bytes: int | None = None


def build(module: str, function: str, inputs: list[torch.Tensor], sizes: np.ndarray) -> Call:
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*inputs, sizes)


def training_step(
    forward: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], dy: torch.Tensor
) -> Call:
    """The result of `forward(*inputs)`, and the gradient of each input."""
    saved_bytes = {}

    def fresh_leaves() -> list[torch.Tensor]:
        # Autograd ties a leaf to the stream of its first use, which would break a capture.
        return [tensor.detach().requires_grad_() for tensor in inputs]

    def run() -> tuple[torch.Tensor, ...]:
        y = forward(*(leaves := fresh_leaves()))
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    def count(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        forward(*fresh_leaves())
    return Call(run, residual_bytes=sum(saved_bytes.values()))


def in_cuda_graph(call: Call) -> Call:
    """The same call, for one whose many launches would otherwise wait for the host."""
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.run()

    def replay(_keeps_inputs_alive: Call = call) -> Any:
        graph.replay()
        return result

    return call._replace(run=replay)


def fastest(calls: Iterable[Call]) -> Call:
    return min(calls, key=_milliseconds)


def _milliseconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call.run()
    start.record()
    for _ in range(3):
        call.run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def dry_run(module: str, function: str, shapes: list[tuple[int, ...]], sizes: np.ndarray) -> None:
    """Make a peer compile its kernels for these shapes."""
    zeros = [torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    build(module, function, zeros, sizes).run()
    del zeros
    release()


def stream() -> int:
    return torch.cuda.current_stream().cuda_stream


def release() -> None:
    """Hand cached memory back, since JAX and the other processes share the device."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def round_up(value: Any, multiple: int) -> Any:
    return -(-value // multiple) * multiple


def to_fp8(x: torch.Tensor, rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 data, padded with zeros to whole blocks, and one float32 scale for each block."""
    *stack, height, width = x.shape
    x = torch.nn.functional.pad(x, (0, -width % columns, 0, -height % rows)).contiguous()
    blocks = x.view(*stack, -1, rows, x.shape[-1] // columns, columns)
    scale = blocks.abs().amax((-3, -1), keepdim=True).float().clamp_min(1e-12) / E4M3_MAX
    data = (blocks / scale).to(torch.float8_e4m3fn)
    return data.view(x.shape), scale[..., 0, :, 0].contiguous()


def pad_groups(
    x: torch.Tensor, sizes: np.ndarray, padded_sizes: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` with rows of zeros after each group, and the new position of each of its rows."""
    gaps = padded_sizes - sizes
    moved = np.arange(len(x)) + np.repeat(np.cumsum(gaps) - gaps, sizes)
    positions = torch.as_tensor(moved, dtype=torch.int64, device=x.device)
    padded = x.new_zeros(int(padded_sizes.sum()), x.shape[1])
    padded[positions] = x
    return padded, positions


def int32_beside(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values.tolist(), dtype=torch.int32, device=tensor.device)
