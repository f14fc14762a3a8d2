"""`export_experts`: each form comes back as it was, and trained weights are rounded to it."""

import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy
from checks import assert_equal, assert_within
from foreign import unpacked
from model_folders import EXPERTS, FAMILIES, HIDDEN, LAYER, QWEN, WIDTH, draw_layer, write_folder
from oracle import BF16, E2M1, E4M3, E8M0, F32, F64

from jax_sgmm import LoRA, Quantized
from jax_sgmm.interop import Experts, export_experts, load_experts

BLOCK = f"model.layers.{LAYER}.mlp.experts."
# The relative error of rounding normal numbers to each form.
ERRORS = {"fp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.1, "int4": 0.1, "plain": 0.003}


def written(rng, folder, name):
    tensors, layer = draw_layer(rng, FAMILIES[name])
    write_folder(folder, FAMILIES[name].config, tensors)
    return tensors, layer


def normal(rng, *shape):
    return 0.05 * rng.standard_normal((EXPERTS, *shape), F32)


def trained(rng):
    return Experts(normal(rng, HIDDEN, 2 * WIDTH), normal(rng, WIDTH, HIDDEN))


def value_of(part):
    if isinstance(part, tuple):
        return np.concatenate(list(map(value_of, part)), axis=-1)
    return np.asarray(part.dequantize() if isinstance(part, Quantized) else part, F64)


def assert_same_files(actual, expected):
    """Through safetensors, which would write a strided array wrongly."""
    assert actual.keys() == expected.keys()
    assert safetensors.numpy.save(actual) == safetensors.numpy.save(expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_what_was_loaded_comes_back_unchanged(platform, rng, tmp_path, name):
    tensors, _ = written(rng, tmp_path, name)
    assert_same_files(export_experts(load_experts(tmp_path, LAYER), tmp_path, LAYER), tensors)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gpt-oss", "mxfp4"),
        ("ModelOpt NVFP4", "nvfp4"),
        ("Kimi", "int4"),
        ("E8M0 blocks", "fp8"),
        ("compressed NVFP4", "nvfp4"),
        ("FP8 channels", "fp8"),
        ("Qwen3-VL FP8", "fp8"),
        ("FP8 tensors", "fp8"),
        ("biases", "plain"),
    ],
)
def test_trained_arrays_are_rounded_to_the_form(cpu, rng, tmp_path, name, form):
    written(rng, tmp_path, name)
    experts, fields = trained(rng), ["w_in", "w_out"]
    experts.w_in[1], experts.w_in[2, :, WIDTH:] = 0, 3 * experts.w_in[2, :, WIDTH:]
    if FAMILIES[name].biases:
        biases = {"b_in": normal(rng, 2 * WIDTH), "b_out": normal(rng, HIDDEN)}
        experts, fields = dataclasses.replace(experts, **biases), [*fields, *biases]
    write_folder(tmp_path, FAMILIES[name].config, export_experts(experts, tmp_path, LAYER))
    again = load_experts(tmp_path, LAYER)
    for field in fields:
        assert_within(value_of(getattr(again, field)), getattr(experts, field), ERRORS[form], field)
    assert_equal(value_of(again.w_in)[1], 0)


def test_gate_and_up_get_one_global_scale(rng, tmp_path):
    written(rng, tmp_path, "ModelOpt NVFP4")
    experts = trained(rng)
    tensors = export_experts(experts, tmp_path, LAYER)
    gate, up = (tensors[f"{BLOCK}3.{half}_proj.weight_scale_2"] for half in ("gate", "up"))
    assert gate == up == pytest.approx(np.abs(experts.w_in[3]).max() / (6 * 448))


def test_float_scales_that_are_powers_of_two_stay_so(rng, tmp_path):
    tensors, _ = draw_layer(rng, FAMILIES["DeepSeek-V3"])
    scales = [name for name in tensors if name.endswith("scale_inv")]
    tensors |= {name: tensors[name].astype(E8M0).astype(F32) for name in scales}
    write_folder(tmp_path, FAMILIES["DeepSeek-V3"].config, tensors)
    tensors = export_experts(trained(rng), tmp_path, LAYER)
    assert_equal([(np.log2(tensors[name]) % 1).max() for name in scales], 0)


def test_quantized_weights_keep_their_bits_in_another_layout(cpu, rng, tmp_path):
    """The scales range from the smallest E8M0 to its NaN."""
    written(rng, tmp_path, "gpt-oss")

    def draw(n, k):
        data = rng.uniform(-6, 6, (EXPERTS, n, k)).astype(E2M1)
        return data, rng.integers(0, 256, (EXPERTS, n, k // 32), np.uint8)

    (data, scale), down = draw(2 * WIDTH, HIDDEN), draw(HIDDEN, WIDTH)
    weights = (Quantized(d, s.view(E8M0), block=(1, 32)).mT for d, s in ((data, scale), down))
    tensors = export_experts(Experts(*weights), tmp_path, LAYER)
    blocks, scales = (tensors[f"{BLOCK}gate_up_proj_{field}"] for field in ("blocks", "scales"))
    assert_equal(scales[:, 1::2], scale[:, WIDTH:])
    assert_equal(unpacked(blocks[5, 0::2].reshape(WIDTH, -1)), data[5, :WIDTH])


@pytest.mark.parametrize("name", ["Granite", "Qwen3-VL"])
def test_adapters_are_merged_into_an_unquantized_form(cpu, rng, tmp_path, name):
    written(rng, tmp_path, name)
    data, scale = rng.normal(0, 9, (EXPERTS, WIDTH, HIDDEN)).astype(E4M3), normal(rng) / 9
    gate, up = Quantized(data, group_scale=scale).mT, normal(rng, HIDDEN, WIDTH)
    down = Quantized(data, group_scale=scale)  # which is stored the other way round
    a, b = normal(rng, HIDDEN, 3), 9 * normal(rng, 3, WIDTH)
    tensors = export_experts(Experts((LoRA(gate, a, b), up), down), tmp_path, LAYER)
    w_in, w_out = (tensors[key] for key in sorted(tensors, key=lambda key: "down" in key))
    if name == "Granite":
        w_in, w_out = w_in.mT, w_out.mT
    value = data.astype(F64) * scale[:, None, None]
    assert w_in.dtype == BF16
    assert_within(w_in, np.concatenate([value.mT + a @ b, up], axis=2), ERRORS["plain"])
    assert_within(w_out, value, ERRORS["plain"])


def test_flat_stacks_come_back_flat(cpu, rng, tmp_path):
    names = [f"transformer.blocks.{LAYER}.ffn.experts.mlp.{name}" for name in ("w1", "v1", "w2")]
    tensors = {name: rng.standard_normal((3 * 4, 8), F32) for name in names}
    write_folder(tmp_path, {"model_type": "dbrx", "ffn_config": {"moe_num_experts": 3}}, tensors)
    assert_same_files(export_experts(load_experts(tmp_path, LAYER), tmp_path, LAYER), tensors)


def test_blocks_that_the_edge_cuts(cpu, rng, tmp_path):
    shapes = {"gate": (130, 200), "up": (130, 200), "down": (200, 130)}
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{BLOCK}0.{name}_proj.weight"] = rng.normal(0, 64, shape).astype(E4M3)
        tensors[f"{BLOCK}0.{name}_proj.weight_scale_inv"] = rng.random((2, 2), F32)
    write_folder(tmp_path, QWEN | {"num_experts": 1}, tensors)
    experts = load_experts(tmp_path, LAYER)
    assert_same_files(export_experts(experts, tmp_path, LAYER), tensors)
    plain = Experts(value_of(experts.w_in), value_of(experts.w_out))
    write_folder(tmp_path, QWEN | {"num_experts": 1}, export_experts(plain, tmp_path, LAYER))
    assert_within(value_of(load_experts(tmp_path, LAYER).w_in), plain.w_in, ERRORS["fp8"])


def adapted(experts):
    a, b = np.ones((EXPERTS, WIDTH, 1), F32), np.ones((EXPERTS, 1, HIDDEN), F32)
    return dataclasses.replace(experts, w_out=LoRA(experts.w_out, a, b))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("Kimi", adapted, "INT4, whose rounding would erase them.*save_adapters"),
        ("Kimi", lambda e: jax.tree.map(lambda w: w * np.nan, e), "expert 0 .* not finite"),
        ("Mixtral", lambda e: jax.tree.map(lambda w: w * 1e7, e), "overflow the F16"),
        ("Granite", lambda e: jax.tree.map(lambda w: w[1:], e), r"w_in must have shape \(12, "),
        ("Granite", lambda e: dataclasses.replace(e, b_out=e.w_out[:, 0]), "b_out=None"),
        ("biases", lambda e: dataclasses.replace(e, b_in=e.w_in[:, 0, :1]), "b_in must have"),
    ],
)
def test_what_the_folder_cannot_hold_is_refused(rng, tmp_path, name, change, message):
    written(rng, tmp_path, name)
    with pytest.raises(ValueError, match=message):
        export_experts(change(trained(rng)), tmp_path, LAYER)
