"""What a model's `quantization_config` says that the tensors' dtypes and shapes do not."""

import re
import reprlib
from typing import NamedTuple

from jax_sgmm.interop.loading.config import JsonObject, as_object, as_size, bad_value

# With these methods the tensors show the form. Others, such as BitNet, also change plain weights.
_METHODS = re.compile(
    r"(fbgemm_|mx)?fp8|(mx|nv)?fp4|compressed[-_]tensors|modelopt\w*|quark|awq|gptq|bitsandbytes"
)
_ROTATION = re.compile(r"rotat(e|ion)|hadamard|quarot|spinquant|transform(?!er)", re.IGNORECASE)
# A transform at these locations is folded into the stored weights, or belongs to attention.
_HARMLESS_LOCATIONS = ("weight_input", "weight_output", "k_cache", "q_attn")
_ATTENTION = re.compile(r"attn|attention|[qkvo][\])]?_proj")
_FEED_FORWARD = re.compile(r"mlp|moe|expert|ffn|feed_forward|gate|up|down|w[123\[(]")
_DEFAULT_BLOCKS = [(128, 128), (1, 32)]


class Quantization(NamedTuple):
    """What the config allows the quantized weights to be."""

    fp8_blocks: list[tuple[int, int]]  # each module takes the one that fits its scales
    asymmetric: bool  # whether integer weights need zero points


def quantization_of(stated: JsonObject) -> Quantization:
    """Read `quantization_config`, and refuse one that calls for work on the experts' tokens."""
    method = stated.get("quant_method")
    if method is not None and not (isinstance(method, str) and _METHODS.fullmatch(method.lower())):
        raise _refusal(f"quant_method={reprlib.repr(method)}, which load_experts does not know")
    _check_transforms(as_object("transform_config", stated.get("transform_config")))
    _check_rotations({key: value for key, value in stated.items() if key != "transform_config"})

    blocks = []
    if "weight_block_size" in stated:
        blocks.append(_block("weight_block_size", stated["weight_block_size"]))
    asymmetric = False
    for group in as_object("config_groups", stated.get("config_groups")).values():
        if isinstance(group, list):  # the targets of a preset scheme
            blocks += _DEFAULT_BLOCKS
            continue
        weights = as_object("weights", as_object("config_groups", group).get("weights"))
        if "block_structure" in weights:
            blocks.append(_block("block_structure", weights["block_structure"]))
        elif weights.get("group_size") not in (None, -1):
            blocks.append((1, as_size("group_size", weights["group_size"]) or 1))
        asymmetric |= weights.get("num_bits") == 4 and weights.get("symmetric") is False
    return Quantization(blocks or _DEFAULT_BLOCKS, asymmetric)


def _block(key: str, value: object) -> tuple[int, int]:
    extents = value.split("x") if isinstance(value, str) else value  # "128x128" is also in use
    if isinstance(extents, list) and len(extents) == 2:
        rows, columns = (as_size(key, extent) for extent in extents)
        if rows and columns:
            return rows, columns
    raise bad_value(key, value, "two positive integers")


def _check_transforms(transforms: JsonObject) -> None:
    """Refuse compressed-tensors' transforms of an expert's input or output.

    Modules share a transform's matrix, so it is often stored under another layer, and only the
    config shows it. Targets are patterns over the names in memory, which the files need not have.
    So any target that is not plainly attention counts as the experts.
    """
    if transforms.keys() - {"config_groups"}:
        raise bad_value("transform_config", transforms, "an object with config_groups alone")
    for scheme in as_object("transform_config", transforms.get("config_groups")).values():
        for use in _as_list(as_object("transform_config", scheme).get("apply", [])):
            arguments = as_object("transform_config", use)
            location, targets = arguments.get("location"), _as_list(arguments.get("targets"))
            if location not in _HARMLESS_LOCATIONS and not all(map(_is_attention, targets)):
                raise _refusal(
                    f"a transform_config with the location {reprlib.repr(location)} for "
                    f"{reprlib.repr(targets)}, a rotation that load_experts does not apply"
                )


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _is_attention(target: object) -> bool:
    return isinstance(target, str) and bool(
        _ATTENTION.search(target) and not _FEED_FORWARD.search(target)
    )


def _check_rotations(stated: JsonObject) -> None:
    """Refuse the rotations of other tools, which name one in a key or in a step's `name`."""
    pending = list(stated.items())
    while pending:
        key, value = pending.pop()
        name = value if key == "name" and isinstance(value, str) else key
        if value and _ROTATION.search(name):
            raise _refusal(f"{name} in quantization_config, which load_experts does not apply")
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, entry) for entry in value]


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"config.json has {what}; take a checkpoint without it, such as the model's BF16 or FP8 one"
    )
