"""The samples in `format_v2`: INT4 weights, `Experts`, the state of `nnx.MoE` and a training run.

The files hold exactly these, so a new sample needs new files.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from oracle import BF16, E2M1, E4M3, E8M0, F16, F32
from stored_kinds import Kind, constructed, pattern

from jax_sgmm import ClampedSwiGLU, Recipe, interop

EXPERTS, FEATURES, WIDTH = 2, 32, 8
INT4 = np.dtype(jnp.int4)

# The fields of the `Config` of examples/train_moe.py, and the text that the run reads.
TRAINING_CONFIG = (4, 4, 2, 2, 1, 2, 8, 2, 1e-2)
TRAINING_TEXT = "The quick brown fox jumps over the lazy dog.\n" * 4


class Layer(NamedTuple):
    experts: interop.Experts
    values: dict[str, np.ndarray]  # the weights and biases for the oracle, with (gate, up) joined


def floats(*shape, dtype=F32, period=101):
    return ((pattern(*shape, period=period) - period // 2) / 128).astype(dtype)


def int4_kinds():
    """INT4 weights `[G, K, N]` with each dtype of scales that checkpoints have."""
    return {str(scale): weight(FEATURES, 3, INT4, (1, 16), scale) for scale in (BF16, F16, F32)}


def weight(k, n, element, block, scale_dtype):
    stored, value = constructed((EXPERTS, n, k), element, block, scale_dtype)
    return Kind(stored.mT, value.mT)


def quantized_layer(form, **options):
    w_in, w_out = weight(FEATURES, 2 * WIDTH, *form), weight(WIDTH, FEATURES, *form)
    experts = interop.Experts(w_in.quantized, w_out.quantized, **options)
    return Layer(experts, {"w_in": w_in.value, "w_out": w_out.value})


def plain_layer():
    gate, up = (floats(EXPERTS, FEATURES, WIDTH, dtype=BF16, period=p) for p in (101, 103))
    biases = tuple(floats(EXPERTS, WIDTH, period=p) for p in (11, 13))
    w_out, b_out = floats(EXPERTS, WIDTH, FEATURES, dtype=BF16), floats(EXPERTS, FEATURES)
    values = {
        "w_in": np.concatenate([gate, up], axis=-1),
        "w_out": w_out,
        "b_in": np.concatenate(biases, axis=-1),
        "b_out": b_out,
    }
    experts = interop.Experts((gate, up), w_out, biases, b_out, activation="geglu")
    return Layer(jax.tree.map(jnp.asarray, experts), values)


def layers():
    return {
        "plain": plain_layer(),
        "fp8": quantized_layer((E4M3, (128, 128), F32), recipe="blockwise"),
        "mxfp4": quantized_layer((E2M1, (1, 32), E8M0), activation=ClampedSwiGLU(limit=3.0)),
        "int4": quantized_layer((INT4, (1, 32), BF16), recipe=Recipe("rowwise", wgrad=None)),
    }


def modules():
    """Two `nnx.MoE`: one with every kind of parameter, and one around `Quantized` experts."""
    from flax import nnx

    from jax_sgmm.nnx import MoE

    extras = dict.fromkeys(["use_bias", "router_bias", "score_bias"], True)
    plain = nnx.eval_shape(
        lambda: MoE(
            FEATURES, WIDTH, EXPERTS, 2, recipe=None, shared_width=4, rngs=nnx.Rngs(0), **extras
        )
    )
    graph, shapes = nnx.split(plain)
    state = jax.tree.map_with_path(
        lambda path, leaf: jnp.asarray(floats(*leaf.shape, period=period_of(path))), shapes
    )
    experts, router = layers()["mxfp4"].experts, floats(FEATURES, EXPERTS)
    return {
        "plain": nnx.merge(graph, state),
        "quantized": MoE.from_experts(experts, 2, router=router),
    }


def period_of(path):
    """A period from a leaf's name, so that leaves of one shape have different values."""
    name = jax.tree_util.keystr(path, simple=True)
    return 41 + sum(name.encode()) % 32
