"""SGLang's Triton MoE layer in block FP8, with the fastest of several tilings."""

from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts, override_config
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import get_context, get_parallel

from benchmarks.peers import Call, in_cuda_graph, int32_beside, to_fp8

BLOCK = 128
# Tried beside SGLang's own choice, since it ships no H100 table for these layers.
TILING = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "GROUP_SIZE_M", "num_warps", "num_stages")
FOR_DECODE = ((16, 64, 1, 4, 3), (16, 64, 1, 4, 5), (16, 128, 1, 4, 3), (16, 128, 1, 4, 5))
FOR_PREFILL = ((64, 128, 1, 4, 3), (64, 128, 16, 4, 4), (128, 128, 16, 8, 4))


def layers(*inputs: Any) -> Call:
    x, gates, w_in, w_out, routing = inputs
    (w1, w1_scale), (w2, w2_scale) = (to_fp8(w.mT, BLOCK, BLOCK) for w in (w_in, w_out))
    fp8 = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [BLOCK, BLOCK]}
    choices = [StandardTopKOutput(gates.float(), int32_beside(x, ids), None) for ids in routing]
    # Without `num_experts`, it expects ids of -1.
    experts = None if routing.min() < 0 else len(w1)
    options = MoeRunnerConfig(num_experts=experts, num_local_experts=len(w1), inplace=False)

    def run() -> list[torch.Tensor]:
        return [
            fused_experts(tokens, w1, w2, chosen, options, use_fp8_w8a8=True, **fp8)
            for tokens, chosen in zip(x.chunk(len(choices)), choices, strict=True)
        ]

    def capture(config: dict[str, int] | None) -> Call:
        with override_config(config):
            return in_cuda_graph(Call(run))

    tilings = FOR_DECODE if len(gates) <= 128 else FOR_PREFILL
    configs = [dict(zip(TILING, tiling, strict=True), BLOCK_SIZE_K=BLOCK) for tiling in tilings]
    # The layer reads a server's settings, so these stand in for one on a single GPU.
    with get_context().override_server_args(), get_parallel().override(tp_group=None):
        return min(map(capture, [None, *configs]), key=_milliseconds)


def _milliseconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call.run()
    start.record()
    for _ in range(3):
        call.run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
