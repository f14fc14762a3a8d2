"""The classes that a pickled `Quantized` names."""

from jax_sgmm._src.container import Quantized, Structure

__all__ = ["Quantized", "Structure"]
