"""DeepGEMM, given groups padded to 128 rows and scales in the order that it reads them."""

import deep_gemm
import numpy as np
import torch

from benchmarks.peers import Call, int32_beside, pad_groups, round_up, to_fp8

BLOCK = 128


def forward(x: torch.Tensor, w: torch.Tensor, sizes: np.ndarray) -> Call:
    padded, positions = pad_groups(x, sizes, round_up(sizes, BLOCK))
    a, b = _tokens(padded), _weights(w)
    group_of_row = torch.full((len(padded),), -1, dtype=torch.int32, device=x.device)
    group_of_row[positions] = int32_beside(x, np.repeat(np.arange(len(sizes)), sizes))
    y = x.new_empty(len(padded), b[0].shape[1])

    def run() -> torch.Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, y, group_of_row)
        return y

    return Call(run, lambda result: result[positions])


def masked_forward(x: torch.Tensor, w: torch.Tensor, sizes: np.ndarray) -> Call:
    groups, capacity = len(sizes), round_up(int(sizes.max()), BLOCK)
    padded, positions = pad_groups(x, sizes, np.full(groups, capacity))
    a, b = _tokens(padded.view(groups, capacity, -1)), _weights(w)
    counts, expected_rows = int32_beside(x, sizes), -(-len(x) // groups)
    y = x.new_empty(groups, capacity, b[0].shape[1])

    def run() -> torch.Tensor:
        deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, y, counts, expected_rows)
        return y

    return Call(run, lambda result: result.flatten(0, 1)[positions])


def weight_gradient(x: torch.Tensor, dy: torch.Tensor, sizes: np.ndarray) -> Call:
    """It adds into its float32 result, so only the first call gives the plain gradient."""
    padded_sizes = round_up(sizes, BLOCK)
    a, b = (_transposed_groups(matrix, sizes, padded_sizes) for matrix in (x, dy))
    on_host, on_device = padded_sizes.tolist(), int32_beside(x, padded_sizes)
    dw = x.new_zeros((len(sizes), x.shape[1], dy.shape[1]), dtype=torch.float32)

    def run() -> torch.Tensor:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, dw, on_host, on_device, dw)
        return dw

    return Call(run)


def _tokens(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    data, scale = to_fp8(x, 1, BLOCK)
    return data, scale.mT.contiguous().mT


def _weights(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return to_fp8(w.mT, BLOCK, BLOCK)


def _transposed_groups(
    x: torch.Tensor, sizes: np.ndarray, padded_sizes: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's transpose, one after another in a flat array, and the scales of all."""
    data, scale = to_fp8(pad_groups(x, sizes, padded_sizes)[0], BLOCK, 1)
    groups = data.view(torch.uint8).split(padded_sizes.tolist())
    return torch.cat([group.T.flatten() for group in groups]).view(data.dtype), scale.T
