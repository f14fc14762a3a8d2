"""The FFI targets that an exported program calls."""

from jax_sgmm._src.backends.cuda import TARGETS

__all__ = ["TARGETS"]
