"""The ways of doing each job, this library's and its peers', by job and name."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_sgmm as sg
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core.recipes import RECIPES

# Bounds on the error of a sampled row against the unquantized result: about twice what rounding
# gives on average, since the worst row counts. A wrong row is off by about 1.
BF16, FP8, E5M2, FP8_LAYER, FP4 = 0.015, 0.08, 0.11, 0.16, 0.26

AXES = {"last axis": (1,), "first axis": (0,), "both axes": (1, 0)}


def _unchanged(*inputs: Any) -> tuple[Any, ...]:
    return inputs


class Program(NamedTuple):
    """A JAX contender: `step(*prepare(*inputs))`, of which only `step` is timed."""

    step: Callable[..., Any]
    tolerance: float
    prepare: Callable[..., tuple[Any, ...]] = _unchanged
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    residuals: Callable[..., Any] | None = None  # what the backward pass of `step` is handed
    peer: str | None = None


class TorchPeer(NamedTuple):
    """A function of a module in `benchmarks.peers`, named so that PyTorch stays optional."""

    peer: str
    module: str
    function: str
    tolerance: float


def _forward(
    tokens: str | None, weights: str | None, tolerance: float, fast_accum: bool = False
) -> Program:
    def prepare(x: jax.Array, w: jax.Array, sizes: jax.Array) -> tuple[Any, ...]:
        a = sg.quantize(x, tokens, sizes) if tokens else x
        return a, sg.quantize(w, weights, axis=-2) if weights else w, sizes

    step = functools.partial(sg.scaled_grouped_mm, fast_accum=fast_accum)
    return Program(step, tolerance, prepare)


def _quantize_along_rows(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> tuple[Any, ...]:
    x_m, dy_m = (sg.quantize(matrix, "blockwise", sizes, axis=0) for matrix in (x, dy))
    return x_m.mT, dy_m, sizes


def _cast(recipe: str, axes: tuple[int, ...]) -> Program:
    def step(x: jax.Array, sizes: jax.Array) -> tuple[sg.Quantized, ...]:
        return sg.quantize(x, recipe, sizes, axis=axes)

    return Program(step, FP4 if "fp4" in recipe else FP8)


def _gelu_gradient_cast(recipe: str) -> Program:
    def step(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> Any:
        return sg.quantize_grad(dy, recipe, sizes, axis=(1, 0), activation="gelu", x=x)

    return Program(step, E5M2 if recipe == "tensorwise" else FP8)


def _training_step(layer: Callable[..., jax.Array], tolerance: float) -> Program:
    """The result and all gradients of `layer(*arrays, context)`, from `(*arrays, dy, context)`."""

    def vjp(*inputs: Any) -> Any:
        return jax.vjp(lambda *arrays: layer(*arrays, inputs[-1]), *inputs[:-2])

    def step(*inputs: Any) -> tuple[jax.Array, ...]:
        y, backward = vjp(*inputs)
        return y, *backward(inputs[-2])

    return Program(step, tolerance, residuals=lambda *inputs: vjp(*inputs)[1])


def _with_quantized_weights(*inputs: jax.Array) -> tuple[Any, ...]:
    *arrays, routing = inputs
    return *arrays, (routing, tuple(map(sg.quantize_weights, arrays[-3:-1])))


def _with_halves(*inputs: jax.Array) -> tuple[Any, ...]:
    x, gates, w_in, *rest = inputs
    return x, gates, tuple(jnp.split(w_in, 2, axis=2)), *rest


def _reusing_mlp(x: jax.Array, w_in: jax.Array, w_out: jax.Array, context: Any) -> jax.Array:
    sizes, w_quantized = context
    return sg.moe_mlp(x, w_in, w_out, sizes, w_quantized=w_quantized)


def _batched_mlp(x: jax.Array, w_in: jax.Array, w_out: jax.Array, sizes: jax.Array) -> jax.Array:
    members = x.reshape(len(sizes), -1, x.shape[1])
    return jax.vmap(sg.moe_mlp, (0, None, None, 0))(members, w_in, w_out, sizes).reshape(x.shape)


def _routed_layer(*inputs: Any, **options: Any) -> jax.Array:
    x, gates, w_in, w_out, expert_ids = inputs
    return sg.moe_layer(x, expert_ids, gates, w_in, w_out, **options)


def _reusing_layer(*inputs: Any) -> jax.Array:
    *arrays, (expert_ids, w_quantized) = inputs
    return _routed_layer(*arrays, expert_ids, w_quantized=w_quantized)


def _bounded_layer(capacity_factor: float | None, *inputs: Any) -> jax.Array:
    """The layer on a mesh of one device, whose ids may name the experts of others."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], "experts")
    parallel = sg.Parallel(experts="experts", capacity_factor=capacity_factor, mesh=mesh)
    return _routed_layer(*inputs, parallel=parallel)


def _tokamax_dot(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    import tokamax

    return tokamax.ragged_dot(x, w, sizes, implementation="mosaic")


def _unfused_mlp(dot: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    x, w_in, w_out, sizes = inputs
    gate, up = jnp.split(dot(x, w_in, sizes), 2, axis=-1)
    return dot(jax.nn.silu(gate) * up, w_out, sizes)


_JAX_DOTS = {"lax": jax.lax.ragged_dot, "tokamax": _tokamax_dot}

_BLOCKWISE = _forward("blockwise", "blockwise", FP8)

CONTENDERS: dict[str, dict[str, Program | TorchPeer]] = {
    "copy": {"copy": Program(lambda x, sizes: jnp.copy(x), 0)},
    "zeroing": {"zeroing": Program(lambda x, sizes: jnp.zeros_like(x), 0)},
    "forward": {
        "blockwise": _BLOCKWISE,
        "bf16": _forward(None, None, BF16),
        "rowwise": _forward("rowwise", "rowwise", FP8),
        "rowwise fast": _forward("rowwise", "rowwise", FP8, fast_accum=True),
        "mxfp8": _forward("mxfp8", "mxfp8", FP8),
        "nvfp4": _forward("nvfp4", "nvfp4", FP4),
        "mxfp4 weights": _forward(None, "mxfp4", FP4),
        "portable": _BLOCKWISE._replace(context=lambda: cuda.using_kernel("portable")),
        "DeepGEMM": TorchPeer("deepgemm", "deepgemm", "forward", FP8),
        "DeepGEMM masked": TorchPeer("deepgemm", "deepgemm", "masked_forward", FP8),
        "torch FP8": TorchPeer("torch-fp8", "pytorch", "fp8_forward", FP8),
        "torch FP8 fast": TorchPeer("torch-fp8", "pytorch", "fast_fp8_forward", FP8),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_forward", BF16),
        **{name: Program(dot, BF16, peer=name) for name, dot in _JAX_DOTS.items()},
    },
    "wgrad": {
        "blockwise": Program(sg.scaled_grouped_mm, FP8, _quantize_along_rows),
        "DeepGEMM": TorchPeer("deepgemm", "deepgemm", "weight_gradient", FP8),
        "torch FP8": TorchPeer("torch-fp8", "pytorch", "fp8_weight_gradient", FP8),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_weight_gradient", BF16),
    },
    "quantize": {
        f"{recipe}, {name}": _cast(recipe, axes)
        for recipe in RECIPES
        for name, axes in AXES.items()
    },
    "dgelu": {
        name: _gelu_gradient_cast(name) for name, row in RECIPES.items() if row.forward.a.is_fp8
    },
    "moe_mlp": {
        "blockwise": _training_step(sg.moe_mlp, FP8_LAYER),
        "w_quantized": _training_step(_reusing_mlp, FP8_LAYER)._replace(
            prepare=_with_quantized_weights
        ),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_mlp", BF16),
        **{
            name: _training_step(functools.partial(_unfused_mlp, dot), BF16)._replace(peer=name)
            for name, dot in _JAX_DOTS.items()
        },
    },
    "batched moe_mlp": {"blockwise": _training_step(_batched_mlp, FP8_LAYER)},
    "moe_layer": {
        "blockwise": _training_step(_routed_layer, FP8_LAYER),
        "w_quantized": _training_step(_reusing_layer, FP8_LAYER)._replace(
            prepare=_with_quantized_weights
        ),
        "bf16": _training_step(functools.partial(_routed_layer, recipe=None), BF16),
        "(gate, up)": _training_step(_routed_layer, FP8_LAYER)._replace(prepare=_with_halves),
        **{
            f"capacity {factor}": _training_step(
                functools.partial(_bounded_layer, factor), FP8_LAYER
            )
            for factor in (0.25, None)
        },
        "SonicMoE": TorchPeer("sonicmoe", "sonic", "layer", BF16),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_layer", BF16),
    },
}
