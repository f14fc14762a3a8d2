"""What `load_experts` makes of each kind of config, layout and folder: the result, or a refusal."""

import dataclasses
import json
import math
import pickle

import jax
import numpy as np
import pytest
import safetensors.numpy
from checks import assert_equal, assert_within
from oracle import E4M3, F32, F64

from jax_sgmm import ClampedSwiGLU
from jax_sgmm.interop import Experts, load_experts
from jax_sgmm.interop.activations import ExactGELU, SoftcappedSwiGLU, SwiGLUClampedAfter

G, H, WIDTH = 3, 64, 8
BLOCK = "model.layers.1.mlp."
INDEX = "model.safetensors.index.json"
QWEN, OSS, NEW = ({"model_type": name} for name in ("qwen3_moe", "gpt_oss", "new_moe"))

_RNG = np.random.default_rng(0)
GATE, UP = _RNG.normal(0, 0.5, (2, G, H, WIDTH)).astype(F32)
DOWN = _RNG.normal(0, 0.5, (G, WIDTH, H)).astype(F32)
B_GATE, B_UP = _RNG.normal(0, 1, (2, G, WIDTH)).astype(F32)
B_DOWN = _RNG.normal(0, 1, (G, H)).astype(F32)


def each(name, stack, block=BLOCK):
    return {f"{block}experts.{expert}.{name}": array for expert, array in enumerate(stack)}


def separate(block=BLOCK):
    stacks = {"gate_proj": GATE, "up_proj": UP, "down_proj": DOWN}
    parts = [each(f"{name}.weight", stack.mT, block) for name, stack in stacks.items()]
    return parts[0] | parts[1] | parts[2]


def stacked(**arrays):
    return {f"{BLOCK}experts.{name}": array for name, array in arrays.items()}


def halves(gate, up):
    return np.concatenate([gate, up], axis=-1)


def alternating(gate, up):
    return np.stack([gate, up], axis=-1).reshape(*gate.shape[:-1], -1)


def as_gpt_oss(join):
    return stacked(
        gate_up_proj=join(GATE, UP),
        gate_up_proj_bias=join(B_GATE, B_UP),
        down_proj=DOWN,
        down_proj_bias=B_DOWN,
    )


SEPARATE = separate()
UNGATED = each("up_proj.weight", UP.mT) | each("down_proj.weight", DOWN.mT)
FUSED = stacked(gate_up_proj=halves(GATE, UP).mT, down_proj=DOWN.mT)
BIASES = each("gate_proj.bias", B_GATE) | each("up_proj.bias", B_UP)


def save(path, tensors):
    safetensors.numpy.save_file({name: a.copy() for name, a in tensors.items()}, path)


@pytest.fixture
def load(cpu, tmp_path):
    """Writes a folder with a config, or with None for no config, and loads its layer 1."""

    def write_and_load(config, tensors=SEPARATE, **options):
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
        if tensors:
            save(tmp_path / "model.safetensors", tensors)
        return load_experts(tmp_path, 1, **options)

    return write_and_load


def joined(part):
    return np.concatenate(part, axis=-1) if isinstance(part, tuple) else part


def assert_weights(experts):
    assert_equal(joined(experts.w_in), halves(GATE, UP))
    assert_equal(experts.w_out, DOWN)


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, "swiglu"),
        ({"model_type": None, "hidden_act": None}, "swiglu"),
        ({"model_type": "kimi_k2", "n_routed_experts": "3", "hidden_size": 64.0}, "swiglu"),
        ({"activation_function": "relu"}, "reglu"),
        ({"ffn_config": {"ffn_act_fn": {"name": "relu2"}}}, "sreglu"),
        ({"num_experts": G, "text_config": {"hidden_act": "relu"}}, "reglu"),
        ({"hidden_act": "relu", "text_config": {"num_experts": G}}, "reglu"),
        ({"hidden_act": "relu", "text_config": QWEN}, "swiglu"),
        ({"vision_config": {"hidden_act": "relu", "num_experts": G}, "text_config": {}}, "swiglu"),
        (NEW | {"llm_config": QWEN | {"hidden_act": "quick_gelu"}}, "qgeglu"),
        (QWEN | {"per_layer_config": {"01": {"hidden_act": "relu"}}}, "reglu"),
        (QWEN | {"swiglu_alpha": None, "swiglu_limit": None}, "swiglu"),
        ({"swiglu_alpha": None}, "swiglu"),
        (QWEN | {"hidden_act": "swiglu"}, "swiglu"),
        (QWEN | {"hidden_act": "gelu"}, ExactGELU(gated=True)),
        (QWEN | {"attn_logit_softcapping": 30, "moe_router_activation": "sigmoid"}, "swiglu"),
        ({"model_type": "gemma4_text"}, "geglu"),
        ({"swiglu_limit": 3}, ClampedSwiGLU(3, 1, 0)),
        ({"model_type": "hy_v4", "swiglu_limit": None}, ClampedSwiGLU(10, 1, 0)),
        ({"hidden_act": "swigluoai", "swiglu_beta": 0.5}, ClampedSwiGLU(offset=0.5)),
        ({"model_type": "minimax_m3_vl", "text_config": {"swiglu_beta": 1.0}}, ClampedSwiGLU()),
        ({"model_type": "step3p5", "swiglu_limits": [0, 7]}, SwiGLUClampedAfter(7)),
        ({"model_type": "step3p5", "swiglu_limits": [7, None]}, "swiglu"),
        ({"model_type": "inkling2_text", "mlp_gate_softcap": 2}, SoftcappedSwiGLU(2, 25)),
    ],
    ids=str,
)
def test_the_activation_of_a_config(load, config, activation):
    experts = load(config)
    assert experts.activation == activation
    assert_weights(experts)


def transform(location, *targets):
    scheme = {"type": "hadamard", "apply": [{"targets": targets, "location": location}]}
    return {"quantization_config": {"transform_config": {"config_groups": {"v": scheme}}}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, "config.json is missing.*activation="),
        (NEW | {"hidden_act": "silu"}, "new_moe.*activation="),
        (NEW | {"text_config": {"hidden_act": "silu"}}, "new_moe.*activation="),
        ({"model_type": "kimi_k25", "text_config": NEW}, "new_moe.*activation="),
        ({"model_type": ["qwen3_moe"]}, "model_type=.*a string"),
        ({"model_type": "jetmoe"}, "jetmoe.*adds a bias"),
        (QWEN | {"activation_function": "relu"}, "activation_function='relu'.*activation="),
        ({"hidden_act": "silu", "moe_act": "relu"}, "moe_act='relu'"),
        ({"model_type": "lfm2_moe", "hidden_act": "relu"}, "hidden_act='relu'"),
        ({"hidden_act": 3}, "hidden_act=3"),
        ({"hidden_act": "relu", "swiglu_limit": 7}, "only for SwiGLU"),
        ({"mlp_gate_softcap": 4.0}, "mlp_gate_softcap"),
        (QWEN | {"text_config": {"expert_clamp": 4.0}}, "expert_clamp"),
        (QWEN | {"swiglu_limit": 7.0}, "swiglu_limit"),
        ({"swiglu_limit": math.nan}, "swiglu_limit"),
        ({"model_type": "step3p5", "swiglu_limits": [7]}, "swiglu_limits.*layer 1"),
        ({"zero_expert_num": 2, "zero_expert_type": "zero"}, "zero_expert_type"),
        ({"num_experts": 4, "text_config": QWEN}, "3 experts.*has 4"),
        ({"num_experts": G, "n_routed_experts": 4}, "n_routed_experts"),
        ({"num_experts": math.inf}, "num_experts=inf"),
        ({"num_experts": 10**400}, "num_experts="),
        ({"num_experts": True}, "num_experts=True"),
        ({"num_experts": {}}, "num_experts="),
        (QWEN | {"hidden_size": 32}, "hidden size of 64.*hidden_size=32"),
        (QWEN | {"moe_intermediate_size": 4, "intermediate_size": WIDTH}, "width of 8"),
        ({"model_type": "mixtral", "intermediate_size": 4}, "width of 8.*intermediate_size=4"),
        ({"intermediate_size": 4}, "width of 8"),
        ({"mlp_bias": True}, "no bias"),
        ({"text_config": []}, "text_config="),
        ({"quantization_config": "fp8"}, "quantization_config="),
        ({"quantization_config": {"config_groups": [1]}}, "config_groups="),
        ({"quantization_config": {"weight_block_size": [128, 0]}}, "weight_block_size="),
        ({"quantization_config": {"quant_method": "bitnet"}}, "quant_method='bitnet'"),
        ({"quantization_config": {"algo_config": [{"name": "rotation"}]}}, "rotation"),
        ({"quantization_config": {"hadamard_group_size": 32}}, "hadamard_group_size"),
        (transform("input", "Linear"), "transform_config.*'input'"),
        (transform("output", "re:.*(o_proj|down_proj)$") | {"text_config": QWEN}, "'output'"),
        (transform("input", "Linear")["quantization_config"], "transform_config"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_config_that_is_refused(load, config, words):
    with pytest.raises(ValueError, match=words):
        load(config)


@pytest.mark.parametrize(
    "config",
    [
        transform("weight_input", "Linear"),
        transform("input", "re:.*self_attn.o_proj"),
        {"quantization_config": {"config_groups": None, "transform_config": {}}},
        {"quantization_config": {"config_groups": {"FP8": ["Linear"], "b": {"weights": None}}}},
        {"intermediate_size": 99, "expert_hidden_size": WIDTH},
        QWEN | {"intermediate_size": 99},
    ],
)
def test_keys_that_leave_the_experts_alone(load, config):
    assert_weights(load(config))


def test_a_config_that_is_nested_too_deeply(load, tmp_path):
    (tmp_path / "config.json").write_text('{"text_config":' * 100_000 + "{}" + "}" * 100_000)
    with pytest.raises(ValueError, match="nested too deeply"):
        load(None)


def test_each_model_of_a_folder_has_its_own_config(load):
    config = {
        "model_type": "qwen3_omni_moe",
        "thinker_config": {"text_config": {"num_experts": G}},
        "talker_config": {"text_config": {"num_experts": G, "hidden_act": "relu"}},
    }
    tensors = separate(f"thinker.{BLOCK}") | separate(f"talker.{BLOCK}")
    assert load(config, tensors, prefix="thinker").activation == "swiglu"
    assert load(config, tensors, prefix="talker").activation == "reglu"


def test_a_vision_tower_is_not_of_the_language_models_family(load):
    tensors = SEPARATE | separate("vision_encoder.blocks.1.mlp.")
    assert_weights(load(QWEN, tensors))
    with pytest.raises(ValueError, match=r"not part of the language model.*activation="):
        load(QWEN, tensors, prefix="vision")


PUZZLE = {
    "model_type": "gpt_oss_puzzle",
    "num_experts": 128,
    "block_configs": [{"num_local_experts": 128}, {"num_local_experts": G}],
}
PRIVACY_FILTER = {"model_type": "openai_privacy_filter", "hidden_act": "silu"}


@pytest.mark.parametrize("activation", [None, "reglu"])
@pytest.mark.parametrize(
    ("config", "join"), [(OSS, alternating), (PUZZLE, alternating), (PRIVACY_FILTER, halves)]
)
def test_the_family_says_whether_gate_and_up_alternate(load, config, join, activation):
    experts = load(config, as_gpt_oss(join), activation=activation)
    assert_weights(experts)
    assert_equal(joined(experts.b_in), halves(B_GATE, B_UP))
    assert experts.activation == (activation or ClampedSwiGLU())


def test_layouts_with_names_of_their_own(load):
    dbrx = {"mlp.w1": GATE.mT, "mlp.v1": UP.mT, "mlp.w2": DOWN}
    step = {"gate_proj": GATE, "up_proj": UP, "down_proj": DOWN}
    layouts = {
        "aria": stacked(**{"fc1.weight": halves(GATE, UP), "fc2.weight": DOWN}),
        "inkling_text": stacked(w13_weight=alternating(GATE, UP).mT, w2_weight=DOWN.mT),
        "dbrx": stacked(**{name: stack.reshape(-1, H) for name, stack in dbrx.items()}),
        "step3p5": {f"model.layers.1.moe.{name}.weight": w.mT for name, w in step.items()},
    }
    for model_type, tensors in layouts.items():
        assert_weights(load({"model_type": model_type, "moe_num_experts": G}, tensors))


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"model_type": "nemotron_h"}, "srelu"),
        ({"model_type": "switch_transformers"}, "relu"),
        ({"hidden_act": "gelu"}, ExactGELU(gated=False)),
    ],
)
def test_experts_without_a_gate(load, config, activation):
    experts = load(config, UNGATED)
    assert experts.activation == activation
    assert_equal(experts.w_in, UP)


@pytest.mark.parametrize("config", [None, NEW])
@pytest.mark.parametrize("tensors", [SEPARATE, FUSED], ids=["separate", "fused"])
def test_an_unknown_model_loads_with_its_activation(load, config, tensors):
    experts = load(config, tensors, activation="geglu")
    assert experts.activation == "geglu"
    assert_weights(experts)


SQUARE = stacked(**dict.fromkeys(["gate_proj", "up_proj", "down_proj"], np.ones((G, 8, 8), F32)))


@pytest.mark.parametrize(
    ("config", "tensors", "activation", "words"),
    [
        (NEW, as_gpt_oss(alternating), "swiglu", "halves or interleaved"),
        (None, as_gpt_oss(alternating), "swiglu", "halves or interleaved"),
        ({"swiglu_limit": 7}, as_gpt_oss(alternating), None, "halves or interleaved"),
        (NEW, SQUARE, "swiglu", "square"),
        (OSS, FUSED, None, "no bias"),
        (QWEN, UNGATED, None, "no gate projection"),
        ({}, UNGATED, None, "no gate projection"),
        (NEW, UNGATED, "swiglu", "no gate projection"),
        (QWEN, SEPARATE, "gelu", "not gated"),
        (QWEN, SEPARATE | each("up_proj.bias", B_UP), None, "gate projection.*no bias"),
        (QWEN, SEPARATE | {f"{BLOCK}bias": B_DOWN[0]}, None, "mlp.bias would change"),
        (QWEN, SEPARATE | {f"{BLOCK}fc1_latent_proj.weight": UP[0]}, None, "latent_proj"),
        (NEW, SEPARATE | {"model.layers.1.expert_scale": B_UP[0]}, "swiglu", "expert_scale"),
    ],
)
def test_tensors_that_are_refused(load, config, tensors, activation, words):
    with pytest.raises(ValueError, match=words):
        load(config, tensors, activation=activation)


def test_each_module_takes_the_fp8_block_that_fits_it(load):
    weights = {name: np.ones((H, H), E4M3) for name in SEPARATE}
    scales = {f"{name}_scale": np.full((H, 2), [128, 126], np.uint8) for name in SEPARATE}
    groups = {
        "attention": {"weights": {"strategy": "block", "block_structure": [128, 128]}},
        "experts": {"weights": {"strategy": "group", "group_size": 32}},
    }
    experts = load(QWEN | {"quantization_config": {"config_groups": groups}}, weights | scales)
    assert_equal(experts.w_out.dequantize()[0, :, 0], [2.0] * 32 + [0.5] * 32)


def write_shards(folder, shards, indexed):
    """Numbered shards, and an index of the first `indexed` of them."""
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for file, tensors in zip(files, shards, strict=True):
        save(folder / file, tensors)
    file_of = {name: files[i] for i in range(indexed) for name in shards[i]}
    (folder / INDEX).write_text(json.dumps({"weight_map": file_of}))
    return [folder / file for file in files]


@pytest.mark.parametrize("shards_are_gone", [False, True])
def test_a_single_file_wins_over_an_old_index(load, tmp_path, shards_are_gone):
    old = {name: -array for name, array in SEPARATE.items()}
    paths = write_shards(tmp_path, [old, BIASES], indexed=2)
    if shards_are_gone:
        for path in paths:
            path.unlink()
    experts = load(QWEN)
    assert_weights(experts)
    assert experts.b_in is None


def test_the_config_may_name_the_weights_file(load, tmp_path):
    save(tmp_path / "tuned.safetensors", SEPARATE)
    old = {name: -array for name, array in SEPARATE.items()}
    assert_weights(load(QWEN | {"transformers_weights": "tuned.safetensors"}, old))


def test_a_shard_with_the_biases_may_not_be_left_out(load, tmp_path):
    config = {"num_experts": G}
    weights, biases = write_shards(tmp_path, [SEPARATE, BIASES], indexed=1)
    with pytest.raises(ValueError, match=f"bias belongs to these experts.*{biases.name}"):
        load(config, None)
    with pytest.raises(ValueError, match=biases.name):
        load_experts([weights], 1)
    biases.unlink()
    with pytest.raises(FileNotFoundError, match=biases.name):
        load(config, None)
    write_shards(tmp_path, [SEPARATE, BIASES], indexed=2)[1].unlink()
    with pytest.raises(ValueError, match=biases.name):
        load_experts([weights], 1)


def test_a_shard_of_the_index_counts_whole(load, tmp_path):
    _, second = write_shards(tmp_path, [SEPARATE, {"lm_head.weight": B_UP}], indexed=2)
    save(second, BIASES | {"lm_head.weight": B_UP})
    assert_equal(joined(load(QWEN, None).b_in), halves(B_GATE, B_UP))


def test_an_index_with_other_things_than_files(load, tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(SEPARATE)}))
    with pytest.raises(ValueError, match="weight_map"):
        load(QWEN, None)


def test_the_files_may_be_any_iterable(load, tmp_path):
    paths = write_shards(tmp_path, [SEPARATE, BIASES], indexed=2)
    load(QWEN | {"num_experts": G}, None)
    for files in (tmp_path.glob("*.safetensors"), set(paths), map(bytes, paths), np.array(paths)):
        assert_equal(joined(load_experts(files, 1).b_in), halves(B_GATE, B_UP))
    with pytest.raises(ValueError, match="no path"):
        load_experts(tmp_path.glob("*.bin"), 1)
    with pytest.raises(TypeError, match="folder must be"):
        load_experts([1], 1)


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (ExactGELU(gated=False), lambda p, q: gelu(halves(p, q))),
        (ExactGELU(gated=True), lambda p, q: gelu(p) * q),
        (SwiGLUClampedAfter(2.0), lambda p, q: np.minimum(silu(p), 2) * np.clip(q, -2, 2)),
        (SoftcappedSwiGLU(2, 3), lambda p, q: 6 * np.tanh(p / 2) * silu(p) / p * np.tanh(q / 3)),
    ],
)
def test_the_activations_that_the_kernels_lack(cpu, rng, activation, formula):
    p, q = rng.normal(0, 3, (2, 16, 8)).astype(F32)
    y = jax.jit(pickle.loads(pickle.dumps(activation)))(halves(p, q))
    assert_within(np.asarray(y), formula(p.astype(F64), q.astype(F64)), 2e-6)


@pytest.mark.parametrize(
    "config", [{"model_type": "llama4_text"}, {"model_type": "longcat_flash", "zero_expert_num": 2}]
)
def test_a_layer_that_is_no_gated_sum_of_its_experts(load, rng, config):
    experts = pickle.loads(pickle.dumps(load(config)))
    x, gates = rng.normal(size=(7, H)).astype(F32), rng.random((7, 2), F32)
    ids = np.arange(-1, 6)[:, None].repeat(2, axis=1)
    ids[:, 1] = rng.integers(0, G, 7)

    expected = np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(ids):
        gate = F64.type(gates[token, choice])
        before, after = (gate, 1) if "zero_expert_num" not in config else (1, gate)
        row = before * x[token].astype(F64)
        if 0 <= expert < G:
            expected[token] += (
                after * (silu(row @ GATE[expert]) * (row @ UP[expert])) @ DOWN[expert]
            )
        elif G <= expert < G + config.get("zero_expert_num", 0):
            expected[token] += gate * row
    y = jax.jit(lambda experts: experts(x, ids.tolist(), gates))(experts)
    assert_within(np.asarray(y), expected, 1e-5)
    with pytest.raises(ValueError, match="gates must have shape"):
        experts(x, ids, gates[:, :1])


def test_the_flax_module_keeps_or_refuses_what_is_no_gated_sum(load, rng):
    pytest.importorskip("flax")
    from jax_sgmm.nnx import MoE

    x, router = rng.normal(size=(7, H)).astype(F32), np.zeros((H, G), F32)
    module = MoE.from_experts(load({"model_type": "llama4_text"}), 2, router=router)
    # With equal logits each token takes experts 0 and 1, with gates of a half.
    half = x.astype(F64) / 2
    expected = sum((silu(half @ GATE[e]) * (half @ UP[e])) @ DOWN[e] for e in (0, 1))
    assert_within(np.asarray(jax.jit(lambda: module(x)[0])()), expected, 1e-5)
    with pytest.raises(ValueError, match="identity_ids"):
        MoE.from_experts(load({"model_type": "longcat_flash"}), 2, router=router)


def test_a_pickle_without_the_later_fields_gets_their_defaults(cpu):
    experts = Experts(UP, DOWN, activation="relu")
    for name in ("gates_on_input", "identity_ids"):
        del vars(experts)[name]
    opened = pickle.loads(pickle.dumps(experts))
    assert jax.tree.structure(opened) == jax.tree.structure(dataclasses.replace(opened))
    assert not opened.gates_on_input and not opened.identity_ids
