"""`LoRA`, a weight with a low-rank adapter, and the check of its factors."""

import dataclasses

import jax
import numpy as np
from jax import export
from jax.typing import ArrayLike

from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.checks import Box


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LoRA:
    """The weight `base + a @ b` of a layer, which never forms that sum.

    `a` and `b` are used in the tokens' dtype and never quantized. A layer checks the shapes, so the
    fields may also hold stacked layers or `PartitionSpec`s.

    Args:
        base: `[G, K, N]`, plain or `Quantized`. With `transposed=True` it alone is `[G, N, K]`.
        a: `[G, K, r]`, for any rank r.
        b: `[G, r, N]`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import LoRA, grouped_dense, quantize
        >>> base = quantize(jnp.ones((1, 32, 2)), "mxfp4", axis=-2)
        >>> w = LoRA(base, a=jnp.ones((1, 32, 1)), b=jnp.array([[[0.0, 2.0**-10]]]))
        >>> grouped_dense(jnp.ones((1, 32)), w, [1]).tolist()
        [[32.0, 32.03125]]
    """

    base: ArrayLike | Quantized | Box
    a: ArrayLike | Box
    b: ArrayLike | Box

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `base`."""
        return np.shape(checks.unwrap(self.base))

    @property
    def ndim(self) -> int:
        """The number of dimensions of `base`."""
        return len(self.shape)


LoRA.__module__ = "jax_sgmm"  # the name that pickles hold

export.register_pytree_node_serialization(
    LoRA,
    serialized_name="jax_sgmm.LoRA",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def check_factors(
    name: str, weight: LoRA, shape: tuple[int, ...], dtypes: tuple[np.dtype, ...]
) -> tuple[jax.Array, jax.Array]:
    """`a` and `b` of the weight called `name`, whose G, K and N are `shape`."""
    a = checks.typed_array(f"{name}.a", weight.a, dtypes)
    b = checks.typed_array(f"{name}.b", weight.b, dtypes)
    count, k, n = shape
    why = f"for a base with G = {count}, K = {k} and N = {n}"
    if a.ndim != 3 or a.shape[:2] != (count, k):
        raise ValueError(f"{name}.a must have shape ({count}, {k}, r) {why}, but has {a.shape}")
    rank = a.shape[2]
    checks.check_shape(f"{name}.b", b.shape, (count, rank, n), f"{why}, and an a of rank {rank}")
    return a, b
