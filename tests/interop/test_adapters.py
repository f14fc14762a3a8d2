"""`save_adapters` and `load_adapters`, against PEFT's format as its source defines it."""

import dataclasses
import json
import os
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from checks import assert_equal, assert_within
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from model_folders import write_folder
from oracle import BF16, F32, F64
from sharded import make_mesh

from jax_sgmm import LoRA
from jax_sgmm.interop import load_adapters, load_experts, save_adapters

COUNT, HIDDEN, WIDTH = 4, 12, 6  # so `gate_up_proj` is square, as in Granite
PREFIX, MODULE = "base_model.model.", "model.layers.2.mlp.experts"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def per_expert(block, **shapes):
    return {f"{block}.{e}.{n}.weight": shape for e in range(COUNT) for n, shape in shapes.items()}


UP, DOWN = (WIDTH, HIDDEN), (HIDDEN, WIDTH)
SPLIT = per_expert(MODULE, gate_proj=UP, up_proj=UP, down_proj=DOWN)
FUSED = {f"{MODULE}.gate_up_proj": (COUNT, HIDDEN, HIDDEN), f"{MODULE}.down_proj": (COUNT, *DOWN)}
K_FIRST = FUSED | {f"{MODULE}.down_proj": (COUNT, *UP)}
BIASED = K_FIRST | {f"{name}_bias": (COUNT, HIDDEN) for name in FUSED}
SHAPES = {
    "qwen3_moe": SPLIT,
    "mixtral": per_expert(MODULE.replace("mlp", "block_sparse_moe"), w1=UP, w3=UP, w2=DOWN),
    "granitemoe": FUSED,
    "gpt_oss": BIASED,
    "openai_privacy_filter": BIASED,
    "llama4_text": K_FIRST,
    "nemotron_h": per_expert(MODULE.replace("model", "backbone"), up_proj=UP, down_proj=DOWN),
    "kimi_k2": SPLIT,
    "gpt_oss_puzzle": BIASED,
    "mistral_large4": SPLIT,
}
STACKED = list(SHAPES)[:7]


def base(parent, model_type):
    folder = parent / "base"
    folder.mkdir()
    tensors = {name: np.ones(shape, F32) for name, shape in SHAPES[model_type].items()}
    write_folder(folder, {"model_type": model_type}, tensors, shards=1)
    return load_experts(folder, 2)


def weights(experts):
    return [*(experts.w_in if isinstance(experts.w_in, tuple) else [experts.w_in]), experts.w_out]


def adapted(rng, experts, ranks=(3, 3, 3)):
    """The ranks are those of `weights`, from the last. One of 0 leaves its weight alone."""

    def adapt(weight, rank):
        count, k, n = weight.shape
        a, b = (rng.standard_normal(shape, F32) for shape in ((count, k, rank), (count, rank, n)))
        return LoRA(weight, a, b) if rank else weight

    *inner, down = map(adapt, weights(experts), ranks[-len(weights(experts)) :])
    return dataclasses.replace(experts, w_in=tuple(inner) if inner[1:] else inner[0], w_out=down)


def updates(experts):
    """Those of `w_in`, with the gate's outputs first, and of `w_out`."""
    *inner, down = (
        np.asarray(w.a, F64) @ np.asarray(w.b, F64) if isinstance(w, LoRA) else np.zeros(w.shape)
        for w in weights(experts)
    )
    return np.concatenate(inner, axis=2), down


def assert_updates(experts, expected):
    for actual, update in zip(updates(experts), expected, strict=True):
        assert_within(actual, update, 1e-6)


def stack_updates(folder, model_type, scales=(1, 1)):
    """The updates that PEFT's `ParamWrapper` makes of the folder's tensors."""
    tensors, found = safetensors.numpy.load_file(folder / WEIGHTS), []
    for wrapper, scale in zip((f"{MODULE}.base_layer", MODULE), scales, strict=True):
        a, b = (tensors.pop(f"{PREFIX}{wrapper}.lora_{f}.weight").astype(F64) for f in "AB")
        a, b = a.reshape(COUNT, -1, a.shape[1]), b.reshape(len(b), -1, COUNT)
        update = scale * np.einsum("ore,eri->eio", b, a)
        found.append(update.mT if model_type == "llama4_text" else update)
    if model_type == "gpt_oss":
        found[0] = np.concatenate([found[0][..., 0::2], found[0][..., 1::2]], axis=2)
    assert not tensors
    return found


def write_peft(rng, folder, wrappers, **config):
    """Random adapters in BF16. `wrappers` has each module's rows of `lora_A`, its K and its N."""
    tensors = {}
    for wrapper, (rows, k, n) in wrappers.items():
        tensors[f"{PREFIX}{wrapper}.lora_A.weight"] = rng.normal(size=(rows, k)).astype(BF16)
        tensors[f"{PREFIX}{wrapper}.lora_B.weight"] = rng.normal(size=(n, rows)).astype(BF16)
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / WEIGHTS)
    defaults = {"peft_type": "LORA", "peft_version": "0.22.0", "r": 2, "lora_alpha": 2}
    targets = {"target_parameters": ["down_proj", "experts.gate_up_proj"]}
    (folder / CONFIG).write_text(json.dumps(defaults | targets | config))
    return {name.removeprefix(PREFIX): tensor.astype(F64) for name, tensor in tensors.items()}


STACKS = {f"{MODULE}.base_layer": (2 * COUNT, HIDDEN, HIDDEN), MODULE: (2 * COUNT, WIDTH, HIDDEN)}


@pytest.mark.parametrize("model_type", STACKED)
def test_saved_adapters_are_in_the_format_of_peft(cpu, rng, tmp_path, model_type):
    experts, folder = adapted(rng, base(tmp_path, model_type)), tmp_path / "new" / "tuned"
    save_adapters(folder, {2: experts}, base=tmp_path / "base")
    assert_updates(experts, stack_updates(folder, model_type))

    config = json.loads((folder / CONFIG).read_text())
    inner = f"{MODULE}.up_proj" if model_type == "nemotron_h" else f"{MODULE}.gate_up_proj"
    assert config["target_parameters"] == [inner, f"{MODULE}.down_proj"]
    assert config["r"] == config["lora_alpha"] == 3
    doubled = {inner: 6} if isinstance(experts.w_in, tuple) else {}
    assert config["rank_pattern"] == config["alpha_pattern"] == doubled


@pytest.mark.parametrize("ranks", [(1, 2, 3), (0, 2, 0), (0, 0, 1)], ids=str)
@pytest.mark.parametrize("model_type", [*STACKED, "kimi_k2"])
def test_adapters_come_back_unchanged(cpu, rng, tmp_path, model_type, ranks):
    plain = base(tmp_path, model_type)
    experts = adapted(rng, plain, ranks)
    save_adapters(str(tmp_path / "tuned"), {np.int64(2): experts}, base=tmp_path.glob("*/*.safe*"))
    jax.tree.map(assert_equal, load_adapters(plain, str(tmp_path / "tuned"), 2), experts)


def test_a_model_with_its_own_code_gets_an_adapter_for_each_linear(cpu, rng, tmp_path):
    experts = adapted(rng, base(tmp_path, "kimi_k2"))
    save_adapters(tmp_path / "tuned", {2: experts}, base=tmp_path / "base")
    tensors = safetensors.numpy.load_file(tmp_path / "tuned" / WEIGHTS)
    assert_equal(tensors[f"{PREFIX}{MODULE}.3.up_proj.lora_A.weight"], experts.w_in[1].a[3].T)
    assert_equal(tensors[f"{PREFIX}{MODULE}.1.down_proj.lora_B.weight"], experts.w_out.b[1].T)
    targets = json.loads((tmp_path / "tuned" / CONFIG).read_text())["target_modules"]
    assert {f"{target}.weight" for target in targets} == SPLIT.keys()


@pytest.mark.parametrize(
    ("model_type", "config", "scales"),
    [
        ("qwen3_moe", {"lora_alpha": 5}, (2.5, 2.5)),
        ("gpt_oss", {"use_rslora": True}, (2**0.5, 2**0.5)),
        ("granitemoe", {"alpha_pattern": {r"2\.mlp.*up_proj": 8, "up_proj": 1}}, (4, 1)),
        ("llama4_text", {"r": 7, "rank_pattern": {".*_proj": 2}}, (1, 1)),
    ],
)
def test_the_stacks_that_peft_writes(cpu, rng, tmp_path, model_type, config, scales):
    swapped = {MODULE: (2 * COUNT, HIDDEN, WIDTH)} if model_type == "llama4_text" else {}
    others = {"model.layers.2.self_attn.q_proj": (2, 3, 3), MODULE.replace("2", "12"): (2, 3, 3)}
    write_peft(rng, tmp_path / "tuned", STACKS | swapped | others, **config)
    experts = load_adapters(base(tmp_path, model_type), tmp_path / "tuned", 2)

    tensors = safetensors.numpy.load_file(tmp_path / "tuned" / WEIGHTS)
    own = {name: tensor for name, tensor in tensors.items() if MODULE in name}
    safetensors.numpy.save_file(own, tmp_path / WEIGHTS)
    assert_updates(experts, stack_updates(tmp_path, model_type, scales))


def test_the_transposed_stacks_of_an_older_peft(cpu, rng, tmp_path):
    write_peft(rng, tmp_path, STACKS | {MODULE: (2 * COUNT, HIDDEN, WIDTH)}, peft_version="0.18.1")
    experts = load_adapters(base(tmp_path, "granitemoe"), tmp_path, 2)
    assert_updates(experts, [update.mT for update in stack_updates(tmp_path, "granitemoe")])


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_the_linears_that_peft_writes(cpu, rng, tmp_path, model_type):
    """Only some experts have adapters, and their ranks differ."""
    up, down = f"{MODULE}.1.w3", f"{MODULE}.3.w2"
    wrappers = {up: (2, *DOWN), f"{MODULE}.0.w2": (2, *UP), down: (4, *UP)}
    tensors = write_peft(rng, tmp_path, wrappers, rank_pattern={"3.w2": 4}, target_parameters=None)
    plain = base(tmp_path, model_type)
    w_in, w_out = updates(plain)

    def update(name):
        return (tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]).T

    w_in[1, :, WIDTH:], w_out[0], w_out[3] = update(up), update(f"{MODULE}.0.w2"), update(down) / 2
    assert_updates(load_adapters(plain, tmp_path, 2), (w_in, w_out))


def test_a_layer_without_adapters_stays_as_it_is(cpu, rng, tmp_path):
    write_peft(rng, tmp_path, STACKS)
    plain = base(tmp_path, "granitemoe")
    assert load_adapters(plain, tmp_path, 1).w_out is plain.w_out
    with pytest.raises(ValueError, match="layer must count from 0"):
        load_adapters(plain, tmp_path, -1)


def test_adapters_are_split_as_their_experts_are(cpu, rng, tmp_path):
    write_peft(rng, tmp_path, STACKS)
    sharding = NamedSharding(make_mesh("auto", a=2, e=4), P("e"))
    experts = load_adapters(jax.device_put(base(tmp_path, "granitemoe"), sharding), tmp_path, 2)
    assert all(leaf.sharding.is_equivalent_to(sharding, 3) for leaf in jax.tree.leaves(experts))


def test_biased_experts_may_need_their_model_type(cpu, rng, tmp_path):
    write_peft(rng, tmp_path, STACKS)
    plain = base(tmp_path, "openai_privacy_filter")
    with pytest.raises(ValueError, match="model_type="):
        load_adapters(plain, tmp_path, 2)
    for model_type in ("gpt_oss", "openai_privacy_filter"):
        experts = load_adapters(plain, tmp_path, 2, model_type=model_type)
        assert_updates(experts, stack_updates(tmp_path, model_type))


ONLY_SQUARE = {"peft_version": "0.19.0", "target_parameters": ["gate_up_proj"]}


@pytest.mark.parametrize(
    ("wrappers", "config", "words"),
    [
        (STACKS, {"use_dora": True}, "use_dora=True"),
        (STACKS, {"peft_type": "LOHA"}, "peft_type='LOHA'"),
        (STACKS, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        (STACKS, {"r": 4}, "its config call for (16, 6) and (12, 16)"),
        (STACKS, {"lora_alpha": "8"}, "lora_alpha='8', which must be"),
        (STACKS, {"target_parameters": ["down_proj"]}, "base_layer.lora_A.weight would change"),
        ({MODULE: STACKS[MODULE]}, {}, f"lack {MODULE}.base_layer.lora_A"),
        ({MODULE: (2 * COUNT, HIDDEN, HIDDEN)}, ONLY_SQUARE, "may be transposed"),
        ({f"{MODULE}.4.w2": (2, *UP)}, {}, "experts.4.w2.lora_A.weight would change"),
        ({"model.layers.2.moe.input_linear": (2, *UP)}, {}, "input_linear.lora_A.weight would"),
        ({"model.layers.2.self_attn.q_proj": (2, *UP)}, {}, "no adapter of routed experts"),
        ({f"{name}.{MODULE}": STACKS[MODULE] for name in "ab"}, {}, "choose one with prefix="),
    ],
)
def test_adapters_that_would_not_be_applied_are_refused(rng, tmp_path, wrappers, config, words):
    write_peft(rng, tmp_path, wrappers, **config)
    with pytest.raises(ValueError, match=re.escape(words)):
        load_adapters(base(tmp_path, "granitemoe"), tmp_path, 2)


@pytest.mark.parametrize(
    ("model_type", "change", "words"),
    [
        ("granitemoe", lambda e: dataclasses.replace(e, w_out=e.w_out.base), "no LoRA weight"),
        ("granitemoe", lambda e: jax.tree.map(lambda x: x * np.inf, e), "not finite"),
        ("granitemoe", lambda e: jax.tree.map(lambda x: x[1:], e), "w_in must have shape"),
        ("gpt_oss_puzzle", lambda e: e, "does not know the module"),
        ("mistral_large4", lambda e: e, "PEFT fails to load"),
    ],
)
def test_what_peft_would_not_load_is_not_saved(cpu, rng, tmp_path, model_type, change, words):
    experts = change(adapted(rng, base(tmp_path, model_type), (0, 0, 2)))
    with pytest.raises(ValueError, match=words):
        save_adapters(tmp_path / "tuned", {2: experts}, base=tmp_path / "base")
    assert not (tmp_path / "tuned").exists()


def test_adapters_are_not_saved_among_the_files_of_their_model(cpu, rng, tmp_path):
    experts = adapted(rng, base(tmp_path, "granitemoe"))
    with pytest.raises(ValueError, match="a folder of their own"):
        save_adapters(tmp_path / "base", {2: experts}, base=tmp_path / "base")


@pytest.mark.parametrize(("call", "failing"), [("fsync", 1), *(("replace", i) for i in range(4))])
def test_a_failed_save_leaves_the_folder_as_it_was(cpu, rng, tmp_path, monkeypatch, call, failing):
    plain, folder = base(tmp_path, "granitemoe"), tmp_path / "tuned"
    save_adapters(folder, {2: adapted(rng, plain)}, base=tmp_path / "base")
    (folder / "README.md").write_text("mine")
    before, calls = {path: path.read_bytes() for path in folder.iterdir()}, iter(range(99))
    working, experts = getattr(os, call), adapted(rng, plain, (1, 1))

    def flaky(*args):
        if next(calls) == failing:
            raise OSError("the disk is full")
        working(*args)

    monkeypatch.setattr(os, call, flaky)
    with pytest.raises(OSError, match="the disk is full"):
        save_adapters(folder, {2: experts}, base=tmp_path / "base")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    save_adapters(folder, {2: experts}, base=tmp_path / "base")
    assert_updates(load_adapters(plain, folder, 2), updates(experts))
    assert set(folder.iterdir()) == before.keys()
