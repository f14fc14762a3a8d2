"""The FFI targets that an exported program calls, and the count of each kernel's launches."""

from jax_sgmm._src.backends.cuda import TARGETS, launch_counts

__all__ = ["TARGETS", "launch_counts"]
