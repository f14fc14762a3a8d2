"""Small model folders with each family's names, configs and dtypes, and the values they hold."""

import json
from typing import NamedTuple

import numpy as np
import oracle
import safetensors.numpy
from foreign import unpacked
from oracle import BF16, E4M3, E8M0, F16, F32, F64

EXPERTS, HIDDEN, WIDTH, LAYER = 12, 256, 128, 1


# Each form draws one `[N, K]` projection: its tensors by field, and its value.
def plain(dtype):
    def draw(rng, n, k):
        weight = rng.normal(0, k**-0.5, (n, k)).astype(dtype)
        return {"weight": weight}, weight.astype(F64)

    return draw


def fp8(field, block, dtype=F32, shape=None):
    def draw(rng, n, k):
        rows, columns = block[0] or n, block[1] or k
        weight = rng.normal(0, 64, (n, k)).astype(E4M3)
        scale = rng.uniform(2e-4, 2e-3, (n // rows, k // columns)).astype(dtype)
        value = weight.astype(F64) * oracle.expand(scale.astype(F64), (rows, columns), (n, k))
        scale = scale if shape is None else scale.reshape(shape)
        return {"weight": weight, field: scale, "input_scale": np.array(3, F32)}, value

    return draw


def _fp4(rng, n, k, scale):
    codes = rng.integers(0, 256, (n, k // 2), np.uint8)
    return codes, unpacked(codes) * scale.astype(F64).repeat(k // scale.shape[1], axis=1)


def flat_mxfp4(rng, n, k):
    scale = rng.integers(119, 123, (n, k // 32), np.uint8).view(E8M0)
    codes, value = _fp4(rng, n, k, scale)
    return {"weight": codes.view(np.int8), "scale": scale}, value


def blocked_mxfp4(rng, n, k):
    fields, value = flat_mxfp4(rng, n, k)
    codes, scales = (array.view(np.uint8) for array in fields.values())
    return {"blocks": codes.reshape(n, -1, 16), "scales": scales}, value


def modelopt_nvfp4(rng, n, k):
    scale, outer = (
        rng.uniform(100, 448, (n, k // 16)).astype(E4M3),
        F32.type(rng.uniform(5e-5, 2e-4)),
    )
    codes, value = _fp4(rng, n, k, scale)
    return {
        "weight": codes,
        "weight_scale": scale,
        "weight_scale_2": np.array(outer),
    }, value * outer


def compressed_nvfp4(rng, n, k):
    fields, value = modelopt_nvfp4(rng, n, k)
    codes, scale, outer = fields.values()
    fields = {"weight_packed": codes, "weight_scale": scale, "weight_global_scale": 1 / outer[None]}
    return fields | {"input_global_scale": np.ones(1, F32)}, value


def int4(rng, n, k, group=32):
    values, scale = (
        rng.integers(-8, 8, (n, k)),
        rng.uniform(4e-3, 3e-2, (n, k // group)).astype(BF16),
    )
    words = ((values + 8).reshape(n, -1, 8) << 4 * np.arange(8)).sum(axis=2).astype(np.int32)
    fields = {"weight_packed": words, "weight_scale": scale, "weight_shape": np.array([n, k])}
    return fields, values * scale.astype(F64).repeat(group, axis=1)


class Family(NamedTuple):
    config: dict
    form: object
    block: str = "model.layers.{}.mlp.experts."
    names: tuple = ("gate_proj.", "up_proj.", "down_proj.")  # two of them for stacks
    recipe: str | None = None  # the default of a call
    activation: object = "swiglu"
    biases: bool = False
    k_first: bool = False


QWEN = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "hidden_act": "silu"}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": EXPERTS, "hidden_act": "silu"}
DEEPSEEK = {"n_routed_experts": EXPERTS, "quantization_config": {"weight_block_size": [128, 128]}}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "swiglu_limit": 7.0}
NUMBERED, STACKED = ("w1.", "w3.", "w2."), ("gate_up_proj_", "down_proj_")
OF_GPT_OSS = {"names": STACKED, "activation": "clamped_swiglu", "biases": True}
FAMILIES = {
    "Qwen3": Family(QWEN, plain(BF16)),
    "DeepSeek-V3": Family(DEEPSEEK, fp8("weight_scale_inv", (128, 128)), recipe="blockwise"),
    "gpt-oss": Family(GPT_OSS, blocked_mxfp4, **OF_GPT_OSS),
    "Kimi": Family({"text_config": DEEPSEEK}, int4, "language_model.model.layers.{}.mlp.experts."),
    "ModelOpt NVFP4": Family(QWEN, modelopt_nvfp4),
    "compressed NVFP4": Family(QWEN, compressed_nvfp4),
    "Mixtral": Family(MIXTRAL, plain(F16), "model.layers.{}.block_sparse_moe.experts.", NUMBERED),
    "Granite": Family(
        MIXTRAL | {"model_type": "granitemoe"},
        plain(BF16),
        "model.layers.{}.block_sparse_moe.",
        ("input_linear.", "output_linear."),
    ),
    "stacked": Family(QWEN, plain(F32), names=STACKED),
    "Qwen3-VL": Family(
        {"text_config": QWEN},
        plain(BF16),
        "model.language_model.layers.{}.mlp.experts.",
        STACKED,
        k_first=True,
    ),
    "Qwen3-VL FP8": Family(
        QWEN, fp8("scale_inv", (128, 128)), names=STACKED, recipe="blockwise", k_first=True
    ),
    "gpt-oss BF16": Family(GPT_OSS, plain(BF16), k_first=True, **OF_GPT_OSS),
    "DeepSeek-V4": Family(
        DEEPSEEK | {"model_type": "deepseek_v4", "swiglu_limit": 1.5},
        flat_mxfp4,
        "layers.{}.ffn.experts.",
        NUMBERED,
        activation=(1.5, 1.0, 0.0),
    ),
    "E8M0 blocks": Family(DEEPSEEK, fp8("scale", (128, 128), E8M0), recipe="blockwise"),
    "FP8 channels": Family(QWEN, fp8("weight_scale", (1, None), BF16), recipe="blockwise"),
    "FP8 tensors": Family(QWEN, fp8("weight_scale", (None, None), shape=()), recipe="blockwise"),
    "biases": Family(QWEN, plain(BF16), biases=True),
}


def draw_layer(rng, family):
    """The layer's tensors by name, and its values as the oracle takes them."""
    block, stacked = family.block.format(LAYER), len(family.names) == 2
    shapes = [(2 * WIDTH, HIDDEN)] if stacked else [(WIDTH, HIDDEN)] * 2
    tensors, values, biases = {}, [], []
    for name, (n, k) in zip(family.names, [*shapes, (HIDDEN, WIDTH)], strict=True):
        experts, value = zip(*(family.form(rng, n, k) for _ in range(EXPERTS)), strict=True)
        values.append(np.stack(value).mT)
        biases.append(rng.normal(0, 0.3, (EXPERTS, n)).astype(BF16))
        for field in [*experts[0], *["bias"] * family.biases]:
            arrays = biases[-1] if field == "bias" else [expert[field] for expert in experts]
            if not stacked:
                tensors |= {f"{block}{e}.{name}{field}": array for e, array in enumerate(arrays)}
                continue
            stack, key = np.stack(arrays), f"{block}{name}{field}".removesuffix("_weight")
            tensors[key] = stack.mT.copy() if family.k_first and stack.ndim == 3 else stack
    layer = {"w_in": np.concatenate(values[:-1], axis=2), "w_out": values[-1]}
    if family.biases:
        layer |= {"b_in": np.concatenate(biases[:-1], axis=1), "b_out": biases[-1]}
    for key in layer.keys() & {"w_in", "b_in"} if family.config == GPT_OSS else ():
        layer[key] = np.concatenate([layer[key][..., 0::2], layer[key][..., 1::2]], axis=-1)
    return tensors, layer


def write_folder(folder, config, tensors, shards=2, index=True):
    """The tensors in order over `shards` files, beside some that are not this layer's experts."""
    others = [
        f"model.layers.{LAYER}1.mlp.experts.0.up_proj.weight",
        f"model.layers.{LAYER}.mlp.shared_experts.up_proj.weight",
        f"model.layers.{LAYER}.shared_mlp.input_linear.weight",
        f"mtp.layers.{LAYER}.mlp.experts.0.up_proj.weight",
    ]
    names = sorted(tensors, key=lambda name: [part.zfill(3) for part in name.split(".")])
    tensors, file_of = tensors | dict.fromkeys(others, np.ones((2, 2), F32)), {}
    for number, part in enumerate(np.array_split(names, shards), 1):
        file = (
            f"model-{number:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        )
        held = [*map(str, part), *others * (number == 1)]
        safetensors.numpy.save_file({name: tensors[name] for name in held}, folder / file)
        file_of |= dict.fromkeys(held, file)
    if index and shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
