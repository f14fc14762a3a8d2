"""The recipes by name. Only the keys of `RECIPES` are public."""

from jax_sgmm._src.core.recipes import RECIPES

__all__ = ["RECIPES"]
