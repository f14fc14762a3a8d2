"""The recipes: which format each operand of the three training GEMMs takes."""

from typing import Any, NamedTuple

import numpy as np

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import E2M1, E4M3, E5M2, E8M0, F32, Block


class RecipeRow(NamedTuple):
    """How values become elements and scales."""

    name: str
    rule: str  # the scale formula: "power_of_two", "amax" or "two_level"
    element: np.dtype
    scale_dtype: np.dtype | None
    matrix_block: Block | None
    stack_block: Block | None
    has_group_scale: bool
    gradient_recipe: str  # serves both operands of the two gradient GEMMs
    gradient_element: np.dtype


_TABLE = (
    RecipeRow(
        "blockwise", "power_of_two", E4M3, F32, (1, 128), (128, 128), False, "blockwise", E4M3
    ),
    RecipeRow("rowwise", "amax", E4M3, F32, (1, None), (1, None), False, "rowwise", E4M3),
    RecipeRow("tensorwise", "amax", E4M3, None, None, None, True, "tensorwise", E5M2),
    RecipeRow("mxfp8", "power_of_two", E4M3, E8M0, (1, 32), (1, 32), False, "mxfp8", E4M3),
    RecipeRow("mxfp4", "power_of_two", E2M1, E8M0, (1, 32), (1, 32), False, "mxfp8", E4M3),
    RecipeRow("nvfp4", "two_level", E2M1, E4M3, (1, 16), (1, 16), True, "mxfp8", E4M3),
)
RECIPES = {recipe.name: recipe for recipe in _TABLE}


class Format(NamedTuple):
    """The format of one quantized result."""

    recipe: RecipeRow
    element: np.dtype
    block: Block | None


_SKIP_THE_CALL = (
    "to leave an array unquantized, pass it as it is to scaled_grouped_mm, or to a layer with "
    "recipe=None"
)


class TrainingFormats(NamedTuple):
    """The formats of `y = x @ w`, `dx = dy @ w_for_dgrad.T` and `dw = x_for_wgrad.T @ dy`."""

    name: str
    x: Format
    w: Format
    dy: Format
    w_for_dgrad: Format
    x_for_wgrad: Format

    @property
    def has_local_scales(self) -> bool:
        """Whether no scale covers a whole group, row or column."""
        return not self.x.recipe.has_group_scale and None not in (self.x.block or ())


def float_dtypes(formats: TrainingFormats | None) -> tuple[np.dtype, ...]:
    """The dtypes that a training function takes."""
    return checks.FLOATS if formats else checks.FLOATS_AND_DOUBLE


def find_recipe(name: Any, remedy: str = _SKIP_THE_CALL) -> RecipeRow:
    """The recipe that a user named. `remedy` says how to do without one."""
    choices = checks.one_of([repr(known) for known in RECIPES])
    if not isinstance(name, str):
        raise TypeError(f"recipe must be a string, {choices}, but was {name!r}; {remedy}")
    if name not in RECIPES:
        raise ValueError(f"recipe must be {choices}, but was {name!r}; {remedy}")
    return RECIPES[name]


def optional_formats(name: Any) -> TrainingFormats | None:
    """`training_formats` for the functions that also take `recipe=None`."""
    if name is None:
        return None
    find_recipe(name, "pass recipe=None to multiply unquantized, in the arrays' own dtypes")
    return training_formats(name)


def training_formats(name: Any) -> TrainingFormats:
    """The formats of the recipe that a user named."""
    forward = find_recipe(name)
    backward = RECIPES[forward.gradient_recipe]
    return TrainingFormats(
        name,
        x=Format(forward, forward.element, forward.matrix_block),
        w=Format(forward, forward.element, forward.stack_block),
        dy=Format(backward, forward.gradient_element, backward.matrix_block),
        w_for_dgrad=Format(backward, backward.element, backward.stack_block),
        x_for_wgrad=Format(backward, backward.element, backward.matrix_block),
    )
