"""The kernel plan: which kernel serves a GEMM on a given GPU, and what its operands need first.

The extension's registry says what each kernel accepts. The handler consults it again on the device
that runs the program, so a plan without `Fusions` is served by any other GPU too.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import (
    PROMOTION_K,
    Conversion,
    convert,
    normalize,
    rows_of,
)
from jax_sgmm._src.core.activations import Activation
from jax_sgmm._src.core.formats import BF16
from jax_sgmm._src.core.operands import Layout, Operand

# A kernel upcasts a weight anew for every 128 rows. From this many a group, one pass is cheaper.
ROWS_THAT_REPAY_UPCASTING = 1536

Conversions = tuple[Conversion, Conversion]
_AS_STORED = (Conversion.KEEP, Conversion.KEEP)

# JAX keys its caches by this, and keeps it apart for each thread.
_named_kernel = jax.make_user_context(None)


class Plan(NamedTuple):
    """How one GEMM runs."""

    kernel: str
    conversions: Conversions
    scratch_words: int


class Fusions(NamedTuple):
    """What a GEMM does besides multiplying."""

    out_dtype: np.dtype
    gathers: bool = False  # the rows of `a`
    halves: str = ""  # what lies in two arrays: "b_along_n", "b_along_k" or "out"
    activation: Activation | None = None
    accumulates: bool = False


def plan_fused(
    a: Operand,
    b: Operand,
    fusions: Fusions,
    *,
    m_grouped: bool,
    capability: int,
    kernel: str | None = None,
) -> Plan | None:
    """`plan_gemm` with `fusions`, or None if no kernel has them that is as good as that plan's."""
    plan = plan_gemm(a, b, m_grouped=m_grouped, capability=capability, kernel=kernel)
    if (fusions.gathers or fusions.halves) and Conversion.UPCAST in plan.conversions:
        return None
    a, b = jax.eval_shape(lambda a, b: (normalize(a), normalize(b)), a, b)
    select = functools.partial(_select, a, b, plan.conversions, m_grouped, capability, kernel)
    unfused, fused = select(), select(fusions)
    return fused[0] if fused and unfused and fused[1] == unfused[1] else None


def _select(
    a: Operand,
    b: Operand,
    conversions: Conversions,
    m_grouped: bool,
    capability: int,
    kernel: str | None,
    fusions: Fusions | None = None,
) -> tuple[Plan, bool] | None:
    """The registry's choice for normalized operands after `conversions`, and if it is tuned."""
    assert ffi.kernels is not None
    converted = jax.eval_shape(lambda a, b: convert(a, b, conversions, m_grouped), a, b)
    features = fusions and (
        fusions.gathers,
        fusions.halves,
        fusions.out_dtype.name,
        fusions.accumulates,
        fusions.activation and fusions.activation.gated,
    )
    found = ffi.kernels.select_gemm(
        capability, kernel or "", m_grouped, *map(_registry_type, converted), features
    )
    return found and (Plan(found[0], conversions, found[2]), found[1])


def plan_gemm(
    a: Operand, b: Operand, *, m_grouped: bool, capability: int, kernel: str | None = None
) -> Plan:
    """The plan for operands of these types on a GPU of `capability`, such as 90.

    It takes the cheapest conversions that a tuned kernel accepts, and none if there is no such
    kernel. `kernel` leaves only the kernel of that name to choose.
    """
    registry = ffi.kernels
    assert registry is not None
    a, b = jax.eval_shape(lambda a, b: (normalize(a), normalize(b)), a, b)

    choose = functools.partial(
        _select, a, b, m_grouped=m_grouped, capability=capability, kernel=kernel
    )
    for conversions in _exact_conversions(a, b):
        if (found := choose(conversions)) and found[1]:
            return found[0]
    if found := choose(_AS_STORED):
        return found[0]
    raise ValueError(
        f"kernel {kernel!r} cannot multiply {a} by {b} at compute capability {capability / 10}; "
        f"the kernels are {', '.join(registry.gemm_names())}"
    )


def using_kernel(name: str) -> contextlib.AbstractContextManager[Any]:
    """A scope in which this thread lowers every GEMM to one kernel, for tests and benchmarks."""
    return _named_kernel(name)


def named_kernel() -> str | None:
    """The name that an enclosing `using_kernel` gave."""
    name: str | None = _named_kernel.value
    return name


def _exact_conversions(a: Operand, b: Operand) -> Iterator[Conversions]:
    """The conversions that lose nothing, cheapest first."""
    if _promotes(a) and _promotes(b) and (a.block or b.block):
        # One scale for a whole tile of `b` is cheaper than one for each of its columns.
        whole_tiles = b.block is None or b.block[0] % 128 == 0
        yield (
            Conversion.ROW_SCALES,
            Conversion.TILE_SCALES if whole_tiles else Conversion.ROW_SCALES,
        )
    yield _AS_STORED
    if _fits_bfloat16(a) and _fits_bfloat16(b):
        # Plain tokens mean serving, where an upcast copy of the weights might not even fit.
        if a.block is None or rows_of(a) < ROWS_THAT_REPAY_UPCASTING * b.data.shape[0]:
            yield Conversion.UPCAST, Conversion.KEEP
        yield Conversion.UPCAST, Conversion.UPCAST


def _promotes(operand: Operand) -> bool:
    """Whether it is FP8 with scales that apply when the accumulator is promoted to float32."""
    _, block_k = operand.block or (1, None)
    return (
        operand.format is not None and operand.format.is_fp8 and (block_k or 0) % PROMOTION_K == 0
    )


def _fits_bfloat16(operand: Operand) -> bool:
    return operand.data.dtype == BF16 if operand.format is None else operand.format.fits_bfloat16


def _registry_type(operand: Operand) -> tuple[Any, ...]:
    batch, rows, k = operand.data.shape
    shape = (batch, k, rows) if operand.layout is Layout.MN_MAJOR else (batch, rows, k)
    scales = None if operand.scale is None else (operand.scale.dtype.name, *(operand.block or ()))
    return operand.data.dtype.name, ffi.LAYOUTS[operand.layout], shape, scales
