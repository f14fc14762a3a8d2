"""Formats: how a quantized array stores its elements and scales."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.core.arithmetic import ceil_div

E4M3 = np.dtype(jnp.float8_e4m3fn)
E5M2 = np.dtype(jnp.float8_e5m2)
E2M1 = np.dtype(jnp.float4_e2m1fn)
INT4 = np.dtype(jnp.int4)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
BF16 = np.dtype(jnp.bfloat16)
F16 = np.dtype(jnp.float16)
F32 = np.dtype(jnp.float32)
FP8 = (E4M3, E5M2)
# An element times one of these has at most 8 significant bits, so it is exact in bfloat16.
NARROW_SCALES = (E8M0, E4M3)

Block = tuple[int, int | None]  # rows, and elements along K or None for all of them
ScaleRule = Literal["power_of_two", "amax", "two_level"]


def scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of an array with one entry for each `block` of an array of `shape`."""
    rows, columns = block
    return (*shape[:-2], ceil_div(shape[-2], rows), ceil_div(shape[-1], columns) if columns else 1)


class Element(NamedTuple):
    """What the library knows about one dtype of elements. bfloat16 holds each exactly."""

    bits: int
    unpacked: np.dtype  # a dtype of one byte that holds it exactly


ELEMENTS = {
    E4M3: Element(8, E4M3),
    E5M2: Element(8, E5M2),
    E2M1: Element(4, E4M3),
    INT4: Element(4, E4M3),
}


class Format(NamedTuple):
    """The elements of a quantized array, its block scales if any, and how those are chosen."""

    element: np.dtype
    block: Block | None = None
    scale_dtype: np.dtype | None = None
    rule: ScaleRule | None = None  # None for scales of unknown origin, such as a checkpoint's

    @property
    def bits(self) -> int:
        return 16 if self.is_upcast else ELEMENTS[self.element].bits

    @property
    def is_upcast(self) -> bool:
        """Whether it holds quantized values in bfloat16, and so stores no scales."""
        return self.element == BF16

    @property
    def is_packed(self) -> bool:
        """Whether several elements share a byte."""
        return self.bits < 8

    @property
    def is_fp8(self) -> bool:
        return self.element in FP8

    @property
    def scale_spans_k(self) -> bool:
        """Whether one block scale covers the whole contracted axis."""
        return self.block is not None and self.block[1] is None

    @property
    def has_group_scale(self) -> bool:
        """Whether quantizing to it gives each group a scale."""
        return self.rule == "two_level" or (self.rule == "amax" and self.block is None)

    @property
    def power_of_two(self) -> bool:
        """Whether the block scales are known to be powers of two."""
        return self.rule == "power_of_two" or self.scale_dtype == E8M0

    @property
    def fits_bfloat16(self) -> bool:
        """Whether the dtypes alone make an element times its block scale exact in bfloat16."""
        return self.is_upcast or self.scale_dtype is None or self.scale_dtype in NARROW_SCALES

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the block scales for data of `shape`."""
        assert self.block is not None
        return scale_shape(shape, self.block)

    def is_stored_as(self, other: "Format") -> bool:
        """Whether both have the same elements and scales, however those were chosen."""
        return self._replace(rule=other.rule) == other

    def without_scales(self) -> "Format":
        """The format of the bare elements."""
        return Format(self.element)


def unweighted_dtype(dtype: np.dtype) -> np.dtype:
    """Float32 for float16, and any other dtype as it is.

    A value may overflow float16 before its router weight applies, or before a second term is added.
    """
    return F32 if dtype == F16 else dtype
