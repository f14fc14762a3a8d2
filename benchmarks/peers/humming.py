"""gpt-oss's block on Humming's MXFP4 GEMMs, in the faster of its two layouts of rows."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from benchmarks.peers import Call, fastest, glue, in_cuda_graph

E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)


def _to_mxfp4(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed codes `[N, K / 2]` and the scale bytes `[N, K / 32]` of a matrix `[K, N]`."""
    blocks = w.T.float().unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(2, keepdim=True) / 6).clamp_min(2**-60).log2().ceil()
    magnitudes = (blocks.abs() / exponents.exp2()).contiguous()
    codes = torch.bucketize(magnitudes, blocks.new_tensor(E2M1_MIDPOINTS)) + 8 * (blocks < 0)
    packed = codes[..., ::2] + 16 * codes[..., 1::2]
    return packed.flatten(1).byte(), (exponents[..., 0] + 127).byte()


def _layer(w: torch.Tensor, bias: torch.Tensor, fp8: bool) -> HummingLayer:
    """Padded as SGLang pads it."""
    layer = HummingLayer(
        num_experts=len(w),
        shape_k=w.shape[1],
        shape_n=w.shape[2],
        pad_k_to_multiple=128,
        pad_n_to_multiple=256,
        weight_config={"quant_method": "mxfp4"},
        input_config={"dtype": "float8e4m3"} if fp8 else None,
        has_bias=True,
        torch_dtype=w.dtype,
    ).to(w.device)
    codes, scales = map(torch.stack, zip(*map(_to_mxfp4, w), strict=True))
    layer.load_state_dict({"weight": codes, "weight_scale": scales, "bias": bias}, strict=False)
    layer.transform()
    return layer


def _gemm(layer: HummingLayer, rows: int, layout: str) -> tuple[Callable[..., Any], int]:
    """The layer with Humming's own tiling for so many rows, and the rows of that tile."""
    tilings = get_heuristics_config(layer.humming_config, gemm_type=layout)
    (tiling,) = (tiling for above, up_to, tiling in tilings if above < rows <= up_to)
    options = {
        "compute_config": json.dumps({"gemm_type": layout}),
        "tuning_config": json.dumps([[0, 1 << 30, tiling]]),
    }
    return functools.partial(layer, valid_shape_m=rows, **options), tiling["block_shape"][0]


def _blocks(fp8: bool, *inputs: Any) -> Call:
    x, routers, w_in, w_out, b_in, b_out, routing = inputs
    layers, (_, tokens, k) = (_layer(w_in, b_in, fp8), _layer(w_out, b_out, fp8)), routing.shape
    count, experts = tokens * k, len(w_in)

    def capture(layout: str) -> Call:
        (up, up_rows), (down, down_rows) = (_gemm(layer, count, layout) for layer in layers)

        def block(x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
            ids, gates = glue.route(x, router, k)
            if layout == "indexed":
                order, sorts = None, {n: glue.sort(ids, experts, n) for n in {up_rows, down_rows}}
                of_up, of_down = _indexed(*sorts[up_rows], k), _indexed(*sorts[down_rows], 1)
            else:
                choices, _, starts = glue.sort(ids, experts, 1)
                order = choices, torch.empty_like(choices)
                of_up = of_down = {"expert_layout": starts}
            rows, scales = glue.rows(x, fp8, order=order)
            products = up(rows, x.new_empty(count, w_in.shape[2]), scales, **of_up)
            rows, scales = glue.rows(products, fp8, activates=True)
            products = down(rows, x.new_empty(count, w_out.shape[2]), scales, **of_down)
            return glue.combine(products, gates, order and order[1])

        return in_cuda_graph(Call(lambda: list(map(block, x.chunk(len(routers)), routers))))

    # Sorted copies of the rows can pay only where there are many.
    return fastest(map(capture, ["indexed", "grouped_contiguous"][: 1 + (tokens > 128)]))


def _indexed(choices: torch.Tensor, owners: torch.Tensor, starts: torch.Tensor, k: int) -> dict:
    total = starts[-1:]
    return {"sorted_ids": choices, "expert_ids": owners, "num_tokens_padded": total, "top_k": k}


blocks = functools.partial(_blocks, False)
fp8_blocks = functools.partial(_blocks, True)
