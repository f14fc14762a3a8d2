"""The rules for each fusion of a layer, and the reason wherever one is declined.

Each `_against_...` method yields the reasons against a fusion. If there is none, the registry of
kernels has the last word.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import jax
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.backends.cuda import Fusions
from jax_sgmm._src.core import operands, tiles
from jax_sgmm._src.core.formats import BF16, Format, unweighted_dtype
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP4, MXFP8, FormatPair
from jax_sgmm._src.core.specs import DecodeSpec
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Projection
from jax_sgmm._src.layers.rows import Forms
from jax_sgmm._src.layers.weights import Operands, operands_of
from jax_sgmm._src.ops import GemmStep

# A GEMM gathers its tokens anew for every 256 columns. Past this many, a sorted copy is faster.
_MOST_GATHERING_COLUMNS = 512
# With more rows an expert, Hopper's own decode GEMMs make up for the launches around them.
_MOST_STREAMED_ROWS_ON_HOPPER = 9

Reasons = Iterator[str]


class FusionRules:
    """Chooses the fusions of one call. `declined` collects the others, each with its reason."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.declined: list[str] = []
        _, *pairs = call.formats or (None,) * 4
        self._forward: FormatPair | None = pairs[0]
        self._dgrad: FormatPair | None = pairs[1]
        self._wgrad: FormatPair | None = pairs[2]

    @property
    def _expands_mxfp4(self) -> bool:
        """Whether the up projection has the operands of `hopper_mxfp4`."""
        stored = self.call.arrays.up[0].forward
        is_mxfp4 = stored and stored.format and stored.format[:3] == MXFP4[:3]
        return bool(is_mxfp4 and self._forward and self._forward.a == BLOCKWISE_1X128)

    @property
    def _has_group_scales(self) -> bool:
        """Whether a given weight of the up projection has one."""
        given = (weights.forward for weights in self.call.arrays.up)
        return any(stored and stored.group_scale is not None for stored in given)

    @property
    def _width_multiple(self) -> int:
        """The up projection's fusions need a width that is a multiple of this."""
        return 32 if self._expands_mxfp4 else TILE

    def decodes(self) -> bool:
        """Whether the whole layer is one call of the kernels that stream the weights."""
        arrays = self.call.arrays
        return bool(arrays.up and arrays.down) and self._allows(
            "decode_layer", self._against_decode()
        )

    def up_forward(self, step: GemmStep, saves: Collection[str]) -> GemmStep:
        """The up projection's GEMM may read two weights, gather its tokens and activate."""
        call, (_, _, up, down) = self.call, self.call.arrays
        if not up:
            return step
        name, fmt, k = "the up projection", self._forward and self._forward.a, up[0].shape[1]
        if len(up) == 2 and not self._allows(f"one GEMM for {name}", self._against_halves(k)):
            return step
        # The MXFP4 kernel packs its tokens first, and so gathers them once for all columns.
        columns = 0 if self._expands_mxfp4 else sum(weights.shape[2] for weights in up)
        gathers = call.choices is not None and self._allows(
            f"gathering in {name}", self._against_gathering(fmt, k, columns)
        )
        activates = bool(down and call.layer.activation) and self._allows(
            f"the activation in {name}", self._against_activation(fmt, k, saves)
        )
        fusions = Fusions(
            gathers,
            "b_along_n" if len(up) == 2 else "",
            call.layer.activation if activates else None,
        )
        step = self._with_kernel(name, step, fusions, fmt, k, up, dgrad=False)
        # One kernel for both halves writes `[gate | up]` as one array. In training, the products
        # of two GEMMs are concatenated too, since one joined gradient needs less memory than two.
        joins = len(up) == 2 and (step.kernel is not None or bool(call.wanted.names))
        keeps_product = "preactivation" in saves or not step.activates
        return step._replace(keeps_product=keeps_product, joins=joins)

    def down_dgrad(self, step: GemmStep, results: Sequence[Forms]) -> GemmStep:
        """The down projection's dgrad may gather `dy`, and give `results` from its epilogue."""
        call, down = self.call, self.call.arrays.down
        name, fmt, k = "the down dgrad", self._dgrad and self._dgrad.a, down[0].shape[2]
        gathers = call.choices is not None and self._allows(
            f"gathering in {name}", self._against_gathering(fmt, k, call.width)
        )
        differentiates = call.layer.activation is not None and self._allows(
            f"dact in {name}", self._against_dact(fmt, k, results)
        )
        activation = call.layer.activation if differentiates else None
        fusions = Fusions(gathers, activation=activation, differentiates=differentiates)
        return self._with_kernel(name, step, fusions, fmt, k, down, dgrad=True)

    def hidden_gradient(self, gradients: Sequence[Forms]) -> bool:
        """Whether one kernel does all that lies between the two dgrads."""
        return self._allows("hidden_gradient", self._against_hidden_gradient(gradients))

    def up_dgrad(self, step: GemmStep) -> GemmStep:
        """One dgrad may read gate's and up's weights, if their products are joined."""
        if not step.gemms:
            return step
        fmt, k, fusions = (
            self._dgrad and self._dgrad.a,
            2 * self.call.width,
            Fusions(halves="b_along_k"),
        )
        return self._with_kernel(
            "the up dgrad", step, fusions, fmt, k, self.call.arrays.up, dgrad=True
        )

    def up_wgrad(self, step: GemmStep) -> GemmStep:
        """One wgrad may write gate's and up's gradients, if their products are joined."""
        call, name = self.call, "one GEMM for the up wgrad"
        if len(step.gemms) < 2 or not self._allows(name, self._against_wgrad_halves()):
            return step

        def columnwise(fmt: Format | None, columns: int) -> Operand:
            if fmt is None:
                return operands.type_of(None, (call.rows, columns), call.dtype, Layout.MN_MAJOR)
            shape = (tiles.tile_count(call.rows, call.arrays.experts), columns, TILE)
            return operands.type_of(fmt, shape, call.dtype, Layout.TILED)

        of_x, of_dy = self._wgrad or (None, None)
        x, dy = columnwise(of_x, call.arrays.x.shape[1]), columnwise(of_dy, 2 * call.width)
        request = cuda.Request.of(False, step.gemms[0].spec, call.capability)
        kernel = cuda.choose_fused(x, dy, request, Fusions(halves="out"))
        self._allows(name, iter([] if kernel else [self._no_kernel]))
        return step._replace(kernel=kernel)

    def _allows(self, fusion: str, against: Reasons) -> bool:
        reason = next(itertools.chain(self._against_any_kernel(), against), None)
        if reason is not None:
            self.declined.append(f"{fusion}: {reason}")
        return reason is None

    def _weight_types(self, projection: Projection, dgrad: bool = False) -> Operands:
        both = jax.eval_shape(lambda weights: operands_of(self.call, weights, dgrad), projection)
        return both[dgrad]

    @property
    def _no_kernel(self) -> str:
        gpu = f"compute capability {(self.call.capability or 0) / 10}"
        return f"no kernel for {gpu} has it for these formats"

    def _with_kernel(
        self,
        name: str,
        step: GemmStep,
        allowed: Fusions,
        fmt: Format | None,
        k: int,
        projection: Projection,
        dgrad: bool,
    ) -> GemmStep:
        """`step` with the kernel that has the most of the `allowed` fusions, and any halves."""
        if not allowed.names:
            return step
        call, weights = self.call, self._weight_types(projection, dgrad)
        rows = operands.type_of(fmt, (call.rows, k), call.dtype)
        request = cuda.Request.of(True, step.gemms[0].spec, call.capability)
        without_epilogue = allowed._replace(activation=None, differentiates=False)
        ranked = [
            fusions._replace(gathers=gathers)
            for fusions in (allowed, without_epilogue)
            for gathers in (allowed.gathers, False)
        ]
        choose = functools.partial(cuda.choose_fused_projection, rows, weights, dgrad, request)
        candidates = [fusions for fusions in dict.fromkeys(ranked) if fusions.names]
        kernel = next(filter(None, map(choose, candidates)), None)
        used = kernel.fusions.names if kernel else []
        self.declined += [
            f"{f} in {name}: {self._no_kernel}" for f in allowed.names if f not in used
        ]
        return step._replace(kernel=kernel)

    def _against_any_kernel(self) -> Reasons:
        if self.call.obstacle:
            yield self.call.obstacle
        if self.call.is_partitioned:
            yield "the layer runs GEMM by GEMM on a mesh"

    def _against_fused_gemm(self, k: int) -> Reasons:
        call = self.call
        if call.capability is None:
            yield "no GPU is in sight, so the program must run on any"
        if cuda.is_decode(call.rows, call.arrays.experts):
            yield "with so few rows an expert, the decode GEMMs are faster"
        if k % 16:
            yield f"its K of {k} is no multiple of 16"

    def _against_halves(self, k: int) -> Reasons:
        call, formats = self.call, self.call.layer.formats
        yield from self._against_fused_gemm(k)
        if call.width % self._width_multiple:
            yield f"a half is {call.width} wide, which is no multiple of {self._width_multiple}"
        if formats and not formats.has_local_scales:
            yield "gate and up would have to share scales"
        if call.wanted.names and any(weights.frozen for weights in call.arrays.up):
            yield "the dgrad of frozen weights takes each half alone"
        gate, up = self._weight_types(call.arrays.up)
        if gate != up or call.arrays.up[0].master != call.arrays.up[1].master:
            yield "gate and up differ in their format"
        if self._has_group_scales:
            yield "gate and up each have group scales"
        is_blockwise = gate.block == (TILE, TILE)
        if not (is_blockwise or self._expands_mxfp4 or (gate.is_plain and not self._forward)):
            yield "the weights are not blockwise, MXFP4 or unquantized"

    def _against_gathering(self, fmt: Format | None, k: int, columns: int) -> Reasons:
        yield from self._against_fused_gemm(k)
        if fmt != BLOCKWISE_1X128:
            yield "its tokens are not blockwise"
        if self.call.choices == 1:
            yield "each token has one row, so a sorted copy is no larger"
        if columns > _MOST_GATHERING_COLUMNS:
            yield f"it has {columns} columns, and past {_MOST_GATHERING_COLUMNS} a copy is faster"

    def _against_epilogue(self, k: int, multiple: int) -> Reasons:
        yield from self._against_fused_gemm(k)
        if self.call.dtype != BF16:
            yield f"the tokens are {self.call.dtype}, not bfloat16"
        if self.call.width % multiple:
            yield f"the width of {self.call.width} is no multiple of {multiple}"

    def _against_activation(self, fmt: Format | None, k: int, saves: Collection[str]) -> Reasons:
        yield from self._against_epilogue(k, self._width_multiple)
        if fmt != BLOCKWISE_1X128:
            yield "its tokens are not blockwise"
        if self._expands_mxfp4 and self._has_group_scales:
            yield "the MXFP4 kernel's activation takes no group scales"
        if self.call.layer.batch > 1:
            yield "the members of a vmap need separate scales, which take a pass of their own"
        if "hidden rows" in saves:
            yield "the hidden rows are saved for wgrad, in a form that the epilogue does not write"

    def _against_dact(self, fmt: Format | None, k: int, results: Sequence[Forms]) -> Reasons:
        call, formats = self.call, self.call.layer.formats
        yield from self._against_epilogue(k, TILE)
        if call.arrays.router_weights is None:
            yield "without router weights it would raise the step's peak memory"
        if not (call.layer.activation and call.layer.activation.gated):
            yield "the activation is not gated"
        if call.arrays.down[0].frozen:
            yield "a frozen weight is converted before its dgrad"
        if fmt != BLOCKWISE_1X128 and formats and formats.dgrad:
            yield "dgrad is neither blockwise nor unquantized"
        for spec in (forms.first_pass for forms in results):
            if spec.dbias:
                yield "the epilogue cannot sum the gradient of b_in"
            if not {spec.rowwise, spec.columnwise} <= {None, fmt} or (fmt and spec.plain):
                yield "wgrad has another format than dgrad"

    def _against_hidden_gradient(self, gradients: Sequence[Forms]) -> Reasons:
        call = self.call
        if call.width % 16:
            yield f"the width of {call.width} is no multiple of 16"
        if call.arrays.router_weights is None:
            if len(gradients) == 1 or any(forms.via_plain for forms in gradients):
                yield "without router weights the quantizer does the same in as few passes"
            if unweighted_dtype(call.dtype) != call.dtype:
                yield "it would need dgrad's result in float32"

    def _against_wgrad_halves(self) -> Reasons:
        if self.call.arrays.up[0].transposed:
            yield "a kernel splits its result between columns, and transposed halves are rows"

    def _against_decode(self) -> Reasons:
        call, layer, (x, _, up, down) = self.call, self.call.layer, self.call.arrays
        if layer.exchange or layer.window or any(layer.shards):
            yield "other devices take part in it"
        if not cuda.is_decode(call.rows, call.arrays.experts):
            yield "it has too many rows an expert"
        if call.choices is not None and call.rows > cuda.most_streamed_choices():
            yield f"it has more than {cuda.most_streamed_choices()} choices"
        if self._forward and self._forward.a not in (BLOCKWISE_1X128, MXFP8):
            yield "the recipe is not None, blockwise or mxfp8"
        hidden, weights = (
            ShapeDtypeStruct((call.rows, call.width), x.dtype),
            self._weight_types(up + down),
        )
        if not cuda.can_stream(x, hidden, weights):
            yield "the kernels take 16-bit tokens, and weights that they can read as they are"
        spec = DecodeSpec(layer.activation, layer.formats, call.result_dtype)
        if cuda.swaps(hidden, weights, spec, call.capability):
            return
        is_many = call.rows > _MOST_STREAMED_ROWS_ON_HOPPER * call.arrays.experts
        rows = operands.type_of(None, (call.rows, x.shape[1]), x.dtype)
        if is_many and not cuda.streams(rows, weights[0], call.capability):
            yield f"past {_MOST_STREAMED_ROWS_ON_HOPPER} rows an expert, this GPU has faster GEMMs"
