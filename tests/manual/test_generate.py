"""`examples/generate.py` and `finetune.py`, on models like Granite with random weights."""

import dataclasses
import json
import re

import jax
import numpy as np
import oracle
import pytest
import routers
import safetensors.numpy
from checks import assert_within
from oracle import BF16, F32, F64
from tokenizers import Tokenizer, decoders, models

CONFIG = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1500000.0,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "eos_token_id": 257,
}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_local_experts",
    "num_experts_per_tok",
    "vocab_size",
)
TINY, REAL = (32, 16, 2, 4, 2, 4, 2, 259), (1024, 512, 24, 16, 8, 32, 8, 49155)


def write_model(rng, folder, sizes):
    """Returns the tensors. Its tokens are characters, and Granite's three markers."""
    hidden, width, layers, heads, shared_heads, experts, _, vocabulary = sizes
    kv = hidden // heads * shared_heads
    shapes = {
        **{f"self_attn.{name}_proj": (kv if name in "kv" else hidden, hidden) for name in "qkvo"},
        "block_sparse_moe.router.layer": (experts, hidden),
        "block_sparse_moe.input_linear": (experts, 2 * width, hidden),
        "block_sparse_moe.output_linear": (experts, hidden, width),
    }
    drawn = {
        name: (4 * rng.standard_normal(s, F32) / s[-1] ** 0.5).astype(BF16)
        for name, s in shapes.items()
    }
    tensors = {
        "embed_tokens": 0.1 * rng.standard_normal((vocabulary, hidden), F32),
        "norm": rng.normal(1, 0.3, hidden),
    }
    for layer in range(layers):
        norms = {
            f"{name}_layernorm": rng.normal(1, 0.3, hidden) for name in ("input", "post_attention")
        }
        tensors |= {f"layers.{layer}.{name}": array for name, array in (drawn | norms).items()}
    tensors = {name: array.astype(BF16, copy=False) for name, array in tensors.items()}
    named = {f"model.{name}.weight": array for name, array in tensors.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | dict(zip(SIZES, sizes, strict=True))))
    tokenizer = Tokenizer(models.BPE({chr(i): i for i in range(vocabulary - 3)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<|start_of_role|>", "<|end_of_text|>", "<|end_of_role|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tensors


def reference_logits(tensors, tokens):
    weights, count = {name: array.astype(F64) for name, array in tensors.items()}, len(tokens)
    _, _, layers, heads, shared_heads, _, k, _ = TINY

    def normed(x, name):
        return x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-6) * weights[name]

    def turned(rows):
        """Each head as complex numbers, turned by their position."""
        real, imaginary = np.split(rows.reshape(count, -1, 8), 2, axis=2)
        angles = np.outer(range(count), CONFIG["rope_theta"] ** (-np.arange(4) / 4))
        return (real + 1j * imaginary) * np.exp(1j * angles)[:, None]

    x = 12 * weights["embed_tokens"][tokens]
    for at in (f"layers.{layer}." for layer in range(layers)):
        q, key, v = (
            normed(x, f"{at}input_layernorm") @ weights[f"{at}self_attn.{n}_proj"].T for n in "qkv"
        )
        key, v = (
            a.repeat(heads // shared_heads, axis=1) for a in (turned(key), v.reshape(count, -1, 8))
        )
        odds = np.tril(np.exp(np.einsum("thd,shd->hts", turned(q), key.conj()).real / 64))
        mixed = np.einsum("hts,shd->thd", odds / odds.sum(axis=2, keepdims=True), v)
        x = x + 0.22 * mixed.reshape(count, -1) @ weights[f"{at}self_attn.o_proj"].T
        h, moe = normed(x, f"{at}post_attention_layernorm"), f"{at}block_sparse_moe."
        chosen = [
            routers.choose_then_softmax(row, None, k) for row in h @ weights[f"{moe}router.layer"].T
        ]
        ids, gates = (
            np.array([list(c) for c in chosen]),
            np.array([list(c.values()) for c in chosen]),
        )
        x = (
            x
            + 0.22
            * oracle.layer(
                h, ids, gates, *(weights[f"{moe}{n}put_linear"].mT for n in ("in", "out"))
            )[0]
        )
    return normed(x, "norm") @ weights.get("lm_head", weights["embed_tokens"]).T / 6


def test_the_cache_gives_the_logits_of_the_whole_text(platform, example, rng, tmp_path):
    granite, tensors, tokens = (
        example("granite"),
        write_model(rng, tmp_path, TINY),
        rng.integers(0, 256, 12),
    )
    model = granite.load(tmp_path, None)
    cache = granite.empty_cache(model, 16, F32)
    with jax.default_matmul_precision("highest"):
        logits = [granite.forward(model, tokens[at : at + 4], at, cache) for at in (0, 4, 8)]
    assert_within(np.concatenate(logits), reference_logits(tensors, tokens), 1e-3)


def test_each_token_is_the_likeliest_after_those_before(
    platform, example, rng, tmp_path, monkeypatch
):
    monkeypatch.setitem(example("generate").STEPS_PER_CALL, "cpu", 3)
    tensors, prompt = write_model(rng, tmp_path, TINY), [5, 6, 7]
    tensors["lm_head"] = rng.permutation(tensors["embed_tokens"])  # or one token would repeat
    safetensors.numpy.save_file(
        {"lm_head.weight": tensors["lm_head"]}, tmp_path / "head.safetensors"
    )
    model, generate = example("granite").load(tmp_path, None), example("generate").generate
    tokens = list(generate(model, prompt, 9))
    logits = reference_logits(tensors, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    # The example computes in bfloat16, so it may take the second of two that are nearly equal.
    assert_within(logits[range(9), tokens], logits.max(axis=1), 2e-2)
    assert len(set(tokens)) > 3

    stopping = model._replace(config=dataclasses.replace(model.config, eos_token_id=tokens[0]))
    assert list(generate(stopping, prompt, 1)) == []


def test_a_temperature_samples_from_the_softmax(cpu, example):
    def sample(position):
        logits = np.log([[1, 1, 1], [1, 4, 25]], dtype=F32)
        return example("generate").sample(logits, position, jax.random.key(0), 2.0)[0]

    shares = np.bincount(cpu.run(jax.vmap(sample), np.arange(4000, dtype=np.int32))) / 4000
    assert shares == pytest.approx(np.array([1, 2, 5]) / 8, abs=0.03)


@pytest.mark.parametrize(("flags", "recipe"), [([], None), (["--fp8-tokens"], "blockwise")])
def test_four_bit_weights_take_fp8_tokens_on_request(
    cpu, example, rng, tmp_path, monkeypatch, flags, recipe
):
    write_model(rng, tmp_path, TINY)
    program, served = example("generate"), []
    monkeypatch.setattr(program, "generate", lambda model, *_: served.extend(model.blocks) or [])
    program.main(["--model", str(tmp_path), "--recipe", "mxfp4", *flags])
    forms = {(block.experts.w_out.data.dtype, block.experts.recipe) for block in served}
    assert forms == {(oracle.E2M1, recipe)}


def test_a_marker_in_the_prompt_stays_text(cpu, example, rng, tmp_path):
    write_model(rng, tmp_path, TINY)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).compile()
    tokens = example("generate").encode(tokenizer, "é <|end_of_text|>", chat=True)
    assert [token for token in tokens if token > 255] == [256, 258, 257, 256, 258]
    assert "é <|end_of_text|>" in tokenizer.decode(tokens, skip_special_tokens=True)


def test_it_streams_text_and_reports_its_speed(platform, example, rng, tmp_path, capsys):
    """A GPU takes the real model's sizes."""
    write_model(rng, tmp_path, REAL if platform.on_gpu else TINY)
    with platform.launching("product"):
        example("generate").main(["Hello", "--model", str(tmp_path), "--tokens", "24"])
    report = capsys.readouterr().err
    assert "Loading: 100%" in report and re.search(r"24 tokens, [\d.]+ tokens per second", report)


def test_a_folder_of_another_model_is_explained(cpu, example, rng, tmp_path):
    write_model(rng, tmp_path, TINY)
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    with pytest.raises(SystemExit, match="'mixtral', not 'granitemoe'"):
        example("generate").main(["--model", str(tmp_path)])


def test_tuned_adapters_lower_the_loss_and_are_served(
    platform, example, rng, tmp_path, capsys, monkeypatch
):
    tensors, output = write_model(rng, tmp_path, TINY), tmp_path / "adapters"
    (tmp_path / "text").write_text("café au lait\r\n" * 12, "utf-8-sig", newline="")
    model = ["--model", str(tmp_path), "--recipe", "none"]
    sizes = ["--steps=30", "--batch=2", "--length=12", "--rank=2", "--learning-rate=0.03"]
    example("finetune").main([*model, *sizes, f"--text={tmp_path}/text", f"--output={output}"])
    report = capsys.readouterr()
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", report.out))
    assert "Tuning: 100%" in report.err and after < before - 0.05

    def held_out_loss(tensors):
        window = list(map(ord, "café au lait\n"))
        logits = reference_logits(tensors, window[:-1])
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[range(12), window[1:]])

    program, served = example("generate"), []
    monkeypatch.setattr(program, "generate", lambda model, *_: served.extend(model.blocks) or [])
    program.main([*model, "--adapters", str(output)])
    assert before == pytest.approx(held_out_loss(tensors), abs=0.01)
    for layer, block in enumerate(served):
        for name, weight in (("input", block.experts.w_in), ("output", block.experts.w_out)):
            key = f"layers.{layer}.block_sparse_moe.{name}_linear"
            tensors[key] = tensors[key] + (np.asarray(weight.a, F64) @ np.asarray(weight.b, F64)).mT
    assert after == pytest.approx(held_out_loss(tensors), abs=0.01)

    saved = safetensors.numpy.load_file(output / "adapter_model.safetensors")
    saved["base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"] = np.ones((2, 32), F32)
    safetensors.numpy.save_file(saved, output / "adapter_model.safetensors")
    with pytest.raises(SystemExit, match=r"q_proj.* adapts no expert"):
        program.main([*model, "--adapters", str(output)])


@pytest.mark.parametrize(
    ("text", "words"), [(b"short", "has 5 tokens, but needs"), (b"caf\xe9", "Give its --encoding")]
)
def test_a_text_that_cannot_be_tuned_on_is_explained(cpu, example, rng, tmp_path, text, words):
    write_model(rng, tmp_path, TINY)
    (tmp_path / "text").write_bytes(text)
    paths = [f"--model={tmp_path}", f"--text={tmp_path}/text", f"--output={tmp_path}/adapters"]
    with pytest.raises(SystemExit, match=words):
        example("finetune").main([*paths, "--recipe=none"])
