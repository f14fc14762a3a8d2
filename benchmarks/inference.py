"""Forward passes over stored weights: layers in turn, unrolled or under `scan`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_sgmm as sg

Weights = tuple[Any, ...]  # w_in and w_out, then any biases


@functools.partial(jax.jit, static_argnums=1)  # traced once for all rows
def store(w: jax.Array, stored: str | None) -> jax.Array | sg.Quantized:
    """Weights `[G, K, N]` as they are, in a recipe's format, or as "int4" in groups of 32."""
    if stored != "int4":
        return sg.quantize(w, stored, axis=-2) if stored else w
    groups = w.mT.reshape(len(w), w.shape[2], -1, 32)
    scale = jnp.abs(groups).max(axis=-1) / 7
    codes = (jnp.round(groups.astype(jnp.float32) / scale[..., None]) + 8).astype(jnp.uint32)
    nibbles = codes.reshape(*scale.shape[:2], -1, 8) << jnp.arange(0, 32, 4, dtype=jnp.uint32)
    return sg.interop.from_int4(nibbles.sum(axis=-1).view(jnp.int32), scale)


def prepare_in_turn(stored: str | None, *inputs: jax.Array) -> tuple[Any, ...]:
    """The tokens and the ids of each layer, then the gates and weights that they share."""
    x, gates, w_in, w_out, *biases, ids = inputs
    weights = store(w_in, stored), store(w_out, stored), *biases
    return jnp.split(x, len(ids)), jnp.unstack(ids), gates.astype(jnp.float32), weights


def in_turn(
    recipe: str | None, xs: list[jax.Array], ids: list[jax.Array], gates: jax.Array, w: Weights
) -> list[jax.Array]:
    ys = [_layer(recipe, xs[0], ids[0], gates, w)]
    for x, chosen in zip(xs[1:], ids[1:], strict=True):
        ys.append(_layer(recipe, x, _after(ys[-1], chosen), gates, w))
    return ys


def prepare_blocks(stored: str | None, *inputs: jax.Array) -> tuple[Any, ...]:
    """The tokens and the router of each layer, a token's number of experts, and the weights."""
    x, routers, w_in, w_out, *biases, ids = inputs
    weights = store(w_in, stored), store(w_out, stored), *biases
    return jnp.split(x, len(routers)), jnp.unstack(routers), ids[0, 0], weights


def blocks(
    recipe: str | None, xs: list[jax.Array], routers: list[jax.Array], ids: jax.Array, w: Weights
) -> list[jax.Array]:
    """Only the length of `ids` counts."""
    ys = []
    for x, router in zip(xs, routers, strict=True):
        router = _after(ys[-1], router) if ys else router
        logits = jnp.matmul(x, router, preferred_element_type=jnp.float32)
        ys.append(_layer(recipe, x, *sg.route(logits, len(ids)), w))
    return ys


def prepare_unrolled(stored: str | None, *inputs: jax.Array) -> tuple[Any, ...]:
    """The last layer's inputs, and weights for every layer. XLA gives each its own buffer."""
    xs, ids, gates, weights = prepare_in_turn(stored, *inputs)
    return xs[-1], ids[-1], gates, [weights] * len(ids)


def unrolled(
    recipe: str | None, x: jax.Array, ids: jax.Array, gates: jax.Array, layers: list[Weights]
) -> list[jax.Array]:
    y = x
    for weights in layers:
        y = _layer(recipe, x, _after(y, ids), gates, weights)
    return [y]


def prepare_scanned(stored: str | None, *inputs: jax.Array) -> tuple[Any, ...]:
    *arrays, layers = prepare_unrolled(stored, *inputs)
    return *arrays, jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, [len(layers)]), layers[0])


def scanned(
    recipe: str | None, x: jax.Array, ids: jax.Array, gates: jax.Array, stack: Weights
) -> list[jax.Array]:
    def body(y: jax.Array, weights: Weights) -> tuple[jax.Array, None]:
        return _layer(recipe, x, _after(y, ids), gates, weights), None

    return [sg.scan_layers(body, x, stack)[0]]


@functools.partial(jax.jit, static_argnums=0)  # traced once for all layers
def _layer(
    recipe: str | None, x: jax.Array, ids: jax.Array, gates: jax.Array, weights: Weights
) -> jax.Array:
    w_in, w_out, *biases = weights
    options = {}
    if biases:
        options = {"b_in": biases[0], "b_out": biases[1], "activation": sg.ClampedSwiGLU()}
    return sg.moe_layer(x, ids, gates, w_in, w_out, recipe=recipe, **options)


def _after(y: jax.Array, array: jax.Array) -> jax.Array:
    """`array`, unchanged, but known only once `y` is."""
    return array + jnp.isnan(y[0, 0])
