"""The performance page and its chart, written from one saved run."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.clock import CALLS, PAUSE_SECONDS, ROUNDS
from benchmarks.sections import SPEEDUP

METHOD = f"""\
- A time is the median of {ROUNDS} rounds of {CALLS} back-to-back calls, \
{PAUSE_SECONDS * 1000:.0f} ms apart, after compiling and warming up.
  CUDA events on each framework's stream time the round. It is queued behind 3 ms of untimed fills,
  so that dispatch overlaps as it does in a training run: on the host's clock, JAX's first dispatch
  after a pause adds 60 to 100 us to each of the ten calls, even of a plain copy.
  Cards differ and slow down as they heat, so compare figures only within a run.
- Inputs are normal random values. Groups are uneven and unaligned; `benchmarks/workloads.py` has
  the shapes. Only useful FLOPs count. Means are geometric.
- Before it is timed, every result, a peer's too, is checked on samples against float32.
- jax_sgmm runs through its public API under `jax.jit`, with every XLA operation included. Products
  take operands that are already quantized, and give BF16. Layers take BF16, and count all their
  quantization. The recipe is `blockwise` unless another is named.
- Peers get their best layout at no charge. DeepGEMM's groups are padded to 128 rows and its scales
  are M-major; its weight gradient adds into float32. `torch FP8` is `torch._scaled_grouped_mm`
  with rowwise scales (`fast`: the short accumulator), with groups padded to 16 for the weight
  gradient. `torch BF16` is `torch._grouped_mm`, in the layers with a compiled SwiGLU and autograd.
- A `moe_layer` step starts from 8 expert ids and gates for each token, and gives the result and
  every gradient. `SonicMoE` is its `moe_general_routing_inputs` in BF16, with gate and up
  interleaved. Both peers' steps are replayed from a CUDA graph.
- Bandwidth counts the least bytes that must move. A quantizer reads its input once, or twice where
  a scale needs a whole group or column first. Decode reads only the experts that have tokens.
  The FP4 recipes quantize their gradients as `mxfp8`.
- Residuals are all that the backward pass is handed, weights included. Memory is a compiled
  step's inputs, results and temporaries.
"""


def write(run: results.Json, path: Path) -> None:
    """Write the page at `path`, and its chart beside it."""
    races = [table for table in run["tables"] if table["figure"] == SPEEDUP and table["against"]]
    chart = path.with_suffix(".png")
    parts = ["# Performance", _introduction(run), results.summary(run["tables"])]
    if races:
        _draw(races, run["device"], chart)
        parts.append(f"![Speed against the peers, for each shape]({chart.name})")
        parts += ["## Losses", _losses(races)]
    parts += ["## Method", METHOD.strip(), "## All figures"]
    for table in run["tables"]:
        parts += [f"### {table['title']}", results.markdown(table)]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _introduction(run: results.Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return (
        f"One run of `{run['command']}` on one {run['device']}, on {run['date']}, with {versions}."
        "\nA speed above 1 means that jax_sgmm is faster. To write this page again:\n\n"
        "```sh\npython -m benchmarks --json run.json\n"
        "python -m benchmarks.page run.json docs/performance.md\n```"
    )


def _losses(races: list[results.Json]) -> str:
    lines = []
    for table in races:
        lost = [
            f"{row['label']} ({results.number(row['figure'], 1, 2)})"
            for row in table["rows"]
            if row["figure"] is None or row["figure"] < 1
        ]
        if lost:
            lines.append(f"- {table['title']}: {', '.join(lost)}.")
    return "\n".join(lines) or "No shape is slower than the peer that it is compared with."


def _draw(races: list[results.Json], device: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.32 * len(races)), layout="constrained")
    axes = figure.subplots()
    for position, table in enumerate(races):
        figures = [row["figure"] for row in table["rows"] if row["figure"]]
        axes.barh(position, table["mean"] or 0, color="lightsteelblue")
        axes.plot(figures, [position] * len(figures), ".", color="navy")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(races)), [table["title"] for table in races])
    axes.invert_yaxis()
    axes.set(title=device, xlabel="speed against the peer (bar: mean, dot: one shape)")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python -m benchmarks.page RUN.json PAGE.md")
    write(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")), Path(sys.argv[2]))
