"""The tables of a run: what is compared with what, and the figure drawn from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import workloads
from benchmarks.contenders import AXES, CONTENDERS, FROZEN_FORMATS, SERVED_FORMATS
from benchmarks.measure import Entry
from benchmarks.problems import (
    BatchedMlp,
    Cast,
    Copy,
    Forward,
    GeluGradientCast,
    Mlp,
    MlpForward,
    Problem,
    RoutedLayer,
    ServedBlocks,
    ServedLayers,
    TunedLayer,
    WeightGradient,
    Zeroing,
)
from benchmarks.workloads import Serving, Workload
from jax_sgmm._src.core.recipes import RECIPES

SPEEDUP, SHARE_OF_COPY, COST, PARITY = "speedup", "share of copy", "cost", "parity"

TORCH_BF16 = ("torch BF16",)
TORCH_FP8 = ("torch FP8", "torch FP8 fast")
LAYER_PEERS = ("SonicMoE", *TORCH_BF16)
JAX_PEERS = ("tokamax", "lax")

BYTES_PER_ELEMENT = {  # with its share of a scale
    None: 2,
    "blockwise": 1 + 4 / 128,
    "rowwise": 1,
    "tensorwise": 1,
    "mxfp8": 1 + 1 / 32,
    "mxfp4": 1 / 2 + 1 / 32,
    "nvfp4": 1 / 2 + 1 / 16,
    "int4": 1 / 2 + 2 / 32,
}
BYTES_PER_WEIGHT = BYTES_PER_ELEMENT | {"blockwise": 1 + 4 / 128**2}

NEIGHBOURS = {  # for each phase: a label, an input, and the input that it should keep up with
    "step": (
        ("float32 weights over BF16, recipe=None", "float32 weights", "bf16"),
        ("ragged_dot to float32 over BF16, recipe=None", "ragged_dot to float32", "ragged_dot"),
        ("transposed over plain", "blockwise transposed", "blockwise"),
        ("transposed over plain, recipe=None", "bf16 transposed", "bf16"),
    ),
    "prefill": (
        ("block FP8 weights over BF16, with BF16 tokens", "blockwise weights", "bf16"),
        ("transposed over plain, recipe=None", "bf16 transposed", "bf16"),
        ("INT4 weights over MXFP4", "int4 weights", "mxfp4 weights"),
    ),
    "decode": (
        ("BF16 tokens over FP8, with block FP8 weights", "blockwise weights", "blockwise"),
        ("BF16 tokens over FP8, with per-channel FP8 weights", "rowwise weights", "rowwise"),
        ("float16 tokens over BF16, with MXFP4 weights", "float16 by mxfp4", "mxfp4 weights"),
        ("float16 tokens over BF16, with NVFP4 weights", "float16 by nvfp4", "nvfp4 weights"),
        ("transposed over plain, recipe=None", "bf16 transposed", "bf16"),
        ("INT4 weights over MXFP4", "int4 weights", "mxfp4 weights"),
    ),
}


class Row(NamedTuple):
    """One entry of this library, the useful FLOPs or bytes in it, and its columns of others."""

    label: str
    ours: Entry
    work: float
    others: dict[str, Entry]


class Table(NamedTuple):
    """Rows whose `figure` compares them with the columns named in `against`."""

    title: str
    rows: list[Row]
    against: Sequence[str]
    unit: str = "TFLOPS"
    figure: str = SPEEDUP
    sizes: str | None = None  # a field of `Timing`, in bytes, to show as well
    floor: bool = False  # whether to show the time of a row's bytes at copy speed


def _flops(problem: Problem) -> int:
    w = problem.workload
    weights_per_unit = 3 if isinstance(problem, Mlp | RoutedLayer) else 1
    products = {Mlp: 3, RoutedLayer: 3, TunedLayer: 2}.get(type(problem), 1)
    return 2 * w.rows * w.k * w.n * weights_per_unit * products


def _decode_bytes(w: Workload, tokens: str | None, weights: str | None) -> float:
    weight_elements = int((w.sizes() > 0).sum()) * w.k * w.n
    token_bytes = w.rows * (w.k * BYTES_PER_ELEMENT[tokens] + w.n * 2)
    return weight_elements * BYTES_PER_WEIGHT[weights] + token_bytes


def _touched_bytes(problem: Problem, weights: str) -> float:
    """The weights of the experts that have tokens, in an average layer."""
    w = problem.workload
    if isinstance(problem, ServedBlocks):  # a random router makes every expert as likely
        experts = w.groups * (1 - (1 - w.top_k / w.groups) ** w.tokens)
    else:
        experts = np.mean([len(np.unique(ids[ids >= 0])) for ids in problem.routing()])
    return float(experts) * 3 * w.k * w.n * BYTES_PER_WEIGHT[SERVED_FORMATS[weights][0]]


def _quantize_bytes(w: Workload, recipe: str, axes: Sequence[int], inputs: int) -> float:
    """The input is read twice where a scale needs a whole group or column first."""
    twice = recipe in ("tensorwise", "nvfp4") or (recipe == "rowwise" and 0 in axes)
    read = inputs * 2 * (2 if twice else 1)
    return w.rows * w.k * (read + len(axes) * BYTES_PER_ELEMENT[recipe])


def _race(
    title: str,
    problems: Iterable[Problem],
    ours: str,
    against: Sequence[str],
    beside: Sequence[str] = (),
    work: Callable[[Problem], float] = _flops,
) -> Table:
    names = (*against, *beside)
    rows = [
        Row(p.workload.name, Entry(p, ours), work(p), {name: Entry(p, name) for name in names})
        for p in problems
    ]
    return Table(title, rows, against)


class Sections:
    """Each public method gives the tables of the section that it is named for."""

    def __init__(self, shrink: int):
        self._shrink = shrink
        self._copy = Entry(*self._each(Copy, [workloads.COPY]), "copy")
        self._train = self._each(Forward, workloads.TRAIN)

    def _each(self, problem: type[Problem], shapes: Iterable[Workload | Serving]) -> list[Problem]:
        return [problem(shape.shrunk(self._shrink)) for shape in shapes]

    def layer(self) -> Iterator[Table]:
        problems = self._each(RoutedLayer, workloads.MIXTURES)
        for variant, name in (
            ("", "blockwise"),
            (" with w_quantized", "w_quantized"),
            (" with recipe=None", "bf16"),
        ):
            title = f"moe_layer forward and backward{variant}"
            table = _race(title, problems, name, LAYER_PEERS, JAX_PEERS)
            yield table._replace(sizes="residual_bytes")
        yield self._layer_variants(problems[0])

    def _layer_variants(self, whole: Problem) -> Table:
        w, (share,) = whole.workload, self._each(RoutedLayer, [workloads.SHARE])
        layer, mlp = Entry(whole, "blockwise"), Entry(Mlp(w), "blockwise")
        batch = f"moe_mlp under vmap of {workloads.MEMBERS}", Entry(BatchedMlp(w), "blockwise")
        bounded, unbounded = Entry(share, "capacity 0.25"), Entry(share, "capacity None")
        rows = [
            Row(f"{w.name}, {label}", ours, _flops(whole), {"base": base})
            for label, ours, base in (
                ("(gate, up) over a joined weight", Entry(whole, "(gate, up)"), layer),
                ("one device's share of eight over all experts", Entry(share, "blockwise"), layer),
                ("that share with capacity_factor=0.25 over None", bounded, unbounded),
                (f"{batch[0]} over unbatched", batch[1], mlp),
                ("moe_layer over moe_mlp on sorted rows", layer, mlp),
            )
        ]
        return Table("Forms of a layer with the same FLOPs", rows, ("base",), figure=COST)

    def tune(self) -> Iterator[Table]:
        (p,) = self._each(TunedLayer, workloads.MIXTURES[:1])
        rows = [
            Row(
                f"{p.workload.name}, {f}",
                Entry(p, f"LoRA on {f}"),
                _flops(p),
                {"frozen": Entry(p, f)},
            )
            for f in FROZEN_FORMATS
        ]
        yield Table("Tuning, adapters on frozen experts", rows, ("frozen",), figure=COST)

    def serve(self) -> Iterator[Table]:
        qwen, deepseek, gpt_oss = (
            [model.on(tokens) for tokens in workloads.SERVED_TOKENS]
            for model in (workloads.QWEN, workloads.DEEPSEEK, workloads.GPT_OSS)
        )
        fp8 = self._each(ServedBlocks, qwen + deepseek)
        fp8 += self._each(ServedLayers, workloads.UNEVEN_BATCHES)
        yield self._served("Serving", "block FP8", fp8, ("SGLang",))
        mxfp4 = self._each(ServedBlocks, gpt_oss)
        yield self._served("Serving", "MXFP4", mxfp4, ("Humming",))
        table = self._served("Serving", "MXFP4 with FP8 tokens", mxfp4, ("Humming FP8",))
        yield table._replace(title="Serving, MXFP4 weights with FP8 tokens")
        yield self._served("Serving", "INT4", self._each(ServedBlocks, qwen))

    def sweep(self) -> Iterator[Table]:
        problems = self._each(ServedBlocks, map(workloads.QWEN.on, workloads.SWEPT_TOKENS))
        for weights in ("block FP8", "MXFP4 with FP8 tokens"):
            table = self._served("Sweep", weights, problems)
            rows = [row._replace(label=str(row.ours.problem.workload.tokens)) for row in table.rows]
            yield table._replace(title=f"Sweep, {weights}", rows=rows)

    def _served(
        self, title: str, weights: str, problems: Iterable[Problem], peers: Sequence[str] = ()
    ) -> Table:
        work = {p: _touched_bytes(p, weights) for p in problems}
        table = _race(f"{title}, {weights} weights", work, weights, peers, work=work.get)
        rows = [row._replace(others=row.others | {"copy": self._copy}) for row in table.rows]
        return table._replace(rows=rows, unit="TB/s", floor=True)

    def stacked(self) -> Iterator[Table]:
        for p in self._each(ServedLayers, workloads.STACKS):
            w = p.workload
            flops = 2 * w.tokens * w.top_k * 3 * w.k * w.n
            rows = [
                Row(f, Entry(p, f"{f} scanned"), flops, {"unrolled": Entry(p, f"{f} unrolled")})
                for f in ("BF16", "block FP8", "MXFP4", "INT4")
            ]
            yield Table(f"Under scan, {w.name}", rows, ("unrolled",), figure=COST)

    def copy(self) -> Iterator[Table]:
        row = Row("copy", self._copy, copied_bytes(self._copy), {})
        yield Table("Copy ceiling, bytes read plus written", [row], (), "TB/s")

    def forward(self) -> Iterator[Table]:
        beside = (*TORCH_FP8, *TORCH_BF16, *JAX_PEERS)
        yield _race("Forward, blockwise", self._train, "blockwise", ("DeepGEMM",), beside)

    def wgrad(self) -> Iterator[Table]:
        problems = self._each(WeightGradient, workloads.TRAIN)
        against = ("DeepGEMM", "torch FP8", *TORCH_BF16)
        yield _race("Weight gradient, blockwise", problems, "blockwise", against)

    def decode(self) -> Iterator[Table]:
        problems = self._each(Forward, workloads.DECODE)
        against, beside = ("DeepGEMM masked", *TORCH_FP8), (*TORCH_BF16, *JAX_PEERS)
        for title, name, recipes in (
            ("Decode, blockwise", "blockwise", ("blockwise", "blockwise")),
            ("Decode, BF16 tokens and mxfp4 weights", "mxfp4 weights", (None, "mxfp4")),
        ):
            work = {p: _decode_bytes(p.workload, *recipes) for p in problems}
            yield _race(title, problems, name, against, beside, work.get)._replace(unit="TB/s")

    def bf16(self) -> Iterator[Table]:
        yield _race("Forward, BF16", self._train, "bf16", TORCH_BF16, JAX_PEERS)

    def rowwise(self) -> Iterator[Table]:
        yield _race("Forward, rowwise", self._train, "rowwise", TORCH_FP8[:1])
        yield _race("Forward, rowwise with fast_accum", self._train, "rowwise fast", TORCH_FP8[1:])

    def mxfp8(self) -> Iterator[Table]:
        yield _race("Forward, mxfp8", self._train, "mxfp8", TORCH_BF16)

    def nvfp4(self) -> Iterator[Table]:
        yield _race("Forward, nvfp4", self._train, "nvfp4", TORCH_BF16)

    def mma(self) -> Iterator[Table]:
        for title, problem, name in (
            ("Forward, BF16", Forward, "mma bf16"),
            ("Forward, blockwise upcast as on Ampere", Forward, "mma blockwise"),
            ("Forward, blockwise in FP8 as on Ada", Forward, "mma blockwise, FP8 instructions"),
            ("Weight gradient, BF16", WeightGradient, "mma bf16"),
        ):
            problems = self._each(problem, workloads.TRAIN)
            yield _race(f"{title}, on mma.sync", problems, name, TORCH_BF16)
        copy = {"copy": self._copy}
        for title, name, recipes in (
            ("BF16", "mma bf16", (None, None)),
            ("blockwise", "mma blockwise", ("blockwise", "blockwise")),
            ("BF16 tokens and mxfp4 weights", "mma mxfp4 weights", (None, "mxfp4")),
        ):
            rows = [
                Row(p.workload.name, Entry(p, name), _decode_bytes(p.workload, *recipes), copy)
                for p in self._each(Forward, workloads.DECODE)
            ]
            yield Table(f"Decode, {title}, on mma.sync", rows, ("copy",), "TB/s", SHARE_OF_COPY)

    def quantize(self) -> Iterator[Table]:
        w, copy = workloads.QUANTIZE.shrunk(self._shrink), {"copy": self._copy}
        for name, axes in AXES.items():
            rows = [
                Row(r, Entry(Cast(w), f"{r}, {name}"), _quantize_bytes(w, r, axes, 1), copy)
                for r in RECIPES
            ]
            yield Table(f"Quantize, {name}", rows, ("copy",), "TB/s", SHARE_OF_COPY)
        rows = [
            Row(r, Entry(GeluGradientCast(w), r), _quantize_bytes(w, r, (1, 0), 2), copy)
            for r in CONTENDERS[GeluGradientCast.job]
        ]
        title = "Quantize, both axes with dGeLU and dbias"
        yield Table(title, rows, ("copy",), "TB/s", SHARE_OF_COPY)

    def mlp(self) -> Iterator[Table]:
        problems = self._each(Mlp, workloads.LAYERS)
        for title, name in (
            ("moe_mlp forward and backward", "blockwise"),
            ("moe_mlp forward and backward with w_quantized", "w_quantized"),
        ):
            table = _race(title, problems, name, TORCH_BF16, JAX_PEERS)
            yield table._replace(sizes="residual_bytes")

    def inputs(self) -> Iterator[Table]:
        prefill, decode = self._each(MlpForward, [workloads.PREFILL, workloads.DECODE_MLP])
        phases = {"step": Mlp(prefill.workload), "prefill": prefill, "decode": decode}
        rows = [
            Row(f"{phase}, {label}", Entry(p, ours), _flops(p), {"neighbour": Entry(p, neighbour)})
            for phase, p in phases.items()
            for label, ours, neighbour in NEIGHBOURS[phase]
        ]
        yield Table("Other inputs of moe_mlp", rows, ("neighbour",), figure=PARITY)

    def scaling(self) -> Iterator[Table]:
        models = "other models (hidden/expert width/experts)"
        for title, problem, shapes in (
            (f"Forward, {models}", Forward, workloads.OTHER_MODELS),
            (f"Weight gradient, {models}", WeightGradient, workloads.OTHER_MODELS),
            ("Input gradient", Forward, workloads.INPUT_GRADIENTS),
            ("Forward, half the tokens on one expert", Forward, workloads.SKEWED),
            ("Weight gradient, half the tokens on one expert", WeightGradient, workloads.SKEWED),
            ("Forward, by rows on each of 32 experts", Forward, workloads.ROWS_PER_EXPERT),
        ):
            yield _race(title, self._each(problem, shapes), "blockwise", TORCH_BF16)
        yield from self._growth()

    def _growth(self) -> Iterator[Table]:
        sparse_rows, tenfold_rows = [], []
        for compact in self._each(Mlp, workloads.EXPERT_SHARDS):
            w, base = compact.workload, {"compact": Entry(compact, "blockwise")}
            sparse = Mlp(w._replace(name=f"{w.name}, 1/8 full", capacity=8))
            tenfold = Mlp(w._replace(name=f"{w.name}, 10x rows", rows=10 * w.rows))
            parts = base | {"zeroing": Entry(Zeroing(sparse.workload), "zeroing")}
            sparse_rows.append(Row(w.name, Entry(sparse, "blockwise"), _flops(sparse), parts))
            tenfold_rows.append(Row(w.name, Entry(tenfold, "blockwise"), _flops(tenfold), base))
        title = "moe_mlp in a buffer one eighth full"
        yield Table(title, sparse_rows, ("compact", "zeroing"), figure=COST)
        title = "moe_mlp on ten times the rows"
        yield Table(title, tenfold_rows, ("compact",), figure=COST, sizes="memory_bytes")


def copied_bytes(copy: Entry) -> int:
    return 2 * 2 * copy.problem.workload.rows * copy.problem.workload.k


NAMES = tuple(name for name in vars(Sections) if not name.startswith("_"))
