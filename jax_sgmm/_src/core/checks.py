"""The size limits, and the checks that every public function makes on its arrays."""

import numbers
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.typing import DTypeLike

# The kernels count rows, columns and tiles in 32 bits, and round them up. Offsets have 64 bits.
MAX_DIMENSION = 2**31 - 2**20 - 1
MAX_GROUPS = 65536

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
FLOATS_AND_DOUBLE = (*FLOATS, np.dtype(np.float64))


class Box(Protocol):
    """A wrapper, such as a Flax variable, that stands for what it holds."""

    def __jax_array__(self) -> Any: ...


def one_of(choices: Sequence[object]) -> str:
    """`choices` in words, for an error message."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def unwrap(value: Any) -> Any:
    """What a box such as a Flax variable holds, which may be a pytree; anything else as it is."""
    is_box = not isinstance(value, jax.Array) and hasattr(type(value), "__jax_array__")
    return value.__jax_array__() if is_box else value


def as_flag(name: str, value: object) -> bool:
    """`value`, which must be a Python or NumPy bool."""
    if not isinstance(value, bool | np.bool_):
        remedy = "; under jit, make it a static argument" * isinstance(value, jax.core.Tracer)
        raise TypeError(f"{name} must be True or False, but was {value!r}{remedy}")
    return bool(value)


def as_integer(name: str, value: object) -> int:
    """`value`, which must be a Python or NumPy integer, and no bool."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python or NumPy integer, but was {value!r}")
    return int(value)


def check_static(name: str, shape: tuple[Any, ...]) -> None:
    """Refuse the symbolic dimensions of `jax.export`."""
    if any(map(export.is_symbolic_dim, shape)):
        raise ValueError(
            f"{name} has the symbolic shape {shape}, but jax_sgmm needs every dimension when it is "
            "traced; export once for each size, and pad the tokens up to one of them"
        )


def promote(first: DTypeLike, second: DTypeLike) -> np.dtype:
    """`jnp.promote_types`, also where the program forbids implicit promotion in its own code."""
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(first, second))


def as_array(name: str, value: object) -> Any:
    """A JAX array as it is, and host data as NumPy, in the dtype that JAX would give it."""
    value = unwrap(value)
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if isinstance(value, jax.Array):
        check_static(name, value.shape)
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be a JAX or NumPy array, but was {type(value).__name__}")
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def as_dtype(name: str, value: Any, allowed: Sequence[np.dtype]) -> np.dtype:
    """`value` as one of the `allowed` dtypes."""
    try:
        dtype = None if value is None else jax.dtypes.canonicalize_dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in allowed:
        raise TypeError(f"{name} must be {one_of(allowed)}, but was {dtype or repr(value)}")
    return np.dtype(dtype)


def typed_array(name: str, value: object, allowed: Sequence[np.dtype]) -> Any:
    """`as_array`, for an array that must have one of the `allowed` dtypes."""
    array = as_array(name, value)
    if array.dtype in allowed:
        return array
    if np.float32 in allowed and _is_python_numbers(value):
        return array.astype(np.float32)
    remedy = "convert it with .astype()"
    if array.dtype == np.uint8 and any(dtype.itemsize == 1 for dtype in allowed):
        remedy = "use .view() on the bytes of 8-bit floats, or jax_sgmm.interop on a checkpoint's"
    raise TypeError(f"{name} must have dtype {one_of(allowed)}, but has {array.dtype}; {remedy}")


def _is_python_numbers(value: object) -> bool:
    """Whether `value` holds only Python numbers, which have no dtype of their own."""
    return all(type(leaf) in (int, float) for leaf in jax.tree.leaves(value))


def scale_array(name: str, value: object, allowed: Sequence[np.dtype]) -> Any:
    """`typed_array` for scales, which may be any wide numbers. Bytes could be codes or values."""
    array = as_array(name, value)
    if array.dtype.kind in "iuf" and array.dtype.itemsize > 1 and array.dtype not in allowed:
        array = array.astype(np.float32)
    return typed_array(name, array, allowed)


def is_halves(weight: object) -> bool:
    """Whether `weight` is a sequence of stacks, as opposed to one stack in nested lists."""
    if not isinstance(weight, tuple | list) or not weight:
        return False
    return isinstance(weight, tuple) or getattr(weight[0], "ndim", 0) == 3


def check_rank(name: str, shape: tuple[int, ...], *layouts: str) -> None:
    """Require one of `layouts`, such as "[M, K]", and a size within the limits."""
    check_static(name, shape)
    if len(shape) not in [layout.count(",") + 1 for layout in layouts]:
        raise ValueError(f"{name} must be {one_of(layouts)}, but has shape {shape}")
    if len(shape) == 3:
        check_group_count(name, shape[0])
    stacked = shape[0] * max(shape[1:]) if len(shape) == 3 else 0
    if max(*shape, stacked) > MAX_DIMENSION:
        raise ValueError(
            f"{name} has shape {shape}, but each dimension, and in a stack its product with the "
            f"number of groups, may be at most {MAX_DIMENSION}; split the call"
        )


def check_group_count(name: str, count: int) -> None:
    """Refuse more groups than the kernels take."""
    if count > MAX_GROUPS:
        raise ValueError(
            f"{name} has {count} groups, but the limit is {MAX_GROUPS}; split the call"
        )


def check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...], why: str) -> None:
    """Require the shape `expected`, where `why` says what calls for it."""
    if tuple(shape) != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)} {why}, but has {tuple(shape)}")
