"""Which kernel serves a GEMM on a given GPU, and which conversions its operands need first.

The extension's registry says what each kernel accepts. The handler consults it again on the device
that runs the program, so a choice without `Fusions` is served by any other GPU too.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import (
    PROMOTION_K,
    Conversion,
    convert,
    is_transposed,
    normalize,
    rows_of,
)
from jax_sgmm._src.core.activations import Activation
from jax_sgmm._src.core.formats import BF16, F32
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.recipes import BEFORE_UPCAST, UPCAST_MXFP8
from jax_sgmm._src.core.specs import GemmSpec

# A kernel upcasts a weight anew for every 128 rows. From this many a group, one pass is cheaper.
ROWS_THAT_REPAY_UPCASTING = 1536
# The kernel for what is left over, which is about ten times slower than the others.
UNTUNED = "portable"

Conversions = tuple[Conversion, Conversion]
_AS_STORED = (Conversion.KEEP, Conversion.KEEP)
_OF_SCALES = {Conversion.KEEP, Conversion.ROW_SCALES, Conversion.TILE_SCALES}

# Only for its `eval_shape`. `jit` keeps each trace, and the same types come up again and again.
_convert = jax.jit(convert, static_argnums=(2, 3))

# JAX keys its caches by this, and keeps it apart for each thread.
_named_kernel = jax.make_user_context(None)


class Fusions(NamedTuple):
    """What a GEMM does besides multiplying."""

    gathers: bool = False  # it takes an operand's sorted rows from the tokens, by an index
    halves: str = ""  # what lies in two arrays, gate's and up's: "b_along_n", "b_along_k" or "out"
    activation: Activation | None = None  # its epilogue applies this, and quantizes the result
    differentiates: bool = False  # its epilogue applies the derivative of `activation` instead
    accumulates: bool = False  # it adds its result to an array in place
    adds: bool = False  # it adds the low-rank product of an adapter to its accumulator

    @property
    def names(self) -> list[str]:
        """Each of them in a word or two."""
        epilogue = "dact" if self.differentiates else "the activation"
        present = {
            "gathering": self.gathers,
            "halves": self.halves,
            epilogue: self.activation,
            "the adapter's product": self.adds,
        }
        return [name for name, is_present in present.items() if is_present]


_UNFUSED = Fusions()


class KernelChoice(NamedTuple):
    """How one GEMM runs."""

    name: str
    conversions: Conversions
    scratch_words: int
    fusions: Fusions

    @property
    def is_cutlass(self) -> bool:
        """Whether it is one of the optional kernels for compute capability 10.x."""
        return self.name.startswith("cutlass_")


class Request(NamedTuple):
    """What the choice depends on besides the operands' types."""

    m_grouped: bool
    capability: int  # such as 90
    kernel: str | None = None  # leaves only the kernel of this name to choose
    spec: GemmSpec = GemmSpec(BF16)

    @classmethod
    def of(cls, m_grouped: bool, spec: GemmSpec, capability: int | None) -> "Request":
        """The request in this thread. For a GPU that is not known, operands suit Hopper."""
        return cls(m_grouped, capability or ffi.HOPPER, named_kernel(), spec)


def is_decode(rows: int, groups: int) -> bool:
    """Whether a GEMM has so few rows that it is little more than a stream of weights."""
    return ffi.kernels is not None and rows <= ffi.kernels.decode_rows * groups


def converts_weights(rows: int, groups: int) -> bool:
    """Whether a GEMM has the rows for the kernel that converts MXFP4 to FP8 in shared memory."""
    return bool(rows >= ffi.extension().converting_rows * groups)


def most_streamed_choices() -> int:
    """How many ids the kernels of `decode_layer` can count."""
    return int(ffi.extension().most_streamed_choices)


def most_thin_columns() -> int:
    """How many columns of a bfloat16 operand the thin GEMM multiplies by FP8 rows at once."""
    return int(ffi.kernels.thin_rows) if ffi.kernels else sys.maxsize


def choose_kernel(a: Operand, b: Operand, request: Request) -> KernelChoice:
    """The choice for operands of these types.

    Conversions that need one pass of the tensor cores are tried first, and then those that need
    several. Among each, the kernel wins that comes first in the registry. What no tuned kernel
    accepts goes to the untuned one as it is.
    """
    if found := choose_block_scaled(a, b, request):
        return found
    names, (a, b) = ffi.extension().gemm_names(), normalized_types(a, b)
    select = functools.partial(_select, a, b, request)
    streams_b = request.m_grouped and is_decode(rows_of(a), b.data.shape[0])
    may_copy_b = request.spec.internal or request.kernel is not None or not streams_b
    of_a = Conversion.UPCAST if _upcasts_tokens(a, b, request) else _in_bfloat16(a, request)
    planes = of_a, _in_bfloat16(b, request)
    rounds = (
        _exact_conversions(a, b, request, may_copy_b),
        _plane_conversions(a, b, planes, may_copy_b),
    )
    for conversions in rounds:
        tuned = [found for found in map(select, conversions) if found and found.name != UNTUNED]
        if tuned:
            return min(tuned, key=lambda found: names.index(found.name))
    if found := select(_AS_STORED) or (None if request.kernel else select(planes)):
        return found
    raise ValueError(
        f"kernel {request.kernel!r} cannot multiply {a} by {b} at compute capability "
        f"{request.capability / 10}; the kernels are {', '.join(names)}"
    )


def choose_block_scaled(a: Operand, b: Operand, request: Request) -> KernelChoice | None:
    """A kernel whose tensor cores apply the scales of both operands, or None if none does."""
    if not ffi.has_blackwell_gemms(request.capability) or a.is_plain or b.is_plain:
        return None
    of_a, of_b = (Conversion.E8M0_SCALES if _has_own_scales(x) else Conversion.KEEP for x in (a, b))
    found = _select(*normalized_types(a, b), request, (of_a, of_b))
    return found if found and found.is_cutlass else None


def choose_fused(a: Operand, b: Operand, request: Request, fusions: Fusions) -> KernelChoice | None:
    """`choose_kernel` with `fusions`, or None if only a worse kernel has them, or none."""
    if is_transposed(b):
        return choose_transposed(a, b, request, fusions)
    unfused = choose_kernel(a, b, request)
    if (fusions.gathers or fusions.halves) and not _OF_SCALES.issuperset(unfused.conversions):
        return None
    fused = _select(*normalized_types(a, b), request, unfused.conversions, fusions)
    return fused if fused and (fused.name == unfused.name or fused.name != UNTUNED) else None


def choose_transposed(
    a: Operand, b: Operand, request: Request, fusions: Fusions = _UNFUSED
) -> KernelChoice | None:
    """A kernel for dgrad that reads the quantized `b` as it is stored, or None if none does."""
    a, b = normalized_types(a, b)
    _, k, columns = b.data.shape
    # A scale for each stored row varies along K, so it must go into weights that are then rounded.
    varies = b.group_scale is not None and b.group_scale.shape[1] > 1
    if (
        ffi.target_capability() is None
        or columns % 32
        or (varies and request.spec.out_dtype != BF16)
    ):
        return None
    candidates = []
    if _promotes(a) and _promotes(b) and not varies and k % 16 == 0:
        candidates.append((Conversion.ROW_SCALES, _promoting_scales(b)))
    if (_fits_bfloat16(a) or _has_own_scales(a)) and k % 8 == 0 and not fusions.halves:
        candidates.append((Conversion.UPCAST, Conversion.KEEP))
    for conversions in candidates:
        found = _select(a, b, request, conversions, fusions)
        if found and keeps_elements(a, b, conversions):
            return found
    return None


def choose_without_copy(a: Operand, b: Operand, request: Request) -> KernelChoice | None:
    """A kernel that reads the elements of a normalized `b` where they are, or None if none does."""
    for of_b in (Conversion.KEEP, *([_promoting_scales(b)] if _promotes(b) else [])):
        conversions = Conversion.KEEP, of_b
        if keeps_elements(a, b, conversions) and (found := _select(a, b, request, conversions)):
            return found
    return None


def normalized_types(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """The types of both operands after `normalize`."""
    return jax.eval_shape(normalize, a), jax.eval_shape(normalize, b)


def keeps_elements(a: Operand, b: Operand, conversions: Conversions) -> bool:
    """Whether an M-grouped GEMM reads the elements of a normalized `b` where they are."""
    converted = _convert.eval_shape(a, b, conversions, True)[1].data
    return (converted.shape, converted.dtype) == (b.data.shape, b.data.dtype)


def _select(
    a: Operand,
    b: Operand,
    request: Request,
    conversions: Conversions,
    fusions: Fusions = _UNFUSED,
) -> KernelChoice | None:
    """The registry's choice for normalized operands after `conversions`."""
    converted = _convert.eval_shape(a, b, conversions, request.m_grouped)
    features = (
        fusions.gathers,
        fusions.halves,
        request.spec.out_dtype.name,
        fusions.accumulates,
        fusions.activation and fusions.activation.gated,
        fusions.differentiates,
        fusions.adds,
    )
    types = map(registry_type, converted, conversions)
    # Without its own kernels, Blackwell has those of Ampere.
    capability = request.capability
    if ffi.is_blackwell(capability) and not ffi.has_blackwell_gemms(capability):
        capability = ffi.LEAST_CAPABILITY
    found = ffi.extension().select_gemm(
        capability, request.kernel or "", request.m_grouped, *types, features
    )
    return found and KernelChoice(found[0], conversions, found[1], fusions)


def using_kernel(name: str) -> contextlib.AbstractContextManager[Any]:
    """A scope in which this thread lowers every GEMM to one kernel, for tests and benchmarks."""
    return _named_kernel(name)


def named_kernel() -> str | None:
    """The name that an enclosing `using_kernel` gave."""
    name: str | None = _named_kernel.value
    return name


def _exact_conversions(
    a: Operand, b: Operand, request: Request, may_copy_b: bool
) -> Iterator[Conversions]:
    """The conversions that need one pass of the tensor cores, cheapest first."""
    if _promotes(a) and _promotes(b) and (a.block or b.block):
        yield Conversion.ROW_SCALES, _promoting_scales(b)
    if upcasts := _upcasts_tokens(a, b, request):
        yield Conversion.E8M0_SCALES, Conversion.KEEP
    # Only Hopper multiplies such tokens by MXFP4, and a program for an unknown GPU must run on any.
    is_portable = not upcasts or b.is_plain or ffi.target_capability()
    # Rows that the quantizer upcast are offered below, like those that are upcast here.
    if is_portable and a.format not in BEFORE_UPCAST:
        yield _AS_STORED
    if not (upcasts or _fits_bfloat16(a)):
        if _promotes(b):
            yield Conversion.KEEP, _promoting_scales(b)
        return
    may_upcast_b = may_copy_b and _fits_bfloat16(b)
    # Plain tokens mean serving, where an upcast copy of the weights might not even fit.
    trains = a.block is not None or a.format == UPCAST_MXFP8
    repays = trains and rows_of(a) >= ROWS_THAT_REPAY_UPCASTING * b.data.shape[0]
    stays_packed = request.capability == ffi.HOPPER and b.format is not None and b.format.is_packed
    if stays_packed or not (may_upcast_b and repays):
        yield Conversion.UPCAST, Conversion.KEEP
        if _promotes(b):
            yield Conversion.UPCAST, _promoting_scales(b)
    if may_upcast_b:
        yield Conversion.UPCAST, Conversion.UPCAST


def _plane_conversions(
    a: Operand, b: Operand, planes: Conversions, may_copy_b: bool
) -> Iterator[Conversions]:
    """The conversions that need several passes. Block scales may be too large to multiply out."""
    if a.is_plain or planes[0] is Conversion.UPCAST:
        yield planes[0], Conversion.KEEP
        if may_copy_b and (b.is_plain or _fits_bfloat16(b)):
            yield planes


def _in_bfloat16(operand: Operand, request: Request) -> Conversion:
    """The conversion to as few bfloat16 planes as keep the operand's bits."""
    if _fits_bfloat16(operand):
        return Conversion.UPCAST
    keeps_all = operand.data.dtype == F32 and request.spec.full_precision
    return Conversion.THREE_PLANES if keeps_all else Conversion.TWO_PLANES


def _has_own_scales(operand: Operand) -> bool:
    """Whether the library made its float32 scales, which are then powers of two."""
    fmt = operand.format
    return fmt is not None and fmt.power_of_two and fmt.scale_dtype == F32 and not fmt.is_upcast


def _upcasts_tokens(a: Operand, b: Operand, request: Request) -> bool:
    """Whether such tokens meet weights that may need them in bfloat16, which holds them exactly."""
    return request.m_grouped and _has_own_scales(a) and not _promotes(b)


def _promotes(operand: Operand) -> bool:
    """Whether it is FP8 with scales that apply when the accumulator is promoted to float32."""
    _, block_k = operand.block or (1, None)
    return (
        operand.format is not None and operand.format.is_fp8 and (block_k or 0) % PROMOTION_K == 0
    )


def _promoting_scales(b: Operand) -> Conversion:
    """One scale for a whole tile of `b` is cheaper than one for each of its columns."""
    whole_tiles = b.block is None or b.block[0] % 128 == 0
    return Conversion.TILE_SCALES if whole_tiles else Conversion.ROW_SCALES


def _fits_bfloat16(operand: Operand) -> bool:
    return operand.data.dtype == BF16 if operand.format is None else operand.format.fits_bfloat16


def registry_type(operand: Operand, conversion: Conversion) -> tuple[Any, ...]:
    """The type of a converted operand, as the extension takes it."""
    batch, *matrix = operand.data.shape
    rows, k = matrix[::-1] if operand.layout is Layout.MN_MAJOR else matrix
    shape = conversion.planes, batch // conversion.planes, rows, k
    block = (operand.block or ())[:: -1 if operand.layout is Layout.MN_MAJOR else 1]
    scales = None if operand.scale is None else (operand.scale.dtype.name, *block)
    return operand.data.dtype.name, operand.layout.name, shape, scales
