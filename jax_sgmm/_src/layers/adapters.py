"""The steps that adapters add to a projection, whose weight is then `base + a @ b`.

    forward    u  = x @ a       y  = x @ base + u @ b
    backward   du = dy @ b.T    dx = dy @ base.T + du @ a.T    da = x.T @ du    db = u.T @ dy

`u` and `du` are thin, and have the tokens' dtype. The second terms of `y` and `dx` are addends of
the base's GEMMs. Gate and up read the same `x`, so their factors `a` are joined along the rank,
and share each pass over `x` and `dx`.

Each tuple here has an entry for each weight of the projection, which is None without an adapter.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jax_sgmm._src.core import checks, meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.routes import at_rows
from jax_sgmm._src.core.specs import LowRank
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Projection
from jax_sgmm._src.layers.rows import Groups, Rows
from jax_sgmm._src.ops import ThinGemms

PerWeight = Sequence[jax.Array | None]
Types = Sequence[ShapedArray | None]


class Adapters(NamedTuple):
    """The factors of a projection's adapters in the tokens' dtype, and `u`."""

    a: PerWeight = ()
    b: PerWeight = ()
    u: PerWeight = ()

    @property
    def addends(self) -> tuple[LowRank | None, ...]:
        """What each weight's forward GEMM adds."""
        pairs = zip(self.u, self.b, strict=True)
        return tuple(None if u is None or b is None else LowRank(u, b) for u, b in pairs)

    def dgrad_addend(self, du: PerWeight) -> LowRank | None:
        """What the projection's dgrad adds."""
        return LowRank(_joined(du), _joined(self.a)) if _present(du) else None


def thin_gemms(call: Call, groups: Groups, is_down: bool) -> ThinGemms:
    """Those of the up or the down projection."""
    return ThinGemms(call.layer.formats, call.shards_of(is_down), groups.bounds)


def forward(call: Call, projection: Projection, x: Rows, groups: Groups, is_down: bool) -> Adapters:
    """The adapters of `projection`, on its input `x`."""

    def as_used(factor: jax.Array | None, rank_axis: int) -> jax.Array | None:
        if factor is None:
            return None
        # No mesh axis may split the rank, along which arrays are joined and cut.
        spec = [None if i == rank_axis else axes for i, axes in enumerate(meshes.spec_of(factor))]
        factor = meshes.reshard(factor, meshes.mesh_of(factor), PartitionSpec(*spec))
        return factor.astype(call.dtype)

    a = tuple(as_used(weights.lora_a, 2) for weights in projection)
    b = tuple(as_used(weights.lora_b, 1) for weights in projection)
    if not _present(a):
        return Adapters(a, b, u=a)
    assert x.rowwise is not None
    u = thin_gemms(call, groups, is_down).forward(x.rowwise, _joined(a))
    return Adapters(a, b, _cut_like(a, checkpoint_name(u, f"{call.layer.name}_adapters")))


def gradients_of_u(
    gemms: ThinGemms,
    adapters: Adapters,
    dy: Sequence[Rows],
    needed: Sequence[object],
    dtype: np.dtype,
) -> PerWeight:
    """`du` for each adapter for which it is `needed`. One `dy` for two is `[gate | up]`."""

    def gradient(index: int, b: jax.Array) -> jax.Array:
        rowwise = dy[index].rowwise
        assert rowwise is not None
        return gemms.dgrad(rowwise, b, dtype)

    if len(dy) < len(adapters.b) and _present(adapters.b) and any(needed):
        return _cut_like(adapters.u, gradient(0, _block_diagonal(adapters.b)))
    return [
        gradient(i, b) if b is not None and needed[i] else None for i, b in enumerate(adapters.b)
    ]


def gradients_of_a(gemms: ThinGemms, x: Operand | None, du: PerWeight, types: Types) -> PerWeight:
    """`da` for each adapter that has one of `types`, from one pass over the columnwise `x`."""
    dtypes = [like.dtype for like in types if like is not None]
    if not dtypes:
        return [None] * len(types)
    assert x is not None
    du = [None if like is None else one for one, like in zip(du, types, strict=True)]
    return _cut_like(du, gemms.wgrad_of_a(x, _joined(du), checks.promote(dtypes[0], dtypes[-1])))


def gradients_of_b(gemms: ThinGemms, u: PerWeight, dy: Sequence[Rows], types: Types) -> PerWeight:
    """`db` for each adapter that has one of `types`. One `dy` for two is `[gate | up]`."""
    dtypes = [like.dtype for like in types if like is not None]
    if dtypes and len(dy) < len(types):
        assert dy[0].columnwise is not None
        dtype = checks.promote(dtypes[0], dtypes[-1])
        by_rank = _cut_like(u, gemms.wgrad_of_b(_joined(u), dy[0].columnwise, dtype).mT)
        return [
            db if db is None else jnp.split(db.mT, 2, axis=2)[i] for i, db in enumerate(by_rank)
        ]

    def gradient(index: int, like: ShapedArray) -> jax.Array:
        thin, columnwise = u[index], dy[index].columnwise
        assert thin is not None and columnwise is not None
        return gemms.wgrad_of_b(thin, columnwise, like.dtype)

    return [None if like is None else gradient(index, like) for index, like in enumerate(types)]


def weighted(
    call: Call, thin: PerWeight, groups: Groups, router_weights: jax.Array | None
) -> PerWeight:
    """Each row of `u` or `du` times its router weight, if the layer has those."""
    if router_weights is None or groups.routes is None or not _present(thin):
        return thin
    per_row = at_rows(router_weights, groups.routes)[:, None]
    wide = upcast(_joined(thin))
    return _cut_like(thin, (wide * per_row.astype(wide.dtype)).astype(call.dtype))


def _present(arrays: PerWeight) -> list[jax.Array]:
    return [array for array in arrays if array is not None]


def _joined(arrays: PerWeight) -> jax.Array:
    """Those that are present, side by side along the rank, which is their last axis."""
    first, *others = _present(arrays)
    return jnp.concatenate([first, *(meshes.shard_like(x, jax.typeof(first)) for x in others)], -1)


def _block_diagonal(b: PerWeight) -> jax.Array:
    """Gate's and up's `b` as one factor, which takes their joined `u` to `[gate | up]`."""
    width = _present(b)[0].shape[2]
    padded = [
        jnp.pad(half, ((0, 0), (0, 0), (index * width, (1 - index) * width)))
        for index, half in enumerate(b)
        if half is not None
    ]
    return jnp.concatenate(padded, axis=1)


def _cut_like(arrays: PerWeight, joined: jax.Array) -> PerWeight:
    """`joined`, cut along its last axis into the ranks of `arrays`."""
    *edges, _ = itertools.accumulate(array.shape[-1] for array in _present(arrays))
    parts = iter(jnp.split(joined, edges, axis=-1))
    return [None if array is None else next(parts) for array in arrays]
