"""The class that a pickled activation names."""

from jax_sgmm._src.core.activations import ClampedSwiGLU

__all__ = ["ClampedSwiGLU"]
