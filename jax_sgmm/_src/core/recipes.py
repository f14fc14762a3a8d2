"""The recipes: which format each operand of the three training GEMMs takes."""

from typing import Literal, NamedTuple

import numpy as np

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import E2M1, E4M3, E5M2, E8M0, F32, Format

RecipeName = Literal["blockwise", "rowwise", "tensorwise", "mxfp8", "mxfp4", "nvfp4"]


class FormatPair(NamedTuple):
    """The formats of one GEMM's operands."""

    a: Format
    b: Format


class TrainingFormats(NamedTuple):
    """A recipe, as the formats of its three GEMMs."""

    name: str
    forward: FormatPair  # y = x @ w
    dgrad: FormatPair  # dx = dy @ w.T
    wgrad: FormatPair  # dw = x.T @ dy

    @property
    def has_local_scales(self) -> bool:
        """Whether no scale of the tokens covers a whole group, row or column."""
        return not (self.forward.a.has_group_scale or self.forward.a.scale_spans_k)


BLOCKWISE_1X128 = Format(E4M3, (1, 128), F32, "power_of_two")
BLOCKWISE_128X128 = Format(E4M3, (128, 128), F32, "power_of_two")
PER_ROW = Format(E4M3, (1, None), F32, "amax")
TENSORWISE = Format(E4M3, rule="amax")
TENSORWISE_E5M2 = Format(E5M2, rule="amax")
MXFP8 = Format(E4M3, (1, 32), E8M0, "power_of_two")
MXFP4 = Format(E2M1, (1, 32), E8M0, "power_of_two")
NVFP4 = Format(E2M1, (1, 16), E4M3, "two_level")

_BLOCKWISE, _MXFP8 = (BLOCKWISE_1X128, BLOCKWISE_128X128), (MXFP8, MXFP8)
_TABLE: dict[RecipeName, tuple[tuple[Format, Format], ...]] = {  # forward, dgrad, wgrad
    "blockwise": (_BLOCKWISE, _BLOCKWISE, (BLOCKWISE_1X128, BLOCKWISE_1X128)),
    "rowwise": ((PER_ROW, PER_ROW),) * 3,
    "tensorwise": (
        (TENSORWISE, TENSORWISE),
        (TENSORWISE_E5M2, TENSORWISE),
        (TENSORWISE, TENSORWISE_E5M2),
    ),
    "mxfp8": (_MXFP8, _MXFP8, _MXFP8),
    "mxfp4": ((MXFP4, MXFP4), _MXFP8, _MXFP8),
    "nvfp4": ((NVFP4, NVFP4), _MXFP8, _MXFP8),
}
RECIPES = {name: TrainingFormats(name, *map(FormatPair._make, row)) for name, row in _TABLE.items()}

_SKIP_THE_CALL = (
    "to leave an array unquantized, pass it as it is to scaled_grouped_mm, or to a layer with "
    "recipe=None"
)


def float_dtypes(formats: TrainingFormats | None) -> tuple[np.dtype, ...]:
    """The dtypes that a training function takes."""
    return checks.FLOATS if formats else checks.FLOATS_AND_DOUBLE


def find_recipe(name: object, remedy: str = _SKIP_THE_CALL) -> TrainingFormats:
    """The formats of the recipe that a user named. `remedy` says how to do without one."""
    choices = checks.one_of([repr(known) for known in RECIPES])
    if not isinstance(name, str):
        raise TypeError(f"recipe must be a string, {choices}, but was {name!r}; {remedy}")
    if name not in RECIPES:
        raise ValueError(f"recipe must be {choices}, but was {name!r}; {remedy}")
    return RECIPES[name]


def optional_formats(name: object) -> TrainingFormats | None:
    """`find_recipe` for the functions that also take `recipe=None`."""
    if name is None:
        return None
    return find_recipe(name, "pass recipe=None to multiply unquantized, in the arrays' own dtypes")
