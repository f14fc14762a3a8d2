"""`load_experts` on folders of each family, and what it refuses."""

import dataclasses
import json
import pickle

import inputs
import jax
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_within
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from model_folders import EXPERTS, FAMILIES, HIDDEN, LAYER, QWEN, draw_layer, write_folder
from oracle import BF16, E4M3, F32, F64
from sharded import make_mesh

from jax_sgmm import ClampedSwiGLU, Parallel, Quantized, Recipe
from jax_sgmm.interop import load_experts
from jax_sgmm.interop.loading.files import Tensor

BLOCK = f"model.layers.{LAYER}.mlp.experts."
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def written(rng, folder, name="Qwen3", **options):
    tensors, layer = draw_layer(rng, FAMILIES[name])
    write_folder(folder, FAMILIES[name].config, tensors, **options)
    return layer


def value_of(part):
    if isinstance(part, tuple):
        return np.concatenate(list(map(value_of, part)), axis=-1)
    return np.asarray(
        jax.jit(Quantized.dequantize)(part) if isinstance(part, Quantized) else part, F64
    )


def assert_holds(experts, layer, bound=1e-6):
    assert experts.count == EXPERTS
    for name in ("w_in", "w_out", "b_in", "b_out"):
        if name in layer:
            assert_within(value_of(getattr(experts, name)), layer[name].astype(F64), bound, name)
        else:
            assert getattr(experts, name) is None


def tokens(rng):
    return (
        inputs.normal(rng, (24, HIDDEN), BF16),
        rng.integers(0, EXPERTS, (24, 2), np.int32),
        rng.random((24, 2), F32),
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_holds_its_values(platform, rng, tmp_path, name):
    layer, family = written(rng, tmp_path, name, shards=rng.integers(1, 3)), FAMILIES[name]
    experts = load_experts(tmp_path, LAYER)
    assert_holds(experts, layer)
    constants = {"clamped_swiglu": (7.0, 1.702, 1.0)}.get(family.activation, family.activation)
    assert experts.activation == (ClampedSwiGLU(*constants) if constants != "swiglu" else "swiglu")
    assert experts.recipe == family.recipe


@pytest.mark.cpu_every(7)
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "DeepSeek-V4"])
def test_each_family_is_served(platform, rng, tmp_path, name):
    layer, args = written(rng, tmp_path, name), tokens(rng)
    experts = pickle.loads(pickle.dumps(load_experts(str(tmp_path), np.int64(LAYER))))
    y = platform.run(lambda experts, *args: experts(*args), experts, *args, launches=["product"])
    expected, _ = oracle.layer(*args, **layer, activation=FAMILIES[name].activation)
    assert_within(y, expected, 7e-2 if experts.recipe else 1e-2)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("name", "recipe"),
    [("Granite", "blockwise"), ("gpt-oss BF16", "mxfp4"), ("Qwen3", Recipe("nvfp4", dgrad=None))],
    ids=str,
)
def test_a_recipe_quantizes_plain_weights(platform, rng, tmp_path, name, recipe):
    layer, experts = written(rng, tmp_path, name), load_experts(tmp_path, LAYER, recipe=recipe)
    form = oracle.value_format(getattr(recipe, "forward", recipe), stack=True)
    expected = np.stack([oracle.seen_along(0, w.astype(BF16), form) for w in layer["w_out"]])
    assert_within(value_of(experts.w_out), expected, 1e-6)
    assert experts.recipe == recipe


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("name", ["gpt-oss", "Kimi", "ModelOpt NVFP4"])
def test_a_recipe_leaves_4_bit_weights_as_stored(cpu, rng, tmp_path, name):
    layer, experts = written(rng, tmp_path, name), load_experts(tmp_path, LAYER, recipe="blockwise")
    assert_holds(experts, layer)
    assert experts.recipe == "blockwise"


@pytest.mark.cpu_every(5)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("name", "recipe"),
    [("gpt-oss", None), ("Qwen3", "blockwise"), ("Kimi", None), ("FP8 tensors", None)],
)
def test_sharding_reads_each_expert_once(cpu, rng, tmp_path, monkeypatch, name, recipe, kind):
    layer, mesh, read = written(rng, tmp_path, name), make_mesh(kind, a=2, b=4), Tensor.read
    sizes = []
    monkeypatch.setattr(Tensor, "read", lambda *a: sizes.append((r := read(*a)).nbytes) or r)
    with jax.set_mesh(mesh):
        experts, args = (
            load_experts(tmp_path, LAYER, recipe=recipe, sharding=P("b", None)),
            tokens(rng),
        )
        y = jax.jit(lambda e: e(*args, parallel=Parallel(tokens="a", experts="b")))(experts)
    for leaf in jax.tree.leaves(experts):
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, P("b")), leaf.ndim)
    assert sum(sizes) < sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    expected, _ = oracle.layer(*args, **layer, activation=FAMILIES[name].activation)
    assert_within(np.asarray(y), expected, 0.1 if experts.recipe else 1e-2)


def test_a_device_or_its_sharding(cpu, rng, tmp_path):
    written(rng, tmp_path, "stacked")
    device = jax.devices("cpu")[3]
    for sharding in (device, jax.device_put(0, device).sharding):
        assert load_experts(tmp_path, LAYER, sharding=sharding).w_out.devices() == {device}


def test_shards_of_other_layers_are_not_needed(cpu, rng, tmp_path):
    layer, index = written(rng, tmp_path), tmp_path / "model.safetensors.index.json"
    names = json.loads(index.read_text())["weight_map"] | {"lm_head.weight": "absent.safetensors"}
    index.write_text(json.dumps({"weight_map": names}), "utf-8-sig")
    assert_holds(load_experts(tmp_path, LAYER), layer)


def test_an_absent_file_may_hold_the_biases(cpu, rng, tmp_path):
    tensors, _ = draw_layer(rng, FAMILIES["gpt-oss"])
    kept = {name: array for name, array in tensors.items() if "bias" not in name}
    write_folder(tmp_path, FAMILIES["gpt-oss"].config, kept, shards=1)
    with pytest.raises(FileNotFoundError, match=SECOND):
        load_experts((tmp_path / "model.safetensors").rename(tmp_path / FIRST), LAYER)


def test_gpt_oss_blocks_without_a_config_may_be_interleaved_or_not(cpu, rng, tmp_path):
    written(rng, tmp_path, "gpt-oss")
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"halves or interleaved.*'gpt_oss'"):
        load_experts([tmp_path / FIRST, tmp_path / SECOND], LAYER, activation=ClampedSwiGLU())


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("index", "damage", "words"),
    [
        (True, lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
        (False, lambda folder: (folder / SECOND).unlink(), f"6 experts.*has 12.*{SECOND}"),
        (True, lambda folder: truncate(folder / SECOND), f"{SECOND} is truncated"),
        (True, lambda folder: (folder / FIRST).write_text("version https://git-lfs"), FIRST),
        (True, lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (True, lambda folder: (folder / "config.json").write_text("{"), "config.json is not JSON"),
    ],
)
def test_damaged_folders(cpu, rng, tmp_path, index, damage, words):
    written(rng, tmp_path, index=index)
    damage(tmp_path)
    with pytest.raises((FileNotFoundError, ValueError), match=words):
        load_experts(tmp_path, LAYER)


def test_one_of_two_files_is_refused_without_a_config_too(cpu, rng, tmp_path):
    written(rng, tmp_path, index=False)
    (tmp_path / "config.json").unlink()
    (tmp_path / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match=SECOND):
        load_experts(tmp_path / FIRST, LAYER, activation="swiglu")


def each(field, array):
    return {f"{BLOCK}{expert}.up_proj.{field}": array for expert in range(EXPERTS)}


ONES = np.ones((128, 1), F32)


@pytest.mark.parametrize(
    ("name", "changes", "config", "words"),
    [
        ("Qwen3", {}, {"num_experts": 16.0}, "12 experts.*config.json has 16"),
        ("Qwen3", {f"{BLOCK}3.up_proj.weight": None}, {}, "lack.*3.up_proj.weight"),
        ("Qwen3", {f"{BLOCK}3.up_proj.bias": ONES[:, 0]}, {}, "lack.*0.up_proj.bias"),
        ("Qwen3", {f"{BLOCK}3.up_proj.weight": ONES}, {}, "3.up_proj.weight is F32"),
        ("Qwen3", each("weight", None), {}, "no up projection"),
        ("Qwen3", each("weight", ONES), {}, "up_proj.weight gives the shape"),
        ("Qwen3", each("weight", None) | each("qweight", ONES), {}, "qweight.*AWQ or GPTQ"),
        ("Qwen3", each("lora_A.weight", ONES), {}, "lora_A.*would change"),
        ("Qwen3", each("weight_scale", ONES), {}, "weight_scale would change"),
        ("Qwen3", each("weight", ONES.astype(E4M3)), {}, "scale is missing"),
        ("Qwen3", {f"{BLOCK}norm.weight": ONES}, {}, "norm.weight would change"),
        ("Qwen3", {f"talker.layers.{LAYER}.mlp.experts.0.w1.weight": ONES}, {}, "prefix="),
        ("Qwen3", {}, {"hidden_act": "mish"}, "hidden_act='mish'.*activation="),
        ("Qwen3", {}, {"swiglu_limits": [0, 7]}, "swiglu_limits"),
        ("FP8 channels", each("weight", ONES.astype(np.int8)), {}, "is I8.*no form"),
        ("DeepSeek-V3", each("weight_scale_inv", ONES[:5]), {}, "weight_scale_inv has the shape"),
        ("ModelOpt NVFP4", each("pre_quant_scale", ONES), {}, "pre_quant_scale would change"),
        ("ModelOpt NVFP4", each("weight_scale_2", None), {}, "no form"),
    ],
)
def test_what_cannot_be_served_right(cpu, rng, tmp_path, name, changes, config, words):
    tensors = draw_layer(rng, FAMILIES[name])[0] | changes
    kept = {name: array for name, array in tensors.items() if array is not None}
    with pytest.raises(ValueError, match=words):
        load_experts(write_folder(tmp_path, FAMILIES[name].config | config, kept), LAYER)


@pytest.mark.parametrize("field", ["weight_zero_point", "weight_g_idx"])
def test_asymmetric_and_reordered_int4(cpu, rng, tmp_path, field):
    tensors, _ = draw_layer(rng, FAMILIES["Kimi"]._replace(block=BLOCK))
    write_folder(tmp_path, QWEN, tensors | each(field, np.zeros(16, np.int32)))
    with pytest.raises(ValueError, match=f"{field} would change"):
        load_experts(tmp_path, LAYER)


def test_asymmetric_int4_whose_zero_points_are_not_stored(cpu, rng, tmp_path):
    tensors, _ = draw_layer(rng, FAMILIES["Kimi"]._replace(block=BLOCK))
    groups = {"group_0": {"weights": {"num_bits": 4, "symmetric": False}}}
    write_folder(tmp_path, QWEN | {"quantization_config": {"config_groups": groups}}, tensors)
    with pytest.raises(ValueError, match="symmetric=false"):
        load_experts(tmp_path, LAYER)


def test_bad_arguments(cpu, rng, tmp_path):
    written(rng, tmp_path)
    with pytest.raises(ValueError, match="layer 0 has no routed experts"):
        load_experts(tmp_path, 0)
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        load_experts("some/model", 0)
    with pytest.raises(ValueError, match=r"sharding.*only the 12 experts"):
        load_experts(tmp_path, LAYER, sharding=NamedSharding(make_mesh("auto", a=8), P("a")))


def test_the_keywords_choose_what_the_folder_does_not(cpu, rng, tmp_path):
    tensors, layer = draw_layer(rng, FAMILIES["Qwen3"])
    other = {f"talker.layers.{LAYER}.mlp.experts.0.w1.weight": ONES}
    write_folder(tmp_path, QWEN | {"hidden_act": "mish"}, tensors | other)
    experts = load_experts(tmp_path, LAYER, prefix="model.", activation="reglu")
    assert_holds(experts, layer)
    args, gated = tokens(rng), dataclasses.replace(experts, activation="swiglu")
    assert_equal(*(cpu.run(f, *args) for f in (experts, lambda *a: gated(*a, activation="reglu"))))
