"""A composite that one GPU runs as one FFI call.

Its definition runs instead on a CPU, where XLA splits the arrays over a mesh, when JAX
differentiates this call itself, and under a `vmap` that `batched` does not handle. A layer's
backward pass calls fused operations directly, so it does get their kernels.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jax_sgmm._src import backends
from jax_sgmm._src.core import meshes
from jax_sgmm._src.transforms import composite
from jax_sgmm._src.transforms.composite import Definition, Result
from jax_sgmm._src.transforms.primitive import lower_on_shard, partitioner_decides

_fused_p = composite.define("jax_sgmm_fused")


def fused(
    name: str,
    definition: Callable[..., Result],
    launch: Callable[..., Result],
    *args: object,
    batched: Callable[..., Result | None] | None = None,
) -> Result:
    """`definition(*args)`, which `launch(*args)` computes with the CUDA backend.

    For `batched`, see `composite`.
    """
    if meshes.is_partitioned(args):
        return jax.named_call(definition, name=name)(*args)
    described = Definition(name, definition, batched, launch=launch)
    return composite.bind(_fused_p, described, meshes.vary_together(args))


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *values: mlir.ir.Value, **params: Any) -> Any:
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if (
        partitioner_decides(ctx)
        or not all(array.size for array in types)
        or backends.select("cuda", [array.dtype for array in types]) is not backends.cuda
    ):
        return composite.lower_definition(ctx, *values, **params)
    launch = composite.on_leaves(params["definition"].launch, params["tree"])
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return lower_on_shard(launch, ctx, ctx.avals_in, values)


mlir.register_lowering(_fused_p, _lower_for_cuda, platform="cuda")
