"""Which GEMMs take over twice as long as an equivalent call, and which call that is."""

import warnings

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import rows_of
from jax_sgmm._src.backends.cuda.kernel_choice import (
    UNTUNED,
    KernelChoice,
    Request,
    choose_kernel,
    keeps_elements,
    normalized_types,
)
from jax_sgmm._src.core.formats import BF16, INT4
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.warning import SlowPathWarning

# With fewer elements in its operands, a GEMM takes about as long as a launch on any kernel.
ELEMENTS_THAT_OUTLAST_A_LAUNCH = 1 << 22
# With more rows a group, a copy of the weights takes less time than their GEMM.
_ROWS_THAT_HIDE_A_COPY = 256
INSTALL_FOR_BLACKWELL = "pip install -e . -Ccmake.define.SGMM_BLACKWELL=ON"


def warn_if_slow(a: Operand, b: Operand, request: Request, kernel: KernelChoice) -> None:
    """Raise `SlowPathWarning` if the user could make `kernel` over twice as fast."""
    if (
        request.spec.internal
        or request.kernel
        or a.data.size + b.data.size < ELEMENTS_THAT_OUTLAST_A_LAUNCH
    ):
        return
    a, b = normalized_types(a, b)
    if cause := _cause(a, b, request, kernel):
        message = f"A GEMM of {_describe(a)} by {_describe(b)} {cause}."
        warnings.warn(message, SlowPathWarning, stacklevel=2)


def _cause(a: Operand, b: Operand, request: Request, kernel: KernelChoice) -> str | None:
    if _lacks_blackwell_kernel(a, b, request):
        return (
            "runs on mma.sync, since this build leaves out the kernels for this GPU's own tensor "
            "cores. Those have not yet run on any such GPU. To try them, run "
            f"`{INSTALL_FOR_BLACKWELL}` in jax_sgmm's source, and then `python -m jax_sgmm`, "
            "which checks them"
        )
    if kernel.name == UNTUNED:
        return f"has no tuned kernel, and takes up to ten times as long as others; {_remedy(a, b)}"
    if any(conversion.planes > 1 for conversion in kernel.conversions):
        return f"takes several passes of the tensor cores to keep its bits; {_remedy(a, b)}"
    if kernel.name == "mma_upcast" and b.data.dtype == INT4:
        return (
            "rescales its sums after every group of weights, which is slow for so many rows; if "
            "memory allows, pass weights.dequantize(jnp.bfloat16)"
        )
    is_bound_by_weights = rows_of(a) <= _ROWS_THAT_HIDE_A_COPY * b.data.shape[0]
    if request.m_grouped and is_bound_by_weights and not keeps_elements(a, b, kernel.conversions):
        if b.data.shape[1] % 32 or b.data.shape[2] % 32:
            return "pads its weights in every call; pad their axes to multiples of 32 beforehand"
        return "upcasts its weights in every call; pass both operands in the same recipe"
    return None


def _lacks_blackwell_kernel(a: Operand, b: Operand, request: Request) -> bool:
    if not ffi.is_blackwell(request.capability) or ffi.has_blackwell_gemms(request.capability):
        return False
    with ffi.using_capability(request.capability):
        return choose_kernel(a, b, request).is_cutlass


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
