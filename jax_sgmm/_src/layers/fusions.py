"""The choice of a layer's fusions, and the reason wherever one is declined.

`objections.py` has the reasons against each. If there is none, the registry of kernels has the last
word.
"""

import functools
import itertools
from collections.abc import Collection, Sequence

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.backends.cuda import Fusions
from jax_sgmm._src.core import operands, tiles
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.specs import DecodeSpec
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Projection, has_adapters
from jax_sgmm._src.layers.objections import Objections, Reasons
from jax_sgmm._src.layers.rows import Forms
from jax_sgmm._src.ops import GemmStep, Mode


class FusionRules(Objections):
    """Chooses the fusions of one call. `declined` collects the others, each with its reason."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.declined: list[str] = []

    def decode(self) -> DecodeSpec | None:
        """The options of the whole layer as one `decode_layer`, or None if it takes more steps."""
        arrays = self.call.arrays
        decodes = arrays.up and arrays.down and self._allows("decode_layer", self.against_decode())
        return self.decode_spec if decodes else None

    def keeps_one_copy(self, is_down: bool) -> bool:
        """Whether dgrad reads the forward GEMM's copy of the weights that the layer quantizes."""
        projection = self.call.arrays.down if is_down else self.call.arrays.up
        quantizes = self.forward and self.dgrad and not any(w.forward for w in projection)
        name = f"one copy of {'w_out' if is_down else 'w_in'}"
        return bool(projection and quantizes) and self._allows(
            name, self.against_one_copy(projection)
        )

    def up_forward(self, step: GemmStep, saves: Collection[str]) -> GemmStep:
        """The up projection's GEMM may read two weights, gather its tokens and activate."""
        call, (_, _, up, down) = self.call, self.call.arrays
        if not up:
            return step
        name, fmt, k = "the up projection", self.forward and self.forward.a, up[0].shape[1]
        if len(up) == 2 and not self._allows(f"one GEMM for {name}", self.against_halves(k)):
            return step
        columns = sum(weights.shape[2] for weights in up)
        gathers = call.choices is not None and self._allows(
            f"gathering in {name}", self.against_gathering(up, "forward", k, columns)
        )
        activates = bool(down and call.layer.activation) and self._allows(
            f"the activation in {name}", self.against_activation(fmt, k, saves)
        )
        fusions = Fusions(
            gathers,
            "b_along_n" if len(up) == 2 else "",
            call.layer.activation if activates else None,
        )
        step = self._with_kernel(name, step, fusions, k, up)
        # One kernel for both halves writes `[gate | up]` as one array. In training, the products
        # of two GEMMs are concatenated too, since one joined gradient needs less memory than two.
        joins = len(up) == 2 and (step.kernel is not None or bool(call.wanted.names))
        keeps_product = "preactivation" in saves or not step.activates
        return step._replace(keeps_product=keeps_product, joins=joins)

    def down_forward(self, step: GemmStep) -> GemmStep:
        """The down projection's GEMM fuses nothing but an adapter's product."""
        down = self.call.arrays.down
        return self._with_kernel("the down projection", step, Fusions(), self.call.width, down)

    def down_dgrad(self, step: GemmStep, results: Sequence[Forms], one_copy: bool) -> GemmStep:
        """The down projection's dgrad may gather `dy`, and give `results` from its epilogue."""
        call, down = self.call, self.call.arrays.down
        name, fmt, k = "the down dgrad", self.dgrad and self.dgrad.a, down[0].shape[2]
        gathers = call.choices is not None and self._allows(
            f"gathering in {name}", self.against_gathering(down, "dgrad", k, call.width)
        )
        differentiates = call.layer.activation is not None and self._allows(
            f"dact in {name}", self.against_dact(fmt, k, results)
        )
        activation = call.layer.activation if differentiates else None
        fusions = Fusions(gathers, activation=activation, differentiates=differentiates)
        return self._with_kernel(name, step, fusions, k, down, one_copy)

    def hidden_gradient(self, gradients: Sequence[Forms]) -> bool:
        """Whether one kernel does all that lies between the two dgrads."""
        return self._allows("hidden_gradient", self.against_hidden_gradient(gradients))

    def up_dgrad(self, step: GemmStep, is_joined: bool, one_copy: bool) -> GemmStep:
        """One dgrad may read gate's and up's weights, if their products are joined."""
        up = self.call.arrays.up
        if not step.gemms or (len(up) == 2 and not is_joined):
            return step
        k, fusions = sum(w.shape[2] for w in up), Fusions(halves="b_along_k" if is_joined else "")
        return self._with_kernel("the up dgrad", step, fusions, k, up, one_copy)

    def down_wgrad(self, step: GemmStep, has_sorted_dy: bool) -> GemmStep:
        """The down projection's wgrad may gather `dy`."""
        call, name = self.call, "the down wgrad"
        against = self.against_gathering_in_wgrad(bool(call.wanted.lora_b_out), has_sorted_dy)
        if not (step.gemms and call.choices and self._allows(f"gathering in {name}", against)):
            return step
        return self._with_wgrad_kernel(name, step, Fusions(gathers=True), call.arrays.down)

    def up_wgrad(self, step: GemmStep, is_joined: bool, has_tokens: bool) -> GemmStep:
        """One wgrad may write gate's and up's gradients if those are joined, and gather `x`."""
        call, name, up = self.call, "the up wgrad", self.call.arrays.up
        if not step.gemms or len(step.gemms) < len(up):
            return step
        if len(up) == 2 and not (
            is_joined and self._allows(f"one GEMM for {name}", self.against_wgrad_halves())
        ):
            return step
        against = self.against_gathering_in_wgrad(any(call.wanted.lora_a_in), has_copy=False)
        gathers = has_tokens and self._allows(f"gathering in {name}", against)
        return self._with_wgrad_kernel(
            name, step, Fusions(gathers, "out" if len(up) == 2 else ""), up
        )

    def _allows(self, fusion: str, against: Reasons) -> bool:
        reason = next(itertools.chain(self.against_any_kernel(), against), None)
        if reason is not None:
            self.declined.append(f"{fusion}: {reason}")
        return reason is None

    def _with_kernel(
        self,
        name: str,
        step: GemmStep,
        allowed: Fusions,
        k: int,
        projection: Projection,
        one_copy: bool = False,
    ) -> GemmStep:
        """`step` with the kernel that has the most of the `allowed` fusions.

        Such a kernel must take any halves, and add any adapter's product.
        """
        if has_adapters(projection):
            if not self._allows(
                f"every fusion in {name}, whose adapter's product takes a GEMM",
                self.against_adding(projection, k),
            ):
                return step
            allowed = allowed._replace(adds=True)
        if not allowed.names:
            return step
        call, dgrad = self.call, step.gemms[0].mode is Mode.DGRAD
        pair, weights = (
            self.dgrad if dgrad else self.forward,
            self.weight_types(projection, dgrad and not one_copy),
        )
        rows = operands.type_of(pair and pair.a, (call.rows, k), call.dtype)
        request = cuda.Request.of(True, step.gemms[0].spec, call.capability)
        without_epilogue = allowed._replace(activation=None, differentiates=False)
        ranked = [
            fusions._replace(gathers=gathers)
            for fusions in (allowed, without_epilogue)
            for gathers in (allowed.gathers, False)
        ]
        choose = functools.partial(cuda.choose_fused_projection, rows, weights, dgrad, request)
        candidates = [fusions for fusions in dict.fromkeys(ranked) if fusions.names]
        return self._using(name, step, allowed, next(filter(None, map(choose, candidates)), None))

    def _with_wgrad_kernel(
        self, name: str, step: GemmStep, fusions: Fusions, projection: Projection
    ) -> GemmStep:
        call = self.call
        if not fusions.names:
            return step

        def columnwise(fmt: Format | None, columns: int) -> Operand:
            if fmt is None:
                return operands.type_of(None, (call.rows, columns), call.dtype, Layout.MN_MAJOR)
            shape = (tiles.tile_count(call.rows, call.arrays.experts), columns, TILE)
            return operands.type_of(fmt, shape, call.dtype, Layout.TILED)

        (of_x, of_dy), (_, k, n) = self.wgrad or (None, None), projection[0].shape
        x, dy = columnwise(of_x, k), columnwise(of_dy, len(projection) * n)
        request = cuda.Request.of(False, step.gemms[0].spec, call.capability)
        return self._using(name, step, fusions, cuda.choose_fused(x, dy, request, fusions))

    def _using(
        self, name: str, step: GemmStep, allowed: Fusions, kernel: cuda.KernelChoice | None
    ) -> GemmStep:
        """`step` with `kernel`. The `allowed` fusions that it lacks are declined."""
        used, gpu = kernel.fusions.names if kernel else [], (self.call.capability or 0) / 10
        self.declined += [
            f"{fusion} in {name}: no kernel for compute capability {gpu} has it for these formats"
            for fusion in allowed.names
            if fusion not in used
        ]
        return step._replace(kernel=kernel)
