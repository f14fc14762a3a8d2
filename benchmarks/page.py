"""The performance page and its charts, written from saved runs."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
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
  interleaved. Both peers' steps are replayed from a CUDA graph. `tokamax` and `lax` sort the tokens
  in plain JAX, around tokamax's Triton `ragged_dot` and JAX's own.
- A tuning step gives the gradients of the tokens, the gates and any adapters, which have rank 16.
- A served layer's time is its share of one `jit` of 16 layers, or 4 above 128 tokens. It includes a
  router of its own, unless the ids are given: the product that gives the logits, the choice and the
  softmax. One small operation, which is timed, makes each layer wait for the last. `weights alone`
  reads the experts that have tokens at copy speed. Under `scan`, a layer has given ids, and 32 of
  qwen3-30b's experts.
- Served peers run in a CUDA graph, behind PyTorch's product and a Triton kernel of ours that
  chooses. `SGLang` is its `fused_experts`, with the fastest of four or five tilings. `Humming` is
  its two GEMMs, with Triton kernels of ours around them. With FP8 it gives a token one scale, where
  jax_sgmm has a scale and a float32 sum for every 128 of K.
- The other inputs go through 32 experts of 4096 by 1536, on 32,768 rows, or 256 for decode.
  The `mma.sync` kernels serve other GPUs, and are forced onto this one.
- Bandwidth counts the least bytes that must move. A quantizer reads its input once, or twice where
  a scale needs a whole group or column first. Decode reads only the experts that have tokens.
  The FP4 recipes quantize their gradients as `mxfp8`.
- Residuals are all that the backward pass is handed, weights included. Memory is a compiled
  step's inputs, results and temporaries.
"""

READING = "A speed above 1 means that jax_sgmm is faster, and one below 1 is a loss."

# Beside the layers', these tables stand in full. The others get a line each.
IN_FULL = ("Forward, blockwise", "Other inputs of moe_mlp")


def write(runs: list[results.Json], path: Path) -> None:
    """Write the page at `path`, and its charts beside it. A table comes from its last run."""
    tables = list({table["title"]: table for run in runs for table in run["tables"]}.values())
    chart, plot = path.with_suffix(".png"), path.with_name(f"{path.stem}_sweep.png")
    device = ", ".join(dict.fromkeys(run["device"] for run in runs))
    notes = dict.fromkeys(f"- {note}" for run in runs for note in run.get("notes", ()))
    races = [table for table in tables if table["figure"] == SPEEDUP and table["against"]]
    layers, served, sweeps = (
        [table for table in tables if table["title"].startswith(start)]
        for start in (("moe_layer", "Forms", "Tuning"), "Serving", "Sweep")
    )
    others = [table for table in tables if table not in layers + served + sweeps]
    settings = "; ".join(dict.fromkeys(map(_setting, runs)))
    parts = ["# Performance", f"Measured {settings}.\n{READING}"]
    if races:
        _draw(races, device, chart)
        parts.append(f"![A layer's step, and the speed against the peers]({chart.name})")
    parts += ["## Whole layers", *map(_in_full, layers + served)] if layers + served else []
    if sweeps:
        _draw_sweeps(sweeps, device, plot)
        parts.append(f"![A served layer's time against its tokens]({plot.name})")
    parts += ["## GEMMs and quantizers", results.summary(others)]
    parts += [_ranges(t for t in others if t not in races and t["title"] not in IN_FULL)]
    parts += [_in_full(table) for table in others if table["title"] in IN_FULL]
    parts += ["## Method", "\n".join([METHOD.strip(), *notes]), _commands(runs)]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _in_full(table: results.Json) -> str:
    return f"### {table['title']}\n\n{results.markdown(table)}"


def _ranges(tables: Iterable[results.Json]) -> str:
    lines = [["work", "figure", "each row"]]
    for table in tables:
        key = "figure" if table["against"] else "rate"
        what = results.describe_figure(table) if table["against"] else table["unit"]
        cells = (f"{row['label']} {results.number(row[key], 1, 2)}" for row in table["rows"])
        lines.append([table["title"], what, "; ".join(cells)])
    return results.grid(lines)


def _setting(run: results.Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"on one {run['device']}, on {run['date']}, with {versions}"


def _commands(runs: list[results.Json]) -> str:
    commands = "\n".join(run["command"] for run in runs)
    return (
        "The figures come from one run of each of these commands, which print every row:\n\n"
        f"```sh\n{commands}\n```\n\n"
        "With `--json run.json` a command saves its run, and\n"
        "`python -m benchmarks.page run.json docs/performance.md` writes this page from one run "
        "or several."
    )


def _draw(races: list[results.Json], device: str, path: Path) -> None:
    heights = [3, 1 + 0.28 * len(races)]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=heights)
    _draw_layers([t for t in races if t["title"].startswith("moe_layer")], upper.subplots(), device)
    axes = lower.subplots()
    for position, table in enumerate(races):
        figures = [row["figure"] for row in table["rows"] if row["figure"]]
        axes.barh(position, table["mean"] or 0, color="lightsteelblue")
        axes.plot(figures, [position] * len(figures), ".", color="navy")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(races)), [table["title"] for table in races])
    axes.invert_yaxis()
    axes.set(xlabel="speed against the peer (bar: mean, dot: one shape)")
    figure.savefig(path, dpi=110)


def _draw_layers(tables: list[results.Json], axes: Axes, device: str) -> None:
    """For each mixture, a bar for each of the library's variants and for each peer."""
    bars = {}
    for table in tables:
        variant = table["title"].partition(" with ")[2] or "blockwise"
        bars[f"{results.OURS}, {variant}"] = [row["timings"][results.OURS] for row in table["rows"]]
    for peer in tables[0]["against"] if tables else ():
        bars[peer] = [row["timings"][peer] for row in tables[0]["rows"]]
    for index, (name, timings) in enumerate(bars.items()):
        places = np.arange(len(timings)) + (index - (len(bars) - 1) / 2) / (len(bars) + 1)
        times = [1e3 * (timing["seconds"] or 0) for timing in timings]
        drawn = axes.bar(places, times, 1 / (len(bars) + 1), label=name)
        axes.bar_label(drawn, fmt="%.1f", fontsize="x-small")
    if bars:
        axes.set_xticks(range(len(times)), [row["label"] for row in tables[0]["rows"]])
        axes.legend(fontsize="small")
    axes.set(title=f"moe_layer forward and backward, {device}", ylabel="ms")
    axes.margins(y=0.1)


def _draw_sweeps(tables: list[results.Json], device: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for table in tables:
        name, rows = table["title"].removeprefix("Sweep, "), table["rows"]
        tokens = [int(row["label"]) for row in rows]
        # A failed row becomes NaN, and leaves a gap.
        seconds = np.array(
            [(r["timings"][results.OURS]["seconds"], r["floor"]) for r in rows], float
        )
        floor = "reading those weights alone"
        (line,) = axes.loglog(tokens, 1e6 * seconds[:, 0], ".-", label=name)
        axes.loglog(tokens, 1e6 * seconds[:, 1], "--", color=line.get_color(), label=floor)
    axes.set_xscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(title=f"moe_layer forward, qwen3-30b, {device}", xlabel="tokens", ylabel="us")
    axes.grid(which="both", alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[-1].endswith(".json"):
        sys.exit("usage: python -m benchmarks.page RUN.json [RUN.json ...] PAGE.md")
    *saved, page = map(Path, sys.argv[1:])
    write([json.loads(run.read_text(encoding="utf-8")) for run in saved], page)
