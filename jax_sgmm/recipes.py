"""The table of quantization recipes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

E4M3 = np.dtype(jnp.float8_e4m3fn)
E5M2 = np.dtype(jnp.float8_e5m2)
E2M1 = np.dtype(jnp.float4_e2m1fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
BF16 = np.dtype(jnp.bfloat16)
F32 = np.dtype(jnp.float32)
# An element times one of these has at most 8 significant bits, so it is exact in bfloat16.
NARROW_SCALES = (E8M0, E4M3)

Block = tuple[int, int | None]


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
