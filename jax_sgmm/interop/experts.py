"""`Experts`, one layer's weights with what it takes to call them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_sgmm._src.api.moe import moe_layer
from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.recipes import RecipeLike

Stack = jax.Array | Quantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Experts:
    """One layer's routed experts, as a pytree. Its fields are the arguments of `moe_layer`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> experts = interop.Experts(jnp.ones((2, 4, 8)), jnp.ones((2, 8, 4)), activation="relu")
        >>> experts.count, experts(jnp.ones((1, 4)), [[1]], [[0.5]]).tolist()
        (2, [[16.0, 16.0, 16.0, 16.0]])
    """

    w_in: Stack | tuple[Stack, Stack]
    w_out: Stack
    b_in: jax.Array | tuple[jax.Array, jax.Array] | None = None
    b_out: jax.Array | None = None
    activation: LayerActivation | None = dataclasses.field(
        default="swiglu", metadata={"static": True}
    )
    recipe: RecipeLike = dataclasses.field(default=None, metadata={"static": True})

    @property
    def count(self) -> int:
        """How many experts there are."""
        return self.w_out.shape[-3]

    def __call__(
        self,
        x: ArrayLike,
        expert_ids: ArrayLike | Sequence[Integers],
        gates: ArrayLike,
        **options: Any,
    ) -> jax.Array:
        """`moe_layer` with these experts. `options` are its keywords, and win over the fields."""
        return moe_layer(x, expert_ids, gates, **(vars(self) | options))


Experts.__module__ = "jax_sgmm.interop"  # the name that pickles hold
