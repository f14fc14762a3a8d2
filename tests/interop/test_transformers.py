"""Each row of the loader's tables of families and routers against the model's code in transformers.

A model is built without memory. Only one layer's mixture-of-experts block gets values, and
transformers saves that block, so the folder has the names and the config of a real one.
"""

import inspect
import json
import re

import jax
import numpy as np
import pytest
from checks import assert_within

from jax_sgmm.interop import load_experts
from jax_sgmm.interop.loading.config import config_of
from jax_sgmm.interop.loading.families import FAMILIES
from jax_sgmm.interop.loading.routers import ROUTERS
from jax_sgmm.interop.loading.routing import routing_options

EXPERTS, HIDDEN, TOKENS, CHOICES = 8, 256, 12, 2
# Without --stress: one family for each way to store or compute the experts.
QUICK = (
    "dbrx",
    "gpt_oss",
    "inkling2",
    "llama4_text",
    "longcat_flash",
    "nemotron_h",
    "openai_privacy_filter",
    "qwen3_vl_moe",
    "step3p7",
)
QUICK_BLOCKS = ("deepseek_v2", "deepseek_v3", "granitemoehybrid", "qwen3_next", "step3p7")
BLOCKS = [name for name in ROUTERS if not ROUTERS[name].refusal]
# Values that no default config has, for the keys that match. So a key that is not read fails.
ROUTING = {
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k": 3,
    r"n_group|num_expert_group": 4,
    r"topk_group|(n|num|moe_num)_shared_experts": 2,
    r"(moe_)?route[dr]?_scal(e|ing_factor)": 1.75,
    r"topk_method": "group_limited_greedy",
    r"expert_selection_fn": "sigmoid",
    r"shared_expert_combination_strategy": "sum",
    r"share_expert_dim": 64,
}
MODEL_KINDS = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_CAUSAL_LM_", "")
# Values for keys that some default configs leave empty, and without which no model can be built.
SETTINGS = {
    "enable_moe_block": True,
    "moe_intermediate_size": 1,
    "n_routed_experts": 1,
    "n_shared_experts": 1,
    "num_experts": 1,
    "top_k_experts": CHOICES,
    "num_experts_per_tok": CHOICES,
    "head_dim": 64,
    "indexer_n_heads": 1,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 64,
    "indexer_compress_ratio": 1,
}


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    # It raises a plain ImportError beside a version of tokenizers that it does not take.
    return pytest.importorskip("transformers", minversion="5", exc_type=ImportError)


def shrink(config):
    """Make the experts small. Each width gets its own value, so reading the wrong key fails."""
    for key, value in SETTINGS.items():
        if not vars(config).get(key, True):
            setattr(config, key, value)
    if config.model_type == "lfm2_moe":
        config.layer_types = ["full_attention"] * config.num_hidden_layers
    if config.model_type == "deepseek_ocr2_text":
        config.mlp_layer_types = ["sparse"] * config.num_hidden_layers
    if config.model_type == "dbrx":
        config.attn_config.rope_theta = 1e4
        config.ffn_config.hidden_size = HIDDEN
    widths = iter(range(32, 1024, 8))
    for key, value in sorted(vars(config).items()):
        if type(value) is int and re.search(r"intermediate_size$|ffn_hidden_size|^d_ff", key):
            setattr(config, key, 32 if key in expert_width_keys(config) else next(widths) + 8)
        elif type(value) is int and re.fullmatch(r"(moe_num|num|num_local|n_routed)_experts", key):
            setattr(config, key, EXPERTS)
        elif key in ("hidden_size", "d_model"):
            setattr(config, key, HIDDEN)
        elif key in ("swiglu_limits", "expert_swiglu_limit_list"):
            setattr(config, key, [2.0 + layer for layer in range(config.num_hidden_layers)])
        elif key == "zero_expert_num":
            setattr(config, key, 4)
        elif key in config.sub_configs and value is not None and not re.search("vis|audio", key):
            shrink(value)


def reroute(config):
    """Change each option of the router and of the shared expert."""
    for key, value in list(vars(config).items()):
        for pattern, changed in ROUTING.items():
            if re.fullmatch(pattern, key):
                setattr(config, key, changed)
        # The code of these two ignores the key, so a config that differs is refused.
        is_ignored = config.model_type in ("deepseek_v2", "deepseek_v4")
        if key in ("norm_topk_prob", "moe_renormalize") and not is_ignored:
            setattr(config, key, not value)
        elif key == "moe_normalize_expert_weights":
            setattr(config, key, None)
        elif key in ("swiglu_limits_shared", "share_expert_swiglu_limit_list"):
            setattr(config, key, [3.0 + layer for layer in range(config.num_hidden_layers)])
        elif key == "mlp_layer_types":
            setattr(config, key, [kind.removeprefix("hash_") for kind in value])
        elif key in config.sub_configs and value is not None and not re.search("vis|audio", key):
            reroute(value)


def expert_width_keys(config):
    """The loader's own choice gets one width in all families, so that few programs compile."""
    return FAMILIES.get(config.model_type, FAMILIES["qwen3_moe"]).width_keys[:1]


def build(transformers, model_type, rerouted=False):
    """The model without memory, or a skip if this version of transformers lacks it."""
    import torch
    from transformers.models.auto import modeling_auto

    tables = [getattr(modeling_auto, f"MODEL_{kind}MAPPING_NAMES") for kind in MODEL_KINDS]
    names = [table[model_type] for table in tables if model_type in table]
    if not names or not hasattr(transformers, names[0]):
        pytest.skip(f"transformers {transformers.__version__} has no model for {model_type}")
    try:
        config = transformers.AutoConfig.for_model(model_type)
        shrink(config)
        if rerouted:
            reroute(config)
        config._experts_implementation = "eager"
        with torch.device("meta"):
            return getattr(transformers, names[0])(config).eval()
    except Exception as error:  # The library has not run yet, so this is none of its faults.
        pytest.skip(f"transformers cannot build a small {model_type}: {error!r}")


def first_experts(model):
    """The name of the language model's first module of routed experts."""
    for name, module in model.named_modules():
        is_routed = name.endswith(".experts") and type(module).__name__.endswith("Experts")
        if is_routed and not re.search("vis(ion|ual)|audio", name):
            return name
    pytest.skip("the default config has no layer with experts")


def fill(rng, module):
    """Values whose preactivations often pass the limits of the clamped activations."""
    import torch

    module.to_empty(device="cpu").float()
    for name, tensor in module.state_dict().items():
        deviation = 1.0 if "bias" in name else 6 * HIDDEN**-0.5
        tensor.copy_(torch.from_numpy(rng.normal(0, deviation, tuple(tensor.shape))))


def reference(rng, model_type, block, x):
    """A routing, and the routed experts' result for it."""
    import torch

    x = torch.from_numpy(x)
    if model_type.startswith("llama4"):  # Its block applies the gates, so the block is compared.
        block.router.top_k = CHOICES
        gates, ids = block.router(x)[0].topk(CHOICES)
        return ids, gates, block(x)[0] - block.shared_expert(x)
    if model_type == "longcat_flash":  # Its block adds the identity experts.
        if len(block.experts.gate_up_proj) != EXPERTS:
            pytest.skip("this transformers saves weights for identity experts, which are refused")
        block.router.top_k = 6
        *_, gates, ids = block.router(x)
        assert (ids >= EXPERTS).any()
        return ids, gates, block(x[None])[0]
    if len(inspect.signature(block.experts.forward).parameters) < 3:
        pytest.skip("in this transformers the experts do their own routing")
    choices = 1 if model_type == "switch_transformers" else CHOICES
    ids = torch.from_numpy(rng.random((TOKENS, EXPERTS)).argsort()[:, :choices].copy())
    gates = torch.from_numpy(rng.random((TOKENS, choices), np.float32))
    if model_type == "switch_transformers":
        return ids, gates, block.experts(x, torch.nn.functional.one_hot(ids, EXPERTS), gates)
    return ids, gates, block.experts(x, ids, gates).reshape(x.shape)


@jax.jit
def serve(experts, x, ids, gates):
    return experts(x, ids, gates)


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if not FAMILIES[name].refusal])
def test_a_family_gives_the_result_of_transformers(
    cpu, request, stress, rng, tmp_path, monkeypatch, model_type
):
    if not stress and model_type not in QUICK:
        pytest.skip("runs with --stress")
    transformers = request.getfixturevalue("transformers")
    import torch

    model = build(transformers, model_type)
    # Attention and the towers no longer fit the hidden size, but they are neither run nor saved.
    monkeypatch.setattr(type(model.config), "validate", lambda config: None, raising=False)
    path = first_experts(model).removesuffix(".experts")
    layer, block = int(re.search(r"\.(\d+)(\.|$)", path)[1]), model.get_submodule(path)
    x = rng.standard_normal((TOKENS, HIDDEN), np.float32)
    with torch.no_grad():
        fill(rng, block)
        ids, gates, expected = (t.numpy() for t in reference(rng, model_type, block, x))

    for original in (True, False):
        folder, tensors = tmp_path / str(original), block.state_dict(prefix=f"{path}.")
        model.save_pretrained(folder, state_dict=tensors, save_original_format=original)
        y = serve(load_experts(folder, layer), x, ids.astype(np.int32), gates)
        assert_within(np.asarray(y), expected, 1e-5, f"{model_type} with {original=}")


def test_each_family_has_a_router():
    assert ROUTERS.keys() == {name for name in FAMILIES if not FAMILIES[name].refusal}


@pytest.mark.parametrize("model_type", BLOCKS)
def test_a_block_gives_the_result_of_transformers(
    cpu, request, stress, rng, tmp_path, monkeypatch, model_type
):
    if not stress and model_type not in QUICK_BLOCKS:
        pytest.skip("runs with --stress")
    transformers, nnx = request.getfixturevalue("transformers"), pytest.importorskip("flax.nnx")
    import torch

    from jax_sgmm.nnx import MoE

    model = build(transformers, model_type, rerouted=True)
    monkeypatch.setattr(type(model.config), "validate", lambda config: None, raising=False)
    path = first_experts(model).removesuffix(".experts")
    # Granite's layer, and not its block, adds the shared expert.
    beside = f"{path.rpartition('.')[0]}.shared_mlp"
    modules = {name: module for name, module in model.named_modules() if name in (path, beside)}
    x = rng.standard_normal((1, TOKENS, HIDDEN), np.float32)
    expected, tensors = 0, {}
    with torch.no_grad():
        for name, module in modules.items():
            fill(rng, module)
            if model_type == "axk2":  # It is refused with groups and negative biases.
                module.gate.e_score_correction_bias.abs_()
            y = module(torch.from_numpy(x))
            expected += (y[0] if isinstance(y, tuple) else y).numpy().reshape(x.shape)
            tensors |= module.state_dict(prefix=f"{name}.")

    for original in (True, False):
        folder = tmp_path / str(original)
        model.save_pretrained(folder, state_dict=dict(tensors), save_original_format=original)
        moe = MoE.from_pretrained(folder, int(re.search(r"\.(\d+)\.", path)[1]))
        y, _ = nnx.jit(MoE.__call__)(moe, x)
        assert_within(np.asarray(y), expected, 1e-4, f"{model_type} with {original=}")


def test_a_router_has_the_defaults_of_transformers(cpu, transformers):
    for model_type in sorted(set(BLOCKS) & set(transformers.CONFIG_MAPPING.keys())):
        whole = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(False))
        stated, router = config_of(whole, "", 0), ROUTERS[model_type]
        silent = stated._replace(values={}, nulls=frozenset())
        expected = routing_options(router, stated, given=["k"])
        assert routing_options(router, silent, given=["k"]) == expected, model_type
