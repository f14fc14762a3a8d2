"""The recipes: which format each operand of the three training GEMMs takes."""

import dataclasses
from types import EllipsisType
from typing import Literal, NamedTuple

import numpy as np

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import BF16, E2M1, E4M3, E5M2, E8M0, F32, Format

RecipeName = Literal["blockwise", "rowwise", "tensorwise", "mxfp8", "mxfp4", "nvfp4"]


class FormatPair(NamedTuple):
    """The formats of one GEMM's operands."""

    a: Format
    b: Format


class TrainingFormats(NamedTuple):
    """A recipe, as the formats of its three GEMMs. One that has None is unquantized."""

    name: str
    forward: FormatPair | None  # y = x @ w
    dgrad: FormatPair | None  # dx = dy @ w.T
    wgrad: FormatPair | None  # dw = x.T @ dy

    @property
    def of_weights(self) -> tuple[Format | None, Format | None]:
        """The formats of a weight's copies for the forward GEMM and for dgrad."""
        return self.forward and self.forward.b, self.dgrad and self.dgrad.b

    @property
    def scales_whole_groups(self) -> bool:
        """Whether the forward GEMM or dgrad gives all rows of a group one scale."""
        return any(pair.a.has_group_scale for pair in (self.forward, self.dgrad) if pair)

    @property
    def has_local_scales(self) -> bool:
        """Whether no scale of the tokens covers a whole group, row or column."""
        used = [pair.a for pair in (self.forward, self.dgrad, self.wgrad) if pair]
        return not any(fmt.has_group_scale or fmt.scale_spans_k for fmt in used)


class NamedFormats(NamedTuple):
    """What a recipe's name stands for in each GEMM."""

    forward: FormatPair
    dgrad: FormatPair
    wgrad: FormatPair


BLOCKWISE_1X128 = Format(E4M3, (1, 128), F32, "power_of_two")
BLOCKWISE_128X128 = Format(E4M3, (128, 128), F32, "power_of_two")
PER_ROW = Format(E4M3, (1, None), F32, "amax")
TENSORWISE = Format(E4M3, rule="amax")
TENSORWISE_E5M2 = Format(E5M2, rule="amax")
MXFP8 = Format(E4M3, (1, 32), E8M0, "power_of_two")
MXFP4 = Format(E2M1, (1, 32), E8M0, "power_of_two")
NVFP4 = Format(E2M1, (1, 16), E4M3, "two_level")

# Hopper's GEMMs that upcast their weights take FP8 rows in bfloat16, with the scales multiplied in.
UPCAST_MXFP8 = Format(BF16, None, E8M0, "power_of_two")
UPCAST_BLOCKWISE = Format(BF16, None, F32, "power_of_two")
UPCAST_OF = {MXFP8: UPCAST_MXFP8, BLOCKWISE_1X128: UPCAST_BLOCKWISE}
BEFORE_UPCAST = {upcast: fmt for fmt, upcast in UPCAST_OF.items()}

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
RECIPES = {name: NamedFormats(*map(FormatPair._make, row)) for name, row in _TABLE.items()}

_SKIP_THE_CALL = (
    "to leave an array unquantized, pass it as it is to scaled_grouped_mm, or to a layer with "
    "recipe=None"
)


@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """A recipe's name, or None for unquantized operands, for each of the three training GEMMs.

    A name means the formats that it gives that GEMM, so `Recipe("mxfp4")` is `"mxfp4"`.

    Args:
        forward: For `y = x @ w`.
        dgrad: For `dx = dy @ w.T`; by default `forward`.
        wgrad: For `dw = x.T @ dy`; by default `forward`.

    Example:
        >>> from jax_sgmm import Recipe
        >>> Recipe("blockwise", wgrad=None)
        Recipe(forward='blockwise', dgrad='blockwise', wgrad=None)
    """

    forward: RecipeName | None
    dgrad: RecipeName | None
    wgrad: RecipeName | None

    def __init__(
        self,
        forward: RecipeName | None = "blockwise",
        *,
        dgrad: RecipeName | EllipsisType | None = ...,
        wgrad: RecipeName | EllipsisType | None = ...,
    ) -> None:
        for field, name in (("forward", forward), ("dgrad", dgrad), ("wgrad", wgrad)):
            name = forward if name is ... else name
            if name is not None:
                find_recipe(name, "None leaves that GEMM unquantized", f"Recipe's {field}")
            object.__setattr__(self, field, name)


Recipe.__module__ = "jax_sgmm"  # the name that pickles hold
RecipeLike = RecipeName | Recipe | None


def float_dtypes(formats: TrainingFormats | None) -> tuple[np.dtype, ...]:
    """The dtypes that a training function takes."""
    return checks.FLOATS if formats else checks.FLOATS_AND_DOUBLE


def find_recipe(name: object, remedy: str = _SKIP_THE_CALL, what: str = "recipe") -> NamedFormats:
    """The formats of the recipe that a user named. `remedy` says how to do without one."""
    choices = checks.one_of([repr(known) for known in RECIPES])
    if isinstance(name, Recipe):
        remedy = "a Recipe describes three GEMMs, so pass the entry of the one that you mean"
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, {choices}, but was {name!r}; {remedy}")
    if name not in RECIPES:
        raise ValueError(f"{what} must be {choices}, but was {name!r}; {remedy}")
    return RECIPES[name]


def optional_formats(recipe: object) -> TrainingFormats | None:
    """The formats of a training function's `recipe`, or None if it quantizes nothing."""
    if recipe is None:
        return None
    if not isinstance(recipe, Recipe):
        remedy = "pass recipe=None to multiply unquantized, in the arrays' own dtypes"
        return TrainingFormats(str(recipe), *find_recipe(recipe, remedy))
    names = recipe.forward, recipe.dgrad, recipe.wgrad
    if len(set(names)) == 1:
        return optional_formats(recipe.forward)
    pairs = (None if name is None else RECIPES[name][i] for i, name in enumerate(names))
    return TrainingFormats(repr(recipe), *pairs)
