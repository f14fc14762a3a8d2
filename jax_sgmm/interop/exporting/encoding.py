"""From one expert's matrix to the arrays of a checkpoint's form: the inverse of `forms.convert`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.core.formats import E2M1, E4M3, E8M0, F32, INT4
from jax_sgmm.interop.exporting.matrix import Matrix, spread
from jax_sgmm.interop.loading.forms import Form
from jax_sgmm.interop.loading.names import Fields
from jax_sgmm.interop.storage import BYTE

# The largest element of NVFP4 times its largest block scale.
_NVFP4_RANGE = 6 * 448


class Encoding(NamedTuple):
    """The numbers of a quantized form."""

    element: np.dtype
    block: tuple[int, int]  # the rows and columns that share a scale
    scale_dtype: np.dtype
    power_of_two: bool  # whether new scales must be powers of two
    global_rows: int | None  # for NVFP4, how many rows share a global scale


def encoding_of(form: Form, fields: Fields) -> Encoding:
    """How a quantized projection's tensors hold their numbers."""
    weight, scale = fields["weight"], fields["scale"]
    scale_dtype = E8M0 if scale.first.numpy_dtype == BYTE else scale.first.numpy_dtype
    if form.kind == "mxfp4":
        return Encoding(E2M1, (1, 32), E8M0, True, None)
    if form.kind == "nvfp4":
        global_scale = fields.get("weight_scale_2") or fields["weight_global_scale"]
        rows = weight.shape[1] // int(np.prod(global_scale.shape[1:]))
        return Encoding(E2M1, (1, 16), E4M3, False, rows)
    if form.kind == "int4":
        return Encoding(INT4, (1, 8 * weight.shape[2] // scale.shape[2]), scale_dtype, False, None)

    n, k = weight.shape[1:][:: -1 if form.k_first else 1]
    rows, columns = form.block or (n, k)
    # DeepSeek-V3.1 stores float32 scales, but its kernels need them to be powers of two.
    mantissas, _ = np.frexp(scale.read(range(weight.shape[0])).view(scale_dtype).astype(F32))
    power_of_two = scale_dtype == E8M0 or bool(np.all(mantissas == 0.5))
    block = rows, min(columns or k, k)
    return Encoding(weight.first.numpy_dtype, block, scale_dtype, power_of_two, None)


def holds_exactly(encoding: Encoding, matrix: Matrix) -> bool:
    """Whether the matrix's own elements and scales can be stored."""
    if (matrix.elements.dtype, matrix.block_width) != (encoding.element, encoding.block[1]):
        return False

    def survives(scale: np.ndarray, rows: int, dtype: np.dtype) -> bool:
        stored = scale[::rows].astype(dtype).astype(F32)
        return np.array_equal(spread(stored, (rows, 1), scale.shape), scale, equal_nan=True)

    rounding_dtype = E8M0 if encoding.power_of_two else encoding.scale_dtype
    if not survives(matrix.scale, encoding.block[0], rounding_dtype):
        return False
    if encoding.global_rows is None:
        return bool(np.all(matrix.global_scale == 1))
    return survives(matrix.global_scale, encoding.global_rows, F32)


def quantize(encoding: Encoding, values: np.ndarray, amax: float) -> Matrix:
    """Finite float32 `values`, rounded to the nearest. `amax` sets any global scale."""
    global_scale = F32.type(amax / _NVFP4_RANGE if encoding.global_rows and amax else 1)
    info = jnp.iinfo(INT4) if encoding.element == INT4 else jnp.finfo(encoding.element)
    lowest, highest = float(info.min), float(info.max)

    values = values / global_scale
    needed = np.maximum(values / highest, values / lowest)
    for axis, extent in enumerate(encoding.block):
        needed = np.maximum.reduceat(needed, range(0, values.shape[axis], extent), axis=axis)
    scale = _storable_scale(encoding, needed)

    elements = np.clip(values / spread(scale, encoding.block, values.shape), lowest, highest)
    elements = np.rint(elements) if encoding.element == INT4 else elements
    return Matrix(
        elements.astype(encoding.element),
        scale.repeat(encoding.block[0], axis=0)[: len(values)],
        np.full((len(values), 1), global_scale),
        encoding.block[1],
    )


def _storable_scale(encoding: Encoding, needed: np.ndarray) -> np.ndarray:
    """The scale that is stored for each that is `needed`, in float32. It is never zero."""
    info = jnp.finfo(encoding.scale_dtype)
    smallest = max(float(info.smallest_subnormal), float(np.finfo(F32).smallest_normal))
    scale = np.clip(needed, smallest, float(info.max))
    if encoding.power_of_two:
        mantissa, exponent = np.frexp(scale)
        scale = np.ldexp(np.ones_like(scale), exponent - (mantissa == 0.5))
    return scale.astype(encoding.scale_dtype).astype(F32)


def encode(encoding: Encoding, matrix: Matrix) -> dict[str, np.ndarray]:
    """The weight as `[N, K]` or packed along K, its scales, and any global scale."""
    scale = matrix.scale[:: encoding.block[0]].astype(encoding.scale_dtype)
    arrays = {"weight": _packed(matrix.elements), "scale": scale}
    if encoding.global_rows:
        arrays["global_scale"] = matrix.global_scale[:: encoding.global_rows]
    return arrays


def _packed(elements: np.ndarray) -> np.ndarray:
    """4-bit elements as bytes, with the first of a pair in the low bits. INT4 is stored plus 8."""
    if elements.dtype not in (E2M1, INT4):
        return elements
    codes = (elements.view(BYTE) & 0xF) ^ (8 if elements.dtype == INT4 else 0)
    return np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4)
