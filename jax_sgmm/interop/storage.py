"""Arrays as other frameworks store them: narrow floats as bytes, and 4-bit elements packed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import E2M1, E8M0, INT4
from jax_sgmm._src.core.jax_workarounds import before_4bit_bitcast

HostOrDeviceArray = jax.Array | np.ndarray

BYTE = np.dtype(np.uint8)


def narrow_floats(name: str, value: object, dtype: np.dtype) -> HostOrDeviceArray:
    """An array of the one-byte `dtype`, given as such or as its bytes."""
    return checks.typed_array(name, value, (dtype, BYTE)).view(dtype)


def real_scales(name: str, value: object) -> HostOrDeviceArray:
    """Scales that are given by their values, in any floating dtype or as Python numbers."""
    return checks.scale_array(name, value, (*checks.FLOATS, E8M0))


def _unpack(packed: jax.Array, dtype: np.dtype) -> jax.Array:
    """Four bits to an element along the last axis. The lowest come first, as they do in XLA."""
    pairs = lax.bitcast_convert_type(before_4bit_bitcast(packed), dtype)
    return jnp.reshape(pairs, (*packed.shape[:-1], 2 * packed.shape[-1]))


@jax.jit
def unpack_fp4(packed: jax.Array) -> jax.Array:
    """Bytes `[..., K/2]` as E2M1 `[..., K]`."""
    return _unpack(packed, E2M1)


@jax.jit
def unpack_int4(packed: jax.Array) -> jax.Array:
    """Words `[..., K/8]` of values plus 8 as INT4 `[..., K]`."""
    return _unpack(packed.view(BYTE) ^ np.uint8(0x88), INT4)
