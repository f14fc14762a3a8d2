"""Whether the experts' tensors are complete, unambiguous, and of the shapes the config states."""

import re

import jax

from jax_sgmm._src.container import Quantized
from jax_sgmm.interop.loading.config import Config, as_size
from jax_sgmm.interop.loading.families import OWN, UNKNOWN, Family
from jax_sgmm.interop.loading.files import INDEX, Checkpoint
from jax_sgmm.interop.loading.forms import Loaded
from jax_sgmm.interop.loading.names import Block, Projection, Projections

_HIDDEN_KEYS = ("hidden_size", "d_model")
_BIAS_KEYS = ("mlp_bias", "moe_bias", "ffn_bias")
# Keys that may state the experts' width in a config of no known family.
_ANY_WIDTH_KEY = re.compile(
    r"(?!shared?_|dense_)(\w*intermediate_(size|dim)|\w*(ffn|expert|moe)_(hidden_)?(size|dim)|d_ff)"
)


def check_layout_is_known(
    family: Family, config: Config, projections: Projections, k_first: bool
) -> None:
    """Refuse tensors that known families store in two ways, if the family does not say which.

    gpt-oss interleaves gate and up under names that other families use for two halves.
    """
    name = projections["down"]["weight"].first.name
    if fused := projections.get("gate_up"):
        weight = fused["weight"].first.name
        is_clamped = "swiglu_limit" in config.values or "swiglu_alpha" in config.values
        like_gpt_oss = {
            UNKNOWN: "bias" in fused or k_first,
            OWN: "bias" in fused and is_clamped,
        }
        if family in like_gpt_oss and (like_gpt_oss[family] or weight.endswith("_blocks")):
            raise ValueError(
                f"{weight} may hold gate and up as two halves or interleaved, and activation= "
                "does not say which; state a model_type in config.json that stores them alike, "
                "such as 'gpt_oss' (interleaved), 'openai_privacy_filter' or 'qwen3_vl_moe' "
                "(halves)"
            )
    elif family is UNKNOWN:
        down = projections["down"]["weight"]
        if down.stacked and down.shape[1] == down.shape[2] and not name.endswith(".weight"):
            raise ValueError(
                f"{name} is a stack of square matrices, which may be [out, in] or [in, out]; if "
                "they are [out, in], write a config.json with no model_type"
            )


def check_complete(
    checkpoint: Checkpoint, block: Block, projections: Projections, family: Family, config: Config
) -> None:
    """Refuse files that lack some experts or biases, or that may lack them."""
    counts = {f"config.json has {count} as {key}": count for key, count in config.counts().items()}
    if not counts and (routed := block.router_count()):
        counts = {f"the router has {routed}": routed}
    down = projections["down"]["weight"]
    absent = checkpoint.absent_shard()
    remedy = f"add the shard {absent}" if absent else "use all files of the model, with its config"

    expected = counts or {f"{down.first.name} has {down.shape[0]}": down.shape[0]}
    for field in (field for fields in projections.values() for field in fields.values()):
        for source, count in expected.items():
            if field.shape[0] != count:
                raise ValueError(
                    f"the files have {field.shape[0]} experts like {field.first.name}, but "
                    f"{source}; {remedy}"
                )

    unbiased = [name for name, fields in projections.items() if "bias" not in fields]
    is_known = family not in (OWN, UNKNOWN)
    needs_biases = family.always_biased or (
        not is_known and any(map(config.values.get, _BIAS_KEYS))
    )
    one_half_biased = "gate" in projections and ("gate" in unbiased) != ("up" in unbiased)
    partly_biased = 0 < len(unbiased) < len(projections)
    if unbiased and (needs_biases or one_half_biased):
        error = FileNotFoundError if absent else ValueError
        raise error(
            f"the {unbiased[0]} projection under {block.name} has no bias, but this model's "
            f"has; {remedy}"
        )

    if checkpoint.file_of is None:
        may_lack_tensors = checkpoint.is_folder or not counts or partly_biased
    else:  # Published indexes skip the shards of modules that were not released.
        may_lack_tensors = not counts or partly_biased or (bool(unbiased) and not is_known)
    if absent and may_lack_tensors:
        raise FileNotFoundError(
            f"the shard {absent} is missing, and may hold more of these experts; add it, or load "
            f"a folder with the model's config.json and whole {INDEX}"
        )


def check_halves_are_biased_alike(projections: Projections, block: Block) -> None:
    """Refuse a bias for only one of gate and up."""
    if "gate" in projections and ("bias" in projections["gate"]) != ("bias" in projections["up"]):
        raise ValueError(
            f"only one of the gate and up projections under {block.name} has a bias; add the "
            "shard that holds the other"
        )


def check_projections(projections: Projections, loaded: dict[Projection, Loaded]) -> None:
    """Check the weights and biases against the down projection."""
    (w_out,) = loaded["down"].weights
    count, width, hidden = w_out.shape
    for projection, (weights, biases) in loaded.items():
        shape = (count, hidden, 2 * width if projection == "gate_up" else width)
        shape = (count, width, hidden) if projection == "down" else shape
        expected: list[tuple[str, jax.Array | Quantized, tuple[int, ...]]] = [
            *(("weight", weight, shape) for weight in weights),
            *(("bias", bias, (count, shape[2])) for bias in biases),
        ]
        for field, array, wanted in expected:
            if array.shape != wanted:
                raise ValueError(
                    f"{projections[projection][field].first.name} gives the shape {array.shape}, "
                    f"but the down projection {w_out.shape} calls for {wanted}; if the weights are "
                    "packed, take a checkpoint with 4 bits to an element"
                )


def check_shapes(
    projections: Projections, loaded: dict[Projection, Loaded], family: Family, config: Config
) -> None:
    """Check the projections against each other, and against the config."""
    check_projections(projections, loaded)
    _, width, hidden = loaded["down"].weights[0].shape

    def mismatch(what: str, found: int, keys: list[str]) -> ValueError:
        stated = " and ".join(f"{key}={config.values[key]}" for key in keys)
        return ValueError(
            f"{projections['down']['weight'].first.name} gives a {what} of {found}, but "
            f"config.json has {stated}; use the config that belongs to these files"
        )

    for key, size in config.sizes(_HIDDEN_KEYS).items():
        if size != hidden:
            raise mismatch("hidden size", hidden, [key])
    keys = _width_keys(family, config)
    if keys and not any(width in _widths(config, key) for key in keys):
        raise mismatch("width", width, keys)


def _width_keys(family: Family, config: Config) -> list[str]:
    """The stated keys of which one must hold the experts' width."""
    known = [key for key in family.width_keys or ["moe_intermediate_size"] if key in config.values]
    if known or family.width_keys:
        return known[:1]
    return [key for key in config.values if _ANY_WIDTH_KEY.fullmatch(key)]


def _widths(config: Config, key: str) -> list[int]:
    """A list has a width for each layer or, in ERNIE-VL, for its text and its vision experts."""
    value = config.values[key]
    return [as_size(key, entry) for entry in (value if isinstance(value, list) else [value])]
