"""One small call of every public function and form, for tests that must hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from inputs import device_sizes, integers
from oracle import E4M3, F32

import jax_sgmm as sgmm
from jax_sgmm import interop
from jax_sgmm.interop import ScalingType, SwizzleType

M, G, K = 16, 4, 32
SIZES = device_sizes(5, 0, 6, 3)


class Call(NamedTuple):
    """`function(x, w, bias, sizes)` gives one array."""

    function: Callable
    differentiable: bool = True


def arguments(dtype=F32, batch=()):
    """Small integers, so that sums are exact in any order."""
    rng = np.random.default_rng(0)
    shapes = [(*batch, M, K), (G, K, K), (G, K)]
    return *(integers(rng, shape, dtype, largest=1) for shape in shapes), SIZES


def _layer(x, w, bias, sizes, recipe="blockwise"):
    ids = (x[:, :2] + 2 * x[:, 2:4]).astype(jnp.int32)
    return sgmm.moe_layer(x, ids, x[:, 4:6], w, w, b_out=bias, activation="relu", recipe=recipe)


def _adapted(x, w, bias, sizes):
    weight = sgmm.LoRA(w, w[:, :, :2], w[:, :2])
    ids = (x[:, :2] + 2 * x[:, 2:4]).astype(jnp.int32)
    return sgmm.moe_layer(x, ids, x[:, 4:6], weight, weight, b_out=bias, activation="relu")


def _quantized(x, w, bias, sizes):
    a = sgmm.quantize(x, "tensorwise", sizes, differentiable=True)
    b = sgmm.quantize(w, "mxfp8", axis=1, differentiable=True)
    return sgmm.scaled_grouped_mm(a, b, sizes, bias=bias)


def _tiled(x, w, bias, sizes):
    tiled = sgmm.quantize(x, "rowwise", sizes, axis=0, differentiable=True)
    return sgmm.scaled_grouped_mm(tiled.mT, x, sizes, bias=bias)


def _pytorch(x, w, bias, sizes):
    scale, kind = jnp.ones(G, F32), ScalingType.TensorWise
    a, b = x.astype(E4M3), w.astype(E4M3)
    return interop.scaled_grouped_mm(a, b, scale, kind, scale, kind, bias=bias, offs=sizes)


def _pytorch_split_k(x, w, bias, sizes):
    data, blocks = x.astype(E4M3), ScalingType.BlockWise1x128
    scale, tiles = jnp.ones((K, G), F32), jnp.full(512 * G, 127, jnp.uint8)
    mx = {"scale_recipe_b": ScalingType.BlockWise1x32, "swizzle_b": SwizzleType.SWIZZLE_32_4_4}
    return interop.scaled_grouped_mm(data.T, data, scale, blocks, tiles, **mx, offs=sizes)


def _packed(x, w, bias, sizes):
    flat = jnp.broadcast_to(x[0, 0], (128 * 256,))
    return interop.quantize_packed(flat, sizes // 5 * 128, sizes // 5 * 128)[0].astype(F32)


CALLS = {
    "ragged_dot": Call(lambda x, w, b, s: sgmm.ragged_dot(x, w, s)),
    "ragged_dot, differentiable": Call(
        lambda x, w, b, s: sgmm.ragged_dot(x, sgmm.quantize(w, axis=1, differentiable=True), s)
    ),
    "grouped_dense": Call(
        lambda x, w, b, s: sgmm.grouped_dense(x, w, s, bias=b, recipe="tensorwise")
    ),
    "moe_mlp": Call(
        lambda x, w, b, s: sgmm.moe_mlp(x, (w, w), w, s, b_out=b, activation="reglu", recipe=None)
    ),
    "moe_layer": Call(_layer),
    "LoRA": Call(_adapted),
    "split M": Call(_quantized),
    "split K": Call(_tiled),
    "split N": Call(lambda x, w, b, s: sgmm.scaled_grouped_mm(w, x.T, s, bias=x[:, 0])),
    "dequantize": Call(
        lambda x, w, b, s: sgmm.quantize(x, "nvfp4", s, axis=0, differentiable=True).dequantize()
    ),
    "quantize_grad": Call(
        lambda x, w, b, s: sgmm.quantize_grad(x, "mxfp8", s, activation="relu", x=x)[1], False
    ),
    "pytorch": Call(_pytorch, False),
    "pytorch, split K": Call(_pytorch_split_k, False),
    "packed": Call(_packed, False),
}


def step(name):
    """A function of `arguments()` that gives the call's result and its gradients, if any."""
    function, differentiable = CALLS[name]

    def run(x, w, bias, sizes):
        def total(*arrays):
            result = function(*arrays, sizes)
            return result.astype(F32).sum(), result

        if not differentiable:
            return total(x, w, bias)[1], ()
        gradients, result = jax.grad(total, (0, 1, 2), has_aux=True)(x, w, bias)
        return result, gradients

    return run
