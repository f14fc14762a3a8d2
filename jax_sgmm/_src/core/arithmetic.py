"""Integer division that rounds up."""

from typing import TypeVar

import jax
import numpy as np

_Integers = TypeVar("_Integers", int, np.ndarray, jax.Array)


def ceil_div(size: _Integers, unit: int) -> _Integers:
    """How many `unit`s cover `size`."""
    return -(-size // unit)


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that covers `size`."""
    return ceil_div(size, multiple) * multiple
