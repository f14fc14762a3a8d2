"""The ways of doing each job, this library's and its peers', by job and name."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_sgmm as sg
from benchmarks import inference, tuning, unfused
from jax_sgmm._src.core.recipes import RECIPES

# Bounds on the error of a sampled row against the unquantized result: about twice what rounding
# gives on average, since the worst row counts. A wrong row is off by about 1.
BF16, FP8, E5M2, FP8_LAYER, FP4, FP4_LAYER = 0.015, 0.08, 0.11, 0.16, 0.26, 0.4

AXES = {"last axis": (1,), "first axis": (0,), "both axes": (1, 0)}
SERVED_FORMATS = {  # how weights are stored, the recipe for tokens, and the bound on the error
    "BF16": (None, None, BF16),
    "block FP8": ("blockwise", "blockwise", FP8_LAYER),
    "MXFP4": ("mxfp4", None, FP4_LAYER),
    "MXFP4 with FP8 tokens": ("mxfp4", "blockwise", FP4_LAYER),
    "INT4": ("int4", None, FP4_LAYER),
}
FROZEN_FORMATS = ("block FP8", "MXFP4", "INT4")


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
    restore: Callable[[Any], Any] = lambda result: result  # into the problem's layout, untimed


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


def _on_mma(program: Program, capability: int = 80) -> Program:
    """`program` on the kernels of an older GPU."""

    def context() -> contextlib.AbstractContextManager[Any]:
        # Imported late, so that the other sections also run on earlier releases.
        from jax_sgmm._src.backends import cuda

        return cuda.using_capability(capability)

    return program._replace(context=context)


def _bf16_weight_gradient(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
    w = jnp.zeros((len(sizes), x.shape[1], dy.shape[1]), x.dtype)
    return jax.vjp(lambda w: sg.ragged_dot(x, w, sizes, recipe=None), w)[1](dy)[0]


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


def _with_float32_weights(*inputs: jax.Array) -> tuple[jax.Array, ...]:
    x, w_in, w_out, *rest = inputs
    return x, w_in.astype(jnp.float32), w_out.astype(jnp.float32), *rest


def _transpose_stacks(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(array.mT if array.ndim == 3 else array for array in arrays)


def _mlp(**options: Any) -> Callable[..., jax.Array]:
    return functools.partial(sg.moe_mlp, **options)


def _transposed_step(recipe: str | None, tolerance: float) -> Program:
    return _training_step(_mlp(recipe=recipe, transposed=True), tolerance)._replace(
        prepare=_transpose_stacks, restore=lambda result: _transpose_stacks(*result)
    )


def _stored_mlp(
    stored: str | None, tolerance: float, recipe: str | None = None, tokens: str = "bfloat16"
) -> Program:
    def prepare(x: jax.Array, w_in: jax.Array, w_out: jax.Array, sizes: jax.Array) -> Any:
        return x.astype(tokens), *(inference.store(w, stored) for w in (w_in, w_out)), sizes

    return Program(_mlp(recipe=recipe), tolerance, prepare)


def _ragged_step(result: str) -> Program:
    """An MLP of two `ragged_dot`s that give `result`, which is then cast to the tokens' dtype."""

    def dot(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        y = sg.ragged_dot(x, w, sizes, preferred_element_type=result, recipe=None)
        return y.astype(x.dtype)

    return _training_step(functools.partial(unfused.mlp, dot), BF16)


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


def _tuned(weights: str, adapted: bool) -> Program:
    stored, _, tolerance = SERVED_FORMATS[weights]
    prepare = functools.partial(tuning.prepare, stored, adapted)
    return _training_step(tuning.layer, tolerance)._replace(prepare=prepare)


def _served(step: Callable[..., Any], prepare: Callable[..., Any], weights: str) -> Program:
    stored, recipe, tolerance = SERVED_FORMATS[weights]
    return Program(functools.partial(step, recipe), tolerance, functools.partial(prepare, stored))


_JAX_DOTS = {"lax": jax.lax.ragged_dot, "tokamax": functools.partial(unfused.tokamax_dot, "mosaic")}
_LAYER_DOTS = _JAX_DOTS | {"tokamax": functools.partial(unfused.tokamax_dot, "triton")}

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
        "mma bf16": _on_mma(_forward(None, None, BF16)),
        "mma blockwise": _on_mma(_BLOCKWISE),
        "mma blockwise, FP8 instructions": _on_mma(_BLOCKWISE, 89),
        "mma mxfp4 weights": _on_mma(_forward(None, "mxfp4", FP4)),
        "DeepGEMM": TorchPeer("deepgemm", "deepgemm", "forward", FP8),
        "DeepGEMM masked": TorchPeer("deepgemm", "deepgemm", "masked_forward", FP8),
        "torch FP8": TorchPeer("torch-fp8", "pytorch", "fp8_forward", FP8),
        "torch FP8 fast": TorchPeer("torch-fp8", "pytorch", "fast_fp8_forward", FP8),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_forward", BF16),
        **{name: Program(dot, BF16, peer=name) for name, dot in _JAX_DOTS.items()},
    },
    "wgrad": {
        "blockwise": Program(sg.scaled_grouped_mm, FP8, _quantize_along_rows),
        "mma bf16": _on_mma(Program(_bf16_weight_gradient, BF16)),
        "DeepGEMM": TorchPeer("deepgemm", "deepgemm", "weight_gradient", FP8),
        "torch FP8": TorchPeer("torch-fp8", "pytorch", "fp8_weight_gradient", FP8),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_weight_gradient", BF16),
    },
    "quantize": {
        f"{recipe}, {name}": _cast(recipe, axes)
        for recipe in RECIPES
        for name, axes in AXES.items()
    },
    "dgelu": {name: _gelu_gradient_cast(name) for name in RECIPES if "fp4" not in name},
    "moe_mlp": {
        "blockwise": _training_step(sg.moe_mlp, FP8_LAYER),
        "w_quantized": _training_step(_reusing_mlp, FP8_LAYER)._replace(
            prepare=_with_quantized_weights
        ),
        "bf16": _training_step(_mlp(recipe=None), BF16),
        "float32 weights": _training_step(_mlp(recipe=None), BF16)._replace(
            prepare=_with_float32_weights
        ),
        "ragged_dot": _ragged_step("bfloat16"),
        "ragged_dot to float32": _ragged_step("float32"),
        "blockwise transposed": _transposed_step("blockwise", FP8_LAYER),
        "bf16 transposed": _transposed_step(None, BF16),
        "torch BF16": TorchPeer("torch-bf16", "pytorch", "bf16_mlp", BF16),
        **{
            name: _training_step(functools.partial(unfused.mlp, dot), BF16)._replace(peer=name)
            for name, dot in _JAX_DOTS.items()
        },
    },
    "moe_mlp forward": {
        "bf16": _stored_mlp(None, BF16),
        "bf16 transposed": Program(_mlp(recipe=None, transposed=True), BF16, _transpose_stacks),
        **{name: _stored_mlp(name, FP8_LAYER, recipe=name) for name in ("blockwise", "rowwise")},
        **{f"{name} weights": _stored_mlp(name, FP8_LAYER) for name in ("blockwise", "rowwise")},
        **{f"{name} weights": _stored_mlp(name, FP4_LAYER) for name in ("mxfp4", "nvfp4", "int4")},
        **{
            f"float16 by {name}": _stored_mlp(name, FP4_LAYER, tokens="float16")
            for name in ("mxfp4", "nvfp4")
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
        **{
            name: _training_step(functools.partial(unfused.layer, dot), BF16)._replace(peer=name)
            for name, dot in _LAYER_DOTS.items()
        },
    },
    "frozen moe_layer": {
        **{weights: _tuned(weights, adapted=False) for weights in FROZEN_FORMATS},
        **{f"LoRA on {weights}": _tuned(weights, adapted=True) for weights in FROZEN_FORMATS},
    },
    "served layers": {
        **{
            f"{weights}{form}": _served(step, prepare, weights)
            for weights in SERVED_FORMATS
            for form, step, prepare in (
                ("", inference.in_turn, inference.prepare_in_turn),
                (" unrolled", inference.unrolled, inference.prepare_unrolled),
                (" scanned", inference.scanned, inference.prepare_scanned),
            )
        },
        "SGLang": TorchPeer("sglang", "sglang", "layers", FP8_LAYER),
    },
    "served blocks": {
        **{
            name: _served(inference.blocks, inference.prepare_blocks, name)
            for name in SERVED_FORMATS
        },
        "SGLang": TorchPeer("sglang", "sglang", "blocks", FP8_LAYER),
        "Humming": TorchPeer("humming", "humming", "blocks", FP4_LAYER),
        "Humming FP8": TorchPeer("humming", "humming", "fp8_blocks", FP4_LAYER),
    },
}
