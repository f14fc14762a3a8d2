"""SonicMoE's layer for tokens that are already routed, in BF16."""

from typing import Any

import sonicmoe
import torch
from sonicmoe.enums import ActivationType

from benchmarks.peers import Call, in_cuda_graph, int32_beside, stream, training_step


def layer(*inputs: Any) -> Call:
    x, gates, w_in, w_out, dy, routing = inputs
    experts, hidden, _ = w_in.shape
    ids = int32_beside(x, routing).flatten()
    tokens = torch.arange(len(ids), dtype=ids.dtype, device=ids.device) // gates.shape[1]

    def forward(*inputs: torch.Tensor) -> torch.Tensor:
        x, gates, w_in, w_out = inputs
        weights = w_in.permute(1, 2, 0), None, w_out.permute(1, 2, 0), None
        options = experts, stream(), ActivationType.SWIGLU
        return sonicmoe.moe_general_routing_inputs(x, gates, tokens, ids, *weights, *options)[0]

    def as_ours(result: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        *others, dw_in, dw_out = result
        halves = dw_in.view(experts, -1, 2, hidden).permute(0, 3, 2, 1)
        return *others, halves.flatten(2), dw_out.mT

    # It stores a weight as [E, N, K], in which gate and up alternate along N.
    interleaved = w_in.view(experts, hidden, 2, -1).permute(0, 3, 2, 1).flatten(1, 2).contiguous()
    leaves = x, gates.float().flatten(), interleaved, w_out.mT.contiguous()
    return in_cuda_graph(training_step(forward, leaves, dy))._replace(unpad=as_ours)
