"""Granite's mixture-of-experts decoder, read from a Hugging Face folder, with a KV cache."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import ArrayLike
from tqdm import tqdm

import jax_sgmm
from jax_sgmm import interop

Cache = list[jax.Array]  # for each layer, its keys and values as [2, heads, positions, depth]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of `config.json` that the forward pass needs."""

    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_experts_per_tok: int
    rms_norm_eps: float
    rope_theta: float
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    eos_token_id: int


class Block(NamedTuple):
    """One layer. Matrices are `[out, in]`, as they are stored."""

    attention_norm: jax.Array
    query_key_value: jax.Array  # joined, so that one kernel multiplies by all three
    output: jax.Array
    experts_norm: jax.Array
    router: jax.Array
    experts: interop.Experts


class Model(NamedTuple):
    config: Config
    embedding: jax.Array
    blocks: list[Block]
    norm: jax.Array
    head: jax.Array


def read_config(folder: Path) -> Config:
    stored = json.loads((folder / "config.json").read_bytes())
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    stored = rope | stored
    if stored.get("model_type") != "granitemoe":
        raise ValueError(f"its model_type is {stored.get('model_type')!r}, not 'granitemoe'")
    if stored.get("attention_bias") or stored.get("rope_type", stored.get("type")) not in (
        None,
        "default",
    ):
        raise ValueError("this example has neither attention biases nor scaled rotary positions")
    fields = [field.name for field in dataclasses.fields(Config)]
    if absent := [field for field in fields if field not in stored]:
        raise ValueError(f"its config.json lacks {', '.join(absent)}")
    return Config(*(stored[field] for field in fields))


def load(folder: Path, recipe: str | None) -> Model:
    """The model, whose experts are quantized to `recipe` as they load."""
    config, file_of = read_config(folder), {}
    for path in folder.glob("[!.]*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            file_of |= dict.fromkeys(file.keys(), path)

    def read(name: str) -> jax.Array:
        if f"{name}.weight" not in file_of:
            raise ValueError(f"its files lack {name}.weight; download all of its shards")
        with safetensors.safe_open(file_of[f"{name}.weight"], "numpy") as file:
            return jnp.asarray(file.get_tensor(f"{name}.weight"))

    def read_block(layer: int) -> Block:
        at = f"model.layers.{layer}"
        return Block(
            read(f"{at}.input_layernorm"),
            jnp.concatenate([read(f"{at}.self_attn.{name}_proj") for name in "qkv"]),
            read(f"{at}.self_attn.o_proj"),
            read(f"{at}.post_attention_layernorm"),
            read(f"{at}.block_sparse_moe.router.layer"),
            interop.load_experts(folder, layer, recipe=recipe),
        )

    blocks = [read_block(i) for i in tqdm(range(config.num_hidden_layers), "Loading", unit="layer")]
    embedding = read("model.embed_tokens")
    head = read("lm_head") if "lm_head.weight" in file_of else embedding
    return Model(config, embedding, blocks, read("model.norm"), head)


def with_experts(model: Model, layers: list[interop.Experts]) -> Model:
    """The model, with other experts in each layer."""
    pairs = zip(model.blocks, layers, strict=True)
    return model._replace(blocks=[block._replace(experts=experts) for block, experts in pairs])


def with_token_recipe(model: Model, recipe: str | None) -> Model:
    """The same weights, whose experts take their tokens in `recipe`, or with None unquantized."""
    layers = [dataclasses.replace(block.experts, recipe=recipe) for block in model.blocks]
    return with_experts(model, layers)


def empty_cache(model: Model, positions: int, dtype: np.dtype = jnp.bfloat16) -> Cache:
    """Its dtype is that of the computation. The residual stream is float32 in any case."""
    depth = model.embedding.shape[1] // model.config.num_attention_heads
    shape = (2, model.config.num_key_value_heads, positions, depth)
    return [jnp.zeros(shape, dtype) for _ in model.blocks]


def forward(model: Model, tokens: ArrayLike, start: ArrayLike, cache: Cache) -> jax.Array:
    """The logits after each of `tokens`, which stand at `start`. It updates the list `cache`.

    Under `jit` all layers become one program. Outside, they share a small one that compiles soon.
    """
    config, dtype = model.config, cache[0].dtype
    x = model.embedding[jnp.asarray(tokens)].astype(jnp.float32) * config.embedding_multiplier
    for index, block in enumerate(model.blocks):
        x, cache[index] = _block(config, block, x, start, cache[index])
    x = _normalize(config, x, model.norm).astype(dtype)
    return _linear(x, model.head) / config.logits_scaling


@functools.partial(jax.jit, donate_argnames="cache")
def _block(
    config: Config, block: Block, x: jax.Array, start: jax.Array, cache: jax.Array
) -> tuple[jax.Array, jax.Array]:
    normed = _normalize(config, x, block.attention_norm).astype(cache.dtype)
    attended, cache = _attend(config, block, normed, start, cache)
    x += config.residual_multiplier * attended
    normed = _normalize(config, x, block.experts_norm).astype(cache.dtype)
    logits = _linear(normed, block.router)
    ids, gates = jax_sgmm.route(logits, config.num_experts_per_tok, normalize=True)
    return x + config.residual_multiplier * block.experts(normed, ids, gates).astype(x.dtype), cache


def _attend(
    config: Config, block: Block, x: jax.Array, start: jax.Array, cache: jax.Array
) -> tuple[jax.Array, jax.Array]:
    _, heads, length, depth = cache.shape
    positions = start + jnp.arange(len(x))
    projected = _linear(x, block.query_key_value).reshape(len(x), -1, depth)
    query_heads = config.num_attention_heads
    q, k, v = jnp.split(projected, [query_heads, query_heads + heads], axis=1)
    q, k = (_rotate(config, rows, positions) for rows in (q, k))
    entries = jnp.stack([k, v]).swapaxes(1, 2).astype(x.dtype)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, entries, start, axis=2)
    seen = jnp.arange(length) <= positions[:, None]
    attended = jax.nn.dot_product_attention(
        q.astype(x.dtype), *cache.swapaxes(1, 2), mask=seen[None], scale=config.attention_multiplier
    )
    return _linear(attended.reshape(len(x), -1), block.output), cache


def _rotate(config: Config, heads: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary positions, which pair each element of a head's first half with one of its second."""
    first, second = jnp.split(heads, 2, axis=2)
    angles = positions[:, None, None] * config.rope_theta ** -np.linspace(
        0, 1, first.shape[2], False
    )
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)


def _normalize(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=1, keepdims=True) + config.rms_norm_eps) * weight


def _linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("tk,nk->tn", x, weight.astype(x.dtype), preferred_element_type=jnp.float32)
