"""The reasons against each fusion of a layer. If there is none, `fusions.py` asks for a kernel."""

import functools
from collections.abc import Collection, Iterator, Sequence

import jax
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import operands
from jax_sgmm._src.core.formats import BF16, Format, unweighted_dtype
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, BLOCKWISE_128X128, MXFP4, MXFP8, FormatPair
from jax_sgmm._src.core.specs import DecodeSpec
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Projection, has_adapters
from jax_sgmm._src.layers.rows import Forms
from jax_sgmm._src.layers.weights import Operands, operands_of

# A GEMM gathers its tokens anew for every 256 columns. Past this many, a sorted copy is faster.
_MOST_GATHERING_COLUMNS = 512
# With more rows an expert, Hopper's own decode GEMMs make up for the launches around them.
_MOST_STREAMED_ROWS_ON_HOPPER = 9
# With more rows an expert, dgrad loses more by transposing a weight than a second copy costs.
_MOST_TRANSPOSING_ROWS = 512

Reasons = Iterator[str]


class Objections:
    """Each `against_...` method yields the reasons against one fusion in this call."""

    def __init__(self, call: Call) -> None:
        self.call = call
        _, *pairs = call.formats or (None,) * 4
        self.forward: FormatPair | None = pairs[0]
        self.dgrad: FormatPair | None = pairs[1]
        self.wgrad: FormatPair | None = pairs[2]

    @property
    def _expands_mxfp4(self) -> bool:
        """Whether the up projection has the operands of `hopper_mxfp4`."""
        stored = self.call.arrays.up[0].forward
        is_mxfp4 = stored and stored.format and stored.format.is_stored_as(MXFP4)
        return bool(is_mxfp4 and self.forward and self.forward.a == BLOCKWISE_1X128)

    def _has_group_scales(self, projection: Projection, dgrad: bool = False) -> bool:
        """Whether a scale of one of its weights applies to the whole sum over K."""
        return any(
            w.group_scale is not None or (w.format and w.format.scale_spans_k)
            for w in self.weight_types(projection, dgrad)
        )

    def _is_plain(self, gemm: str) -> bool:
        """Whether the GEMM called "forward", "dgrad" or "wgrad" multiplies bfloat16 rows."""
        return self.call.dtype == BF16 and not getattr(self.call.layer.formats, gemm, None)

    @property
    def _width_multiple(self) -> int:
        """The up projection's fusions need a width that is a multiple of this."""
        return 32 if self._expands_mxfp4 else TILE

    def weight_types(self, projection: Projection, dgrad: bool = False) -> Operands:
        both = jax.eval_shape(lambda weights: operands_of(self.call, weights, dgrad), projection)
        return both[dgrad]

    def against_any_kernel(self) -> Reasons:
        if self.call.obstacle:
            yield self.call.obstacle
        if self.call.is_partitioned:
            yield "the layer runs GEMM by GEMM on a mesh"

    def against_fused_gemm(self, k: int) -> Reasons:
        call = self.call
        if call.capability is None:
            yield "no GPU is in sight, so the program must run on any"
        if cuda.is_decode(call.rows, call.arrays.experts):
            yield "with so few rows an expert, the decode GEMMs are faster"
        if k % 16:
            yield f"its K of {k} is no multiple of 16"

    def against_halves(self, k: int) -> Reasons:
        call, formats = self.call, self.call.layer.formats
        yield from self.against_fused_gemm(k)
        if call.width % self._width_multiple:
            yield f"a half is {call.width} wide, which is no multiple of {self._width_multiple}"
        if formats and not formats.has_local_scales:
            yield "gate and up would have to share scales"
        gate, up = self.weight_types(call.arrays.up)
        if gate != up or call.arrays.up[0].master != call.arrays.up[1].master:
            yield "gate and up differ in their format"
        if self._has_group_scales(call.arrays.up):
            yield "gate and up each have group scales"
        is_blockwise = gate.block == (TILE, TILE)
        is_frozen = call.wanted.names and any(weights.frozen for weights in call.arrays.up)
        if is_frozen and not (is_blockwise and self.dgrad):
            yield "the dgrad of these frozen weights takes each half alone"
        if not (is_blockwise or self._expands_mxfp4 or (gate.is_plain and not self.forward)):
            yield "the weights are not blockwise, MXFP4 or unquantized"

    def against_gathering(self, projection: Projection, gemm: str, k: int, columns: int) -> Reasons:
        yield from self.against_fused_gemm(k)
        pair = getattr(self, gemm)
        if not (self._is_plain(gemm) or (pair and pair.a == BLOCKWISE_1X128)):
            yield "its tokens are neither blockwise nor bfloat16"
        if has_adapters(projection):
            yield "its adapter reads the sorted rows"
        if self.call.choices == 1:
            yield "each token has one row, so a sorted copy is no larger"
        if gemm == "forward" and self._expands_mxfp4:
            if cuda.converts_weights(self.call.rows, self.call.arrays.experts):
                yield "with so many rows an expert, the faster MXFP4 kernel does not gather"
        elif columns > _MOST_GATHERING_COLUMNS:
            yield f"it has {columns} columns, and past {_MOST_GATHERING_COLUMNS} a copy is faster"

    def against_gathering_in_wgrad(self, has_adapter: bool, has_copy: bool) -> Reasons:
        yield from self.against_fused_gemm(0)
        if not self._is_plain("wgrad"):
            yield "its tokens are not bfloat16"
        if has_adapter:
            yield "an adapter's gradient reads the sorted rows"
        if has_copy:
            yield "dgrad has a sorted copy already"

    def against_adding(self, projection: Projection, k: int) -> Reasons:
        yield from self.against_fused_gemm(k)
        formats = self.call.layer.formats
        if self.call.dtype != BF16:
            yield f"the tokens are {self.call.dtype}, not bfloat16"
        if self._has_group_scales(projection) or (formats and not formats.has_local_scales):
            yield "scales of whole rows or groups would multiply it too"
        if formats and self.call.formats is None:
            yield "a mesh cuts the scales, so each GEMM quantizes its own operands"

    def against_one_copy(self, projection: Projection) -> Reasons:
        call, formats = self.call, self.call.formats
        _, k, n = projection[0].shape
        yield from self.against_fused_gemm(n)
        if not (formats and formats.of_weights == (BLOCKWISE_128X128,) * 2):
            yield "only blockwise weights have the same blocks in both directions"
        if call.capability != cuda.HOPPER or k % 32:
            yield "no kernel transposes this weight as it reads it"
        if call.rows > _MOST_TRANSPOSING_ROWS * call.arrays.experts:
            yield f"past {_MOST_TRANSPOSING_ROWS} rows an expert, a second copy is faster"

    def against_epilogue(self, k: int, multiple: int) -> Reasons:
        yield from self.against_fused_gemm(k)
        if self.call.dtype != BF16:
            yield f"the tokens are {self.call.dtype}, not bfloat16"
        if self.call.width % multiple:
            yield f"the width of {self.call.width} is no multiple of {multiple}"

    def against_activation(self, fmt: Format | None, k: int, saves: Collection[str]) -> Reasons:
        yield from self.against_epilogue(k, self._width_multiple)
        if fmt != BLOCKWISE_1X128:
            yield "its tokens are not blockwise"
        if self._expands_mxfp4 and self._has_group_scales(self.call.arrays.up):
            yield "the MXFP4 kernel's activation takes no group scales"
        if self.call.layer.batch > 1:
            yield "the members of a vmap need separate scales, which take a pass of their own"
        if "hidden rows" in saves:
            yield "the hidden rows are saved for wgrad, in a form that the epilogue does not write"

    def against_dact(self, fmt: Format | None, k: int, results: Sequence[Forms]) -> Reasons:
        call, formats = self.call, self.call.layer.formats
        yield from self.against_epilogue(k, TILE)
        if call.arrays.router_weights is None:
            yield "without router weights it would raise the step's peak memory"
        if not (call.layer.activation and call.layer.activation.gated):
            yield "the activation is not gated"
        if self._has_group_scales(call.arrays.down, dgrad=True):
            yield "the epilogue applies no group scales"
        if fmt != BLOCKWISE_1X128 and formats and formats.dgrad:
            yield "dgrad is neither blockwise nor unquantized"
        for spec in (forms.first_pass for forms in results):
            if spec.dbias:
                yield "the epilogue cannot sum the gradient of b_in"
            if not {spec.rowwise, spec.columnwise} <= {None, fmt} or (fmt and spec.plain):
                yield "a GEMM takes the gradient in another format than this dgrad's rows"

    def against_hidden_gradient(self, gradients: Sequence[Forms]) -> Reasons:
        call = self.call
        if call.width % 16:
            yield f"the width of {call.width} is no multiple of 16"
        if call.arrays.router_weights is None:
            if len(gradients) == 1 or any(forms.via_plain for forms in gradients):
                yield "without router weights the quantizer does the same in as few passes"
            if unweighted_dtype(call.dtype) != call.dtype:
                yield "it would need dgrad's result in float32"

    def against_wgrad_halves(self) -> Reasons:
        if self.call.arrays.up[0].transposed:
            yield "a kernel splits its result between columns, and transposed halves are rows"

    @functools.cached_property
    def decode_spec(self) -> DecodeSpec | None:
        """`decode_layer`'s options, with the kernels that take the arrays, or None if none do."""
        call, (x, _, up, down) = self.call, self.call.arrays
        spec = DecodeSpec(call.layer.activation, call.layer.formats, call.result_dtype)
        hidden = ShapeDtypeStruct((call.rows, call.width), x.dtype)
        kernels = cuda.choose_decode_kernels(
            x, hidden, self.weight_types(up + down), call.choices, spec, call.capability
        )
        return spec._replace(kernels=kernels) if kernels else None

    def against_decode(self) -> Reasons:
        call, layer, (x, _, up, down) = self.call, self.call.layer, self.call.arrays
        if has_adapters(up + down):
            yield "it takes no adapters"
        if layer.exchange or layer.window or any(layer.shards):
            yield "other devices take part in it"
        if not cuda.is_decode(call.rows, call.arrays.experts):
            yield "it has too many rows an expert"
        if call.choices is not None and call.rows > cuda.most_streamed_choices():
            yield f"it has more than {cuda.most_streamed_choices()} choices"
        if self.forward and self.forward.a not in (BLOCKWISE_1X128, MXFP8):
            yield "the recipe is not None, blockwise or mxfp8"
        if self.decode_spec is None:
            yield "the kernels take 16-bit tokens, and weights that they can read as they are"
        elif self.decode_spec.kernels != "streamed":
            return
        is_many = call.rows > _MOST_STREAMED_ROWS_ON_HOPPER * call.arrays.experts
        rows = operands.type_of(None, (call.rows, x.shape[1]), x.dtype)
        if is_many and not cuda.streams(rows, self.weight_types(up)[0], call.capability):
            yield f"past {_MOST_STREAMED_ROWS_ON_HOPPER} rows an expert, this GPU has faster GEMMs"
