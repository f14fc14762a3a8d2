"""The choice between the CUDA kernels and the same operations in plain JAX."""

import warnings
from collections.abc import Iterable

import numpy as np

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.warning import FallbackWarning


def select(platform: str, dtypes: Iterable[np.dtype]) -> Backend:
    """The backend for a call on arrays of `dtypes` that is being lowered for `platform`."""
    if platform not in ("cuda", "rocm"):
        return xla
    reason = cuda.obstacle(dtypes) if platform == "cuda" else "this is not an NVIDIA GPU"
    if reason is None:
        return cuda
    warnings.warn(f"jax_sgmm is using its slow XLA path: {reason}", FallbackWarning, stacklevel=2)
    return xla
