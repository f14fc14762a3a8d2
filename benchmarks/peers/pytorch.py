"""PyTorch's grouped matmuls, given weights with the contracted axis last in memory."""

import functools

import numpy as np
import torch

from benchmarks.peers import Call, int32_beside, pad_groups, round_up, to_fp8

FP8_ALIGNMENT = 16


def bf16_forward(x: torch.Tensor, w: torch.Tensor, sizes: np.ndarray) -> Call:
    w, ends = _contraction_last(w), int32_beside(x, sizes.cumsum())
    return Call(lambda: torch._grouped_mm(x, w, offs=ends))


def bf16_weight_gradient(x: torch.Tensor, dy: torch.Tensor, sizes: np.ndarray) -> Call:
    ends = int32_beside(x, sizes.cumsum())
    return Call(lambda: torch._grouped_mm(x.T, dy, offs=ends))


def fp8_forward(x: torch.Tensor, w: torch.Tensor, sizes: np.ndarray, fast: bool = False) -> Call:
    (a, scale_a), (b, scale_b) = (to_fp8(operand, 1, x.shape[1]) for operand in (x, w.mT))
    return _scaled_product(a, b.mT, scale_a.flatten(), scale_b.flatten(1), sizes, fast)


fast_fp8_forward = functools.partial(fp8_forward, fast=True)


def fp8_weight_gradient(x: torch.Tensor, dy: torch.Tensor, sizes: np.ndarray) -> Call:
    # An empty group would trip an assertion on the device.
    padded_sizes = round_up(np.maximum(sizes, 1), FP8_ALIGNMENT)
    padded = (pad_groups(matrix, sizes, padded_sizes)[0] for matrix in (x, dy))
    (a, scale_a), (b, scale_b) = (to_fp8(matrix.T, 1, len(matrix)) for matrix in padded)
    scale_a, scale_b = (scale.flatten().repeat(len(sizes)) for scale in (scale_a, scale_b))
    return _scaled_product(a, b.T, scale_a, scale_b, padded_sizes, fast=False)


def bf16_mlp(
    x: torch.Tensor, w_in: torch.Tensor, w_out: torch.Tensor, dy: torch.Tensor, sizes: np.ndarray
) -> Call:
    ends = int32_beside(x, sizes.cumsum())
    laid_out = (x, _contraction_last(w_in), _contraction_last(w_out))
    x, w_in, w_out = (tensor.detach().requires_grad_() for tensor in laid_out)

    def forward() -> torch.Tensor:
        hidden = _compiled_swiglu(torch._grouped_mm(x, w_in, offs=ends))
        return torch._grouped_mm(hidden, w_out, offs=ends)

    def run() -> tuple[torch.Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, (x, w_in, w_out), dy)

    saved_bytes = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        forward()
    return Call(run, residual_bytes=sum(saved_bytes.values()))


def _swiglu(pre_activation: torch.Tensor) -> torch.Tensor:
    gate, up = pre_activation.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


_compiled_swiglu = torch.compile(_swiglu, dynamic=False)


def _contraction_last(w: torch.Tensor) -> torch.Tensor:
    return w.mT.contiguous().mT


def _scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    sizes: np.ndarray,
    fast: bool,
) -> Call:
    ends = int32_beside(a, sizes.cumsum())
    return Call(
        lambda: torch._scaled_grouped_mm(
            a, b, scale_a, scale_b, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=fast
        )
    )
