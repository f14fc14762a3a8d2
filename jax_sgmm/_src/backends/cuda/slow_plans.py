"""Which plans take over twice as long as that of an equivalent call, and which call that is."""

import warnings

import jax

from jax_sgmm._src.backends.cuda.conversions import normalize, rows_of
from jax_sgmm._src.backends.cuda.plan import UNTUNED, Plan, Request, keeps_elements
from jax_sgmm._src.core.formats import BF16, INT4
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.warning import SlowPathWarning

# With fewer elements in its operands, a GEMM takes about as long as a launch on any kernel.
_LEAST_ELEMENTS = 1 << 22
# With more rows a group, a copy of the weights takes less time than their GEMM.
_ROWS_THAT_HIDE_A_COPY = 256


def warn_if_slow(a: Operand, b: Operand, request: Request, plan: Plan) -> None:
    """Raise `SlowPathWarning` if the user could make `plan` over twice as fast."""
    if request.internal or request.kernel or a.data.size + b.data.size < _LEAST_ELEMENTS:
        return
    a, b = jax.eval_shape(lambda a, b: (normalize(a), normalize(b)), a, b)
    if cause := _cause(a, b, request, plan):
        message = f"A GEMM of {_describe(a)} by {_describe(b)} {cause}."
        warnings.warn(message, SlowPathWarning, stacklevel=2)


def _cause(a: Operand, b: Operand, request: Request, plan: Plan) -> str | None:
    if plan.kernel == UNTUNED:
        return f"has no tuned kernel, and takes up to ten times as long as others; {_remedy(a, b)}"
    if any(conversion.planes > 1 for conversion in plan.conversions):
        return f"takes several passes of the tensor cores to keep its bits; {_remedy(a, b)}"
    if plan.kernel == "mma_upcast" and b.data.dtype == INT4:
        return (
            "rescales its sums after every group of weights, which is slow for so many rows; if "
            "memory allows, pass weights.dequantize(jnp.bfloat16)"
        )
    is_bound_by_weights = rows_of(a) <= _ROWS_THAT_HIDE_A_COPY * b.data.shape[0]
    if request.m_grouped and is_bound_by_weights and not keeps_elements(a, b, plan.conversions):
        if b.data.shape[1] % 32 or b.data.shape[2] % 32:
            return "pads its weights in every call; pad their axes to multiples of 32 beforehand"
        return "upcasts its weights in every call; pass both operands in the same recipe"
    return None


def _remedy(a: Operand, b: Operand) -> str:
    wide = sorted({x.data.dtype.name for x in (a, b) if x.is_plain and x.data.dtype != BF16})
    if wide:
        return (
            f"if 8 bits are enough, cast {' and '.join(wide)} operands with .astype(jnp.bfloat16), "
            "and for gradients ask for a bfloat16 result too"
        )
    return "quantize both operands with one recipe, or pass the tokens in bfloat16"


def _describe(operand: Operand) -> str:
    blocks = f" in blocks of {operand.block}" if operand.block else ""
    return f"{operand.data.dtype.name}{list(operand.data.shape)}{blocks}"
