"""PyTorch's grouped matmuls, given weights with the contracted axis last in memory."""

import functools
from typing import Any

import numpy as np
import torch

from benchmarks.peers import (
    Call,
    in_cuda_graph,
    int32_beside,
    pad_groups,
    round_up,
    to_fp8,
    training_step,
)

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

    def forward(x: torch.Tensor, w_in: torch.Tensor, w_out: torch.Tensor) -> torch.Tensor:
        hidden = _compiled_swiglu(torch._grouped_mm(x, w_in, offs=ends))
        return torch._grouped_mm(hidden, w_out, offs=ends)

    return training_step(forward, (x, _contraction_last(w_in), _contraction_last(w_out)), dy)


def bf16_layer(*inputs: Any) -> Call:
    """Gates scale the hidden rows, so that no expert's output is saved."""
    x, gates, w_in, w_out, dy, routing = inputs
    ids = int32_beside(x, routing).flatten()
    experts = torch.arange(len(w_in), dtype=ids.dtype, device=ids.device)

    def forward(*inputs: torch.Tensor) -> torch.Tensor:
        x, gates, w_in, w_out = inputs
        sorted_ids, choice = ids.sort(stable=True)
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        order = choice // gates.shape[1], choice.argsort().view(gates.shape)
        preactivation = torch._grouped_mm(_Dispatch.apply(x, *order), w_in, offs=ends)
        hidden = _gated_swiglu(preactivation, gates.flatten().gather(0, choice))
        return _Combine.apply(torch._grouped_mm(hidden, w_out, offs=ends), *order)

    weights = _contraction_last(w_in), _contraction_last(w_out)
    return in_cuda_graph(training_step(forward, (x, gates, *weights), dy))


class _Dispatch(torch.autograd.Function):
    """Tokens to rows. Its gradient gathers too, where autograd's own would add with atomics."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, *order: torch.Tensor) -> torch.Tensor:
        token_of_row, context.rows_of_token = order
        return x.index_select(0, token_of_row)

    @staticmethod
    def backward(context: Any, rows: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _sum_of_rows(rows, context.rows_of_token), None, None


class _Combine(torch.autograd.Function):
    """The transpose of `_Dispatch`."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, *order: torch.Tensor) -> torch.Tensor:
        context.token_of_row, rows_of_token = order
        return _sum_of_rows(rows.detach(), rows_of_token)

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return dy.index_select(0, context.token_of_row), None, None


@torch.compile(dynamic=False)
def _sum_of_rows(rows: torch.Tensor, rows_of_token: torch.Tensor) -> torch.Tensor:
    return sum(rows[choice].float() for choice in rows_of_token.unbind(1)).to(rows.dtype)


@torch.compile(dynamic=False)
def _gated_swiglu(preactivation: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    return _swiglu(preactivation) * gates[:, None]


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
