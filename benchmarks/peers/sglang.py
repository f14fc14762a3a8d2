"""SGLang's Triton MoE layer in block FP8, with the fastest of several tilings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts, override_config
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import get_context, get_parallel

from benchmarks.peers import Call, fastest, glue, in_cuda_graph, int32_beside, to_fp8

Choices = tuple[torch.Tensor, torch.Tensor]  # ids and gates

BLOCK = 128
# Tried beside SGLang's own choice, since it ships no H100 table for these layers.
TILING = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "GROUP_SIZE_M", "num_warps", "num_stages")
FOR_DECODE = ((16, 64, 1, 4, 3), (16, 64, 1, 4, 5), (16, 128, 1, 4, 3), (16, 128, 1, 4, 5))
FOR_PREFILL = ((64, 128, 1, 4, 3), (64, 128, 16, 4, 4), (128, 128, 16, 8, 4))


def layers(*inputs: Any) -> Call:
    """With given ids and gates."""
    x, gates, w_in, w_out, routing = inputs
    choices = [(int32_beside(x, ids), gates.float()) for ids in routing]
    # Without `num_experts`, it expects ids of -1.
    experts = None if routing.min() < 0 else len(w_in)
    return _in_turn(x.chunk(len(routing)), lambda _, layer: choices[layer], w_in, w_out, experts)


def blocks(*inputs: Any) -> Call:
    """With a router for each layer."""
    x, routers, w_in, w_out, routing = inputs

    def choose(tokens: torch.Tensor, layer: int) -> Choices:
        return glue.route(tokens, routers[layer], routing.shape[2])

    return _in_turn(x.chunk(len(routers)), choose, w_in, w_out, len(w_in))


def _in_turn(
    xs: Sequence[torch.Tensor],
    choose: Callable[[torch.Tensor, int], Choices],
    w_in: torch.Tensor,
    w_out: torch.Tensor,
    experts: int | None,
) -> Call:
    (w1, w1_scale), (w2, w2_scale) = (to_fp8(w.mT, BLOCK, BLOCK) for w in (w_in, w_out))
    fp8 = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [BLOCK, BLOCK]}
    options = MoeRunnerConfig(num_experts=experts, num_local_experts=len(w1), inplace=False)

    def layer(index: int, x: torch.Tensor) -> torch.Tensor:
        ids, gates = choose(x, index)
        chosen = StandardTopKOutput(gates, ids, None)
        return fused_experts(x, w1, w2, chosen, options, use_fp8_w8a8=True, **fp8)

    def run() -> list[torch.Tensor]:
        return [layer(index, x) for index, x in enumerate(xs)]

    def capture(config: dict[str, int] | None) -> Call:
        with override_config(config):
            return in_cuda_graph(Call(run))

    tilings = FOR_DECODE if len(xs[0]) <= 128 else FOR_PREFILL
    configs = [dict(zip(TILING, tiling, strict=True), BLOCK_SIZE_K=BLOCK) for tiling in tilings]
    # The layer reads a server's settings, so these stand in for one on a single GPU.
    with get_context().override_server_args(), get_parallel().override(tp_group=None):
        return fastest(map(capture, [None, *configs]))
