"""The plan of one call: its passes and GEMMs, what they fuse, and what is saved between them.

`plan_layer` makes every such decision, from a `Call` alone. `forward.py` and `backward.py` then
follow the plan. The logger "jax_sgmm" prints each plan at the level DEBUG.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
from jax.core import ShapedArray

from jax_sgmm._src.core.formats import unweighted_dtype
from jax_sgmm._src.core.recipes import BEFORE_UPCAST, BLOCKWISE_1X128, MXFP8
from jax_sgmm._src.core.specs import DecodeSpec, GemmSpec, QuantizeSpec
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.fusions import FusionRules
from jax_sgmm._src.layers.layer import Projection, joins_halves
from jax_sgmm._src.layers.rows import Forms, as_read
from jax_sgmm._src.layers.swizzling import swizzled, swizzles
from jax_sgmm._src.ops import Gemm, GemmStep, Mode


class ForwardPlan(NamedTuple):
    """The steps of the forward pass, in order."""

    x: Forms  # the pass that sorts and quantizes the input
    up: GemmStep
    hidden: Forms  # the pass that activates; empty if `up` does that in its epilogue
    down: GemmStep
    saves: frozenset[str]  # of "tokens", "sorted rows", "preactivation" and "hidden rows"
    one_copy: frozenset[str]  # of "w_in" and "w_out": those whose forward copy serves dgrad too


class BackwardPlan(NamedTuple):
    """The steps of the backward pass, in order. The three uses of `dy` may share a pass."""

    dy_for_bias: Forms
    dy_for_dgrad: Forms
    dy_for_wgrad: Forms
    down_dgrad: GemmStep
    dact: str  # what differentiates the activation: "epilogue", "hidden_gradient" or "quantizer"
    dpreactivation: tuple[Forms, ...]  # what dact writes for each array of the preactivation
    hidden: Forms  # and what it writes of the hidden rows, which it computes again
    down_wgrad: GemmStep
    x: Forms  # the pass that sorts and quantizes saved tokens
    up_wgrad: GemmStep
    up_dgrad: GemmStep


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """A call has either `decode` or `forward`. One without `backward` is inference."""

    call: Call
    decode: DecodeSpec | None
    forward: ForwardPlan | None
    backward: BackwardPlan | None
    declined: tuple[str, ...]  # each fusion that is not used, and why

    def __str__(self) -> str:
        call, formats = self.call, self.call.layer.formats
        gpu = f"compute capability {call.capability / 10}" if call.capability else "any GPU"
        lines = [
            f"{call.rows} rows of {call.dtype} for {call.arrays.experts} experts, with recipe "
            f"{formats and formats.name}, on {gpu}",
            f"gradients: {', '.join(call.wanted.names) or 'none'}",
        ]
        if self.decode:
            lines.append(f"forward: decode_layer, {self.decode.kernels}")
        for name, steps in (("forward", self.forward), ("backward", self.backward)):
            described = (
                {field: _words(step) for field, step in steps._asdict().items()} if steps else {}
            )
            lines += [f"{name} {field}: {words}" for field, words in described.items() if words]
        return "\n  ".join([*lines, *(f"declined {reason}" for reason in self.declined)])


def _words(step: object) -> str:
    """A field of a plan as it is printed, or "" for a step that does nothing."""
    if isinstance(step, Forms):
        names = ("rowwise", "columnwise", "plain", "dbias", "swizzled")
        words = ", ".join(name for name in names if getattr(step.spec, name))
        return (
            words + " (weighted)" * step.weighted + " (via plain rows)" * step.via_plain
            if words
            else ""
        )
    if isinstance(step, frozenset):
        return ", ".join(sorted(step))
    if isinstance(step, tuple) and not isinstance(step, GemmStep):
        return "; ".join(filter(None, map(_words, step)))
    return str(step)


def plan_layer(call: Call) -> LayerPlan:
    """The plan for `call`."""
    rules = FusionRules(call)
    if not call.wanted.names and (decode := rules.decode()):
        return LayerPlan(call, decode, None, None, ())
    forward = _plan_forward(call, rules)
    backward = _plan_backward(call, forward, rules) if call.wanted.names else None
    return LayerPlan(call, None, *_with_swizzling(call, forward, backward), tuple(rules.declined))


def _with_swizzling(
    call: Call, forward: ForwardPlan, backward: BackwardPlan | None
) -> tuple[ForwardPlan, BackwardPlan | None]:
    """The plans in which the quantizer writes what block-scaled GEMMs read, if they are used."""
    up_steps = (backward.up_dgrad, backward.up_wgrad) if backward else ()
    down_steps = (backward.down_dgrad, backward.down_wgrad) if backward else ()
    if not swizzles(call, (forward.up, *up_steps), (forward.down, *down_steps)):
        return forward, backward

    def of_tokens(forms: Forms) -> Forms:
        """Tokens from other devices may be FP8 already, which another kernel sorts."""
        return forms if call.layer.exchange else swizzled(forms)

    forward = forward._replace(x=of_tokens(forward.x), hidden=swizzled(forward.hidden))
    if backward is None:
        return forward, None
    backward = backward._replace(
        dy_for_bias=of_tokens(backward.dy_for_bias),
        dy_for_dgrad=of_tokens(backward.dy_for_dgrad),
        dy_for_wgrad=of_tokens(backward.dy_for_wgrad),
        x=of_tokens(backward.x),
    )
    # A joined gradient of two weights is cut in halves, which swizzled scales cannot be.
    if backward.dact == "quantizer" and not forward.up.joins:
        dpreactivation = tuple(map(swizzled, backward.dpreactivation))
        backward = backward._replace(
            dpreactivation=dpreactivation, hidden=swizzled(backward.hidden)
        )
    return forward, backward


def weighs_hidden_rows(call: Call) -> bool:
    """Whether the router weights enter wgrad with the hidden rows, and not with `dy`.

    One copy of `dy` can then serve dgrad and wgrad. In float16 they go with `dy`, which loss
    scaling keeps in range.
    """
    return call.dtype.name != "float16"


def _forms(
    call: Call,
    projection: Projection,
    *,
    of_gradient: bool = False,
    rowwise: object = False,
    columnwise: object = False,
    dbias: object = False,
    is_saved: object = False,
    is_joined: object = False,
) -> Forms:
    """The forms that the recipe gives a projection's input, or the gradient of its result.

    They are upcast if the projection's GEMMs would do that first. But a columnwise form that
    `is_saved` stays small, and XLA upcasts a gradient that `is_joined` as it cuts it in halves.
    """
    _, forward, dgrad, wgrad = call.formats or (None,) * 4
    row_gemm = dgrad if of_gradient else forward
    of_rows = row_gemm.a if rowwise and row_gemm else None
    of_columns = (wgrad.b if of_gradient else wgrad.a) if columnwise and wgrad else None
    if of_rows and not is_joined:
        of_rows = as_read(call, of_rows, projection, Mode.DGRAD if of_gradient else Mode.FORWARD)
    if of_columns and not (is_joined or is_saved):
        of_columns = as_read(call, of_columns, projection, Mode.WGRAD)
    plain = bool((rowwise and not of_rows) or (columnwise and not of_columns))
    spec = QuantizeSpec(of_rows, of_columns, plain=plain, dbias=bool(dbias), zero_padding=False)
    # Under `vmap`, rowwise scales belong to one member's rows of an expert, and columnwise ones to
    # all of the expert's rows. Those need different bounds, so they take separate passes.
    return Forms(spec, via_plain=call.layer.batch > 1 and of_rows is not None)


def _gemms(call: Call, mode: Mode, spec: GemmSpec, is_down: bool) -> GemmStep:
    """The forward GEMMs or the dgrads of a projection, with nothing fused."""
    projection = call.arrays.down if is_down else call.arrays.up
    formats, shards = call.layer.formats, call.shards_of(is_down)
    return GemmStep(tuple(Gemm(mode, spec, formats, w.frozen, shards=shards) for w in projection))


def _wgrads(call: Call, types: tuple[ShapedArray | None, ...], is_down: bool) -> GemmStep:
    """A wgrad for each weight whose gradient has one of `types`."""
    transposed = (call.arrays.up or call.arrays.down)[0].transposed

    def wgrad(dw: ShapedArray) -> Gemm:
        spec, unreduced = GemmSpec(dw.dtype), dw.sharding.spec.unreduced
        shards = call.shards_of(is_down)
        return Gemm(Mode.WGRAD, spec, call.layer.formats, False, unreduced, shards, transposed)

    return GemmStep(tuple(wgrad(dw) for dw in types if dw is not None))


def _plan_forward(call: Call, rules: FusionRules) -> ForwardPlan:
    (_, router_weights, up, down), wanted = call.arrays, call.wanted
    activation, is_sorted = call.layer.activation, call.choices is None
    saves = set()
    if wanted.needs_x:
        saves.add("tokens" if call.has_smaller_tokens else "sorted rows")
    # With router weights the backward pass computes the hidden rows anyway, for their gradient.
    # Without, saved ones let wgrad free its copy of `dy` before dgrad runs, which lowers the peak.
    if wanted.needs_hidden and router_weights is None:
        saves.add("hidden rows")
    recomputes_hidden = wanted.needs_hidden and "hidden rows" not in saves
    if (wanted.needs_dh and (down or activation)) or recomputes_hidden:
        saves.add("preactivation")

    # Only what is returned as it is needs zeros in its dead rows.
    up_spec = GemmSpec(call.dtype, zero_padding=is_sorted and not (down or activation))
    up_step = rules.up_forward(_gemms(call, Mode.FORWARD, up_spec, is_down=False), saves)
    rowwise, columnwise = bool(up) and not up_step.gathers, "sorted rows" in saves
    x = _forms(call, up, rowwise=rowwise, columnwise=columnwise, is_saved=True)
    if not down:
        hidden = Forms(QuantizeSpec(plain=True, zero_padding=is_sorted))
    else:
        rowwise, columnwise = not up_step.activates, "hidden rows" in saves
        hidden = _forms(call, down, rowwise=rowwise, columnwise=columnwise, is_saved=True)
    hidden = hidden._replace(spec=hidden.spec._replace(activation=activation))
    # A row is rounded before its router weight applies, so float16 would not do for it.
    dtype = call.result_dtype if router_weights is None else unweighted_dtype(call.dtype)
    down_step = _gemms(call, Mode.FORWARD, GemmSpec(dtype, zero_padding=is_sorted), is_down=True)
    dgrads = ("w_in", wanted.x, False), ("w_out", wanted.needs_dh, True)
    one_copy = {name for name, runs, is_down in dgrads if runs and rules.keeps_one_copy(is_down)}
    down_step = rules.down_forward(down_step)
    return ForwardPlan(x, up_step, hidden, down_step, frozenset(saves), frozenset(one_copy))


def _plan_backward(call: Call, forward: ForwardPlan, rules: FusionRules) -> BackwardPlan:
    (_, _, up, down), wanted = call.arrays, call.wanted
    dpreactivation = _dpreactivation_forms(call, forward.up.joins)
    recomputes_hidden = wanted.needs_hidden and "hidden rows" not in forward.saves
    hidden = _forms(call, down, columnwise=recomputes_hidden)
    down_dgrad, dact = GemmStep(), "quantizer"
    if down and wanted.needs_dh:
        spec = GemmSpec(call.dh_dtype, zero_padding=False)
        down_dgrad = _gemms(call, Mode.DGRAD, spec, is_down=True)
        results = [*dpreactivation, hidden]
        down_dgrad = rules.down_dgrad(down_dgrad, results, "w_out" in forward.one_copy)
        # The kernel `hidden_gradient` leaves some formats to a second pass.
        is_joined = len(dpreactivation) == 1 and (len(up) == 2 or joins_halves(call.layer, up))
        by_kernel = [_for_hidden_kernel(forms, call.width * is_joined) for forms in dpreactivation]
        if down_dgrad.differentiates:
            dact = "epilogue"
        elif rules.hidden_gradient(by_kernel):
            dact, dpreactivation = "hidden_gradient", tuple(by_kernel)
            hidden = _for_hidden_kernel(hidden, 0)

    up_dgrad, up_wgrad = GemmStep(), _wgrads(call, wanted.w_in, is_down=False)
    if up and wanted.x:
        spec = GemmSpec(wanted.x.dtype, zero_padding=call.choices is None)
        up_dgrad = _gemms(call, Mode.DGRAD, spec, is_down=False)
    up_wgrad = rules.up_wgrad(up_wgrad, forward.up.joins, "tokens" in forward.saves)
    up_dgrad = rules.up_dgrad(up_dgrad, forward.up.joins, "w_in" in forward.one_copy)
    reads_dy = (down_dgrad.gemms and not down_dgrad.gathers) or wanted.lora_a_out
    has_sorted_dy = _forms(call, down, of_gradient=True, rowwise=reads_dy).spec.plain
    down_wgrad = rules.down_wgrad(_wgrads(call, (wanted.w_out,), is_down=True), has_sorted_dy)
    return BackwardPlan(
        *_dy_forms(call, rowwise=bool(reads_dy), is_gathered=down_wgrad.gathers),
        down_dgrad,
        dact,
        dpreactivation,
        hidden,
        down_wgrad,
        _forms(call, up, columnwise="tokens" in forward.saves and not up_wgrad.gathers),
        up_wgrad,
        up_dgrad,
    )


def _dy_forms(call: Call, rowwise: bool, is_gathered: bool) -> tuple[Forms, Forms, Forms]:
    """The passes over `dy` for `b_out`'s gradient, for dgrad, and for wgrad unless it gathers."""
    columnwise = not is_gathered and (call.wanted.w_out or call.wanted.lora_b_out)
    dbias = call.wanted.b_out

    def forms(weighted: bool = False, **needed: object) -> Forms:
        unweighted = _forms(call, call.arrays.down, of_gradient=True, **needed)
        return unweighted._replace(weighted=weighted)

    if call.arrays.router_weights is None:
        return (forms(rowwise=rowwise, columnwise=columnwise, dbias=dbias),) * 3
    if not weighs_hidden_rows(call):
        both = forms(weighted=True, columnwise=columnwise, dbias=dbias)
        return both, forms(rowwise=rowwise), both
    for_bias = forms(weighted=True, dbias=dbias)
    if call.repeats_tokens:  # a pass of its own quantizes each token once, for all of its rows
        return for_bias, forms(rowwise=rowwise), forms(columnwise=columnwise)
    return for_bias, *(forms(rowwise=rowwise, columnwise=columnwise),) * 2


def _dpreactivation_forms(call: Call, is_joined: bool) -> tuple[Forms, ...]:
    """The forms of the gradient of each array of the preactivation."""
    wanted = call.wanted
    if not call.arrays.up:
        return (Forms(QuantizeSpec(plain=wanted.x is not None, zero_padding=False)),)
    gradients = wanted.w_in, wanted.b_in, wanted.lora_a_in, wanted.lora_b_in
    per_array = [map(any, gradients)] if is_joined else zip(*gradients, strict=True)
    forms = functools.partial(_forms, call, call.arrays.up, of_gradient=True, is_joined=is_joined)
    return tuple(
        forms(rowwise=wanted.x or da, columnwise=dw or db, dbias=dbias)
        for dw, dbias, da, db in per_array
    )


def _for_hidden_kernel(forms: Forms, half_width: int) -> Forms:
    """`forms` as `hidden_gradient` gives them. `half_width` is 0 unless the rows are `[gate | up]`.

    The kernel writes blockwise and MXFP8 results itself. For any other format, or if a block would
    span gate and up, it writes plain rows, which a second pass quantizes.
    """
    rowwise, columnwise = (fmt and BEFORE_UPCAST.get(fmt, fmt) for fmt in forms.spec[:2])
    has_small_blocks = {rowwise, columnwise} <= {None, BLOCKWISE_1X128, MXFP8}
    spans_halves = bool(rowwise and rowwise.block and half_width % (rowwise.block[1] or 1))
    return forms._replace(via_plain=forms.via_plain or not has_small_blocks or spans_halves)
