"""The tables of a run: what is compared with what, and the figure drawn from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.contenders import AXES, CONTENDERS
from benchmarks.measure import Entry
from benchmarks.problems import (
    BatchedMlp,
    Cast,
    Copy,
    Forward,
    GeluGradientCast,
    Mlp,
    Problem,
    RoutedLayer,
    WeightGradient,
    Zeroing,
)
from benchmarks.workloads import Workload
from jax_sgmm._src.core.recipes import RECIPES

SPEEDUP, SHARE_OF_COPY, COST = "speedup", "share of copy", "cost"

TORCH_BF16 = ("torch BF16",)
TORCH_FP8 = ("torch FP8", "torch FP8 fast")
LAYER_PEERS = ("SonicMoE", *TORCH_BF16)
JAX_PEERS = ("tokamax", "lax")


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


def _flops(problem: Problem) -> int:
    w = problem.workload
    weights_per_unit, products = (3, 3) if isinstance(problem, Mlp | RoutedLayer) else (1, 1)
    return 2 * w.rows * w.k * w.n * weights_per_unit * products


def _bytes_per_element(recipe: str | None, stack: bool = False) -> float:
    if recipe is None:
        return 2
    fmt = RECIPES[recipe].forward.b if stack else RECIPES[recipe].forward.a
    height, width = fmt.block or (1, None)
    return fmt.bits / 8 + (fmt.scale_dtype.itemsize / (height * width) if width else 0)


def _decode_bytes(w: Workload, tokens: str | None, weights: str) -> float:
    weight_elements = int((w.sizes() > 0).sum()) * w.k * w.n
    token_bytes = w.rows * (w.k * _bytes_per_element(tokens) + w.n * 2)
    return weight_elements * _bytes_per_element(weights, stack=True) + token_bytes


def _quantize_bytes(w: Workload, recipe: str, axes: Sequence[int], inputs: int) -> float:
    """The input is read twice where a scale needs a whole group or column first."""
    twice = RECIPES[recipe].forward.a.has_group_scale or (recipe == "rowwise" and 0 in axes)
    read = inputs * 2 * (2 if twice else 1)
    return w.rows * w.k * (read + len(axes) * _bytes_per_element(recipe))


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

    def _each(self, problem: type[Problem], shapes: Iterable[Workload]) -> list[Problem]:
        return [problem(shape.shrunk(self._shrink)) for shape in shapes]

    def layer(self) -> Iterator[Table]:
        problems = self._each(RoutedLayer, workloads.MIXTURES)
        for variant, name in (
            ("", "blockwise"),
            (" with w_quantized", "w_quantized"),
            (" with recipe=None", "bf16"),
        ):
            title = f"moe_layer forward and backward{variant}"
            yield _race(title, problems, name, LAYER_PEERS)._replace(sizes="residual_bytes")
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

    def portable(self) -> Iterator[Table]:
        title = "Forward, blockwise on the portable kernel"
        yield _race(title, self._train, "portable", TORCH_BF16)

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
