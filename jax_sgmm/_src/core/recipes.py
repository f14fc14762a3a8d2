"""The recipes: which format each operand of the three training GEMMs takes."""

from typing import Any, NamedTuple

import numpy as np

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import E2M1, E4M3, E5M2, E8M0, F32, Block


class Recipe(NamedTuple):
    """How values become elements and scales."""

    name: str
    rule: str  # the scale formula: "power_of_two", "amax" or "two_level"
    element: np.dtype
    scale_dtype: np.dtype | None
    matrix_block: Block | None
    stack_block: Block | None
    has_group_scale: bool
    gradient_recipe: str  # serves both operands of the two gradient products
    gradient_element: np.dtype


_TABLE = (
    Recipe("blockwise", "power_of_two", E4M3, F32, (1, 128), (128, 128), False, "blockwise", E4M3),
    Recipe("rowwise", "amax", E4M3, F32, (1, None), (1, None), False, "rowwise", E4M3),
    Recipe("tensorwise", "amax", E4M3, None, None, None, True, "tensorwise", E5M2),
    Recipe("mxfp8", "power_of_two", E4M3, E8M0, (1, 32), (1, 32), False, "mxfp8", E4M3),
    Recipe("mxfp4", "power_of_two", E2M1, E8M0, (1, 32), (1, 32), False, "mxfp8", E4M3),
    Recipe("nvfp4", "two_level", E2M1, E4M3, (1, 16), (1, 16), True, "mxfp8", E4M3),
)
RECIPES = {recipe.name: recipe for recipe in _TABLE}


class Target(NamedTuple):
    """The format of one quantized result."""

    recipe: Recipe
    element: np.dtype
    block: Block | None


_SKIP_THE_CALL = (
    "to leave an array unquantized, pass it as it is to scaled_grouped_mm, or to a layer with "
    "recipe=None"
)


class Formats(NamedTuple):
    """The formats of `y = x @ w`, `dx = dy @ w_for_dx.T` and `dw = x_for_dw.T @ dy`."""

    name: str
    x: Target
    w: Target
    dy: Target
    w_for_dx: Target
    x_for_dw: Target

    @property
    def has_local_scales(self) -> bool:
        """Whether no scale covers a whole group, row or column."""
        return not self.x.recipe.has_group_scale and None not in (self.x.block or ())


def float_dtypes(formats: Formats | None) -> tuple[np.dtype, ...]:
    """The dtypes that a training function takes."""
    return checks.FLOATS if formats else checks.FLOATS_AND_DOUBLE


def find_recipe(name: Any, remedy: str = _SKIP_THE_CALL) -> Recipe:
    """The recipe that a user named. `remedy` says how to do without one."""
    choices = checks.one_of([repr(known) for known in RECIPES])
    if not isinstance(name, str):
        raise TypeError(f"recipe must be a string, {choices}, but was {name!r}; {remedy}")
    if name not in RECIPES:
        raise ValueError(f"recipe must be {choices}, but was {name!r}; {remedy}")
    return RECIPES[name]


def optional_formats(name: Any) -> Formats | None:
    """`training_formats` for the functions that also take `recipe=None`."""
    if name is None:
        return None
    find_recipe(name, "pass recipe=None to multiply unquantized, in the arrays' own dtypes")
    return training_formats(name)


def training_formats(name: Any) -> Formats:
    """The formats of the recipe that a user named."""
    forward = find_recipe(name)
    backward = RECIPES[forward.gradient_recipe]
    return Formats(
        name,
        x=Target(forward, forward.element, forward.matrix_block),
        w=Target(forward, forward.element, forward.stack_block),
        dy=Target(backward, forward.gradient_element, backward.matrix_block),
        w_for_dx=Target(backward, backward.element, backward.stack_block),
        x_for_dw=Target(backward, backward.element, backward.matrix_block),
    )
