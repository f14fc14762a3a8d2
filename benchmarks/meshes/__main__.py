"""What a step of `moe_layer` sends, holds and overlaps on many H100s. No GPU is needed.

    python -m benchmarks.meshes [PART OF A LAYOUT'S NAME ...]

It needs the `cuda` extra, and a `ptxas` under `CUDA_ROOT`. It fails if a layout holds more, or
overlaps less, than `RECORDED` says.
"""

import sys

from benchmarks.meshes.layouts import LAYOUTS, Layout, compile_step
from benchmarks.meshes.schedule import Collective, collectives_of

MIB = 2**20
LARGE = 32 * MIB  # more than the scales, ids or router weights of any layout
# With jax 0.11.2: the MiB of temporaries, and how many of `to_overlap` have a GEMM beside them.
RECORDED = {
    "experts, in `shard_map`": (2576, 1),
    "experts, Explicit": (2576, 1),
    "experts, Auto with `parallel`": (2576, 1),
    "experts, Explicit, adapters on frozen FP8": (2323, 1),
    "data parallel, Auto": (852, 0),
    "FSDP, Explicit": (1759, 1),
    "FSDP, Explicit, float32 weights": (2549, 1),
    "FSDP, Auto": (1986, 0),
    "FSDP, Auto with `parallel`": (1759, 1),
    "FSDP, Explicit, `rowwise`": (2241, 2),
    "width, Explicit": (2461, 1),
    "deepseek-v3, experts over 64": (5040, 1),
    "deepseek-v3, two levels": (5045, 2),
    "deepseek-v3, two all-to-alls": (5042, 2),
    "three layers, FSDP": (2882, 5),
    "three layers, FSDP, Auto": (3451, 4),
    "three layers, experts": (3665, 3),
}


def to_overlap(layout: Layout, collectives: list[Collective]) -> list[Collective]:
    """FSDP's gathers of weights, or in other layouts the steps of the return of `dx`."""
    large = [collective for collective in collectives if collective.size >= LARGE]
    if layout.split == "fsdp":
        return [c for c in large if c.kind == "all-gather"]
    # `dy` travels as FP8, and the weights' gradients are reduced.
    return [c for c in large if c.is_backward and c.dtype == "bf16" and "reduce" not in c.kind]


def main(wanted: list[str]) -> None:
    names = [name for name in LAYOUTS if not wanted or any(part in name for part in wanted)]
    if not names:
        sys.exit(f"No layout's name has any of {wanted}. They are: {'; '.join(LAYOUTS)}")
    print(
        "| layout | MiB sent within a node | MiB sent between nodes | MiB of temporaries "
        "| FSDP's gathers, or returns of dx, beside a GEMM |"
    )
    print("| --- | --- | --- | --- | --- |")
    worse = []
    for name in names:
        layout = LAYOUTS[name]
        compiled = compile_step(layout)
        collectives = collectives_of(compiled.as_text(), layout.mesh)
        within, between = map(sum, zip(*(c.bytes_sent for c in collectives), strict=True))
        held = round(compiled.memory_analysis().temp_size_in_bytes / MIB)
        candidates = to_overlap(layout, collectives)
        overlapped = sum(collective.gemms > 0 for collective in candidates)
        print(
            f"| {name} | {within / MIB:,.0f} | {between / MIB:,.0f} | {held:,} "
            f"| {overlapped} of {len(candidates)} |",
            flush=True,
        )
        most_held, least_overlapped = RECORDED[name]
        if held > most_held or overlapped < least_overlapped:
            worse.append(f"{name} had {most_held:,} MiB, and {least_overlapped} beside a GEMM.")
    if worse:
        sys.exit("\n".join(worse))


if __name__ == "__main__":
    main(sys.argv[1:])
