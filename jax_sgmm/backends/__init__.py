"""What a program can learn about the backend that serves it."""

from jax_sgmm.backends import cuda

__all__ = ["cuda"]
