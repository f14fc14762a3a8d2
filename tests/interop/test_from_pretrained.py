"""`MoE.from_pretrained` on small folders. `test_transformers.py` checks each family's row."""

import json

import inputs
import jax
import numpy as np
import oracle
import pytest
import safetensors.numpy
from checks import assert_within
from model_folders import EXPERTS, FAMILIES, HIDDEN, LAYER, WIDTH, draw_layer
from oracle import BF16, F32, F64
from routers import within_two_of_four_groups
from sharded import make_mesh

from jax_sgmm import Parallel

nnx = pytest.importorskip("flax.nnx")

from jax_sgmm.nnx import MoE  # noqa: E402

BLOCK, FP8 = f"model.layers.{LAYER}.mlp.", FAMILIES["DeepSeek-V3"]
CONFIG = FP8.config | {
    "model_type": "deepseek_v3",
    "moe_intermediate_size": WIDTH,
    "num_experts_per_tok": 4,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
}
BIAS = "gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def block():
    """The tensors of a DeepSeek-V3 block in FP8, some tokens, and its result for them."""
    rng = np.random.default_rng(0)
    tensors, routed = draw_layer(rng, FP8)
    shapes = {"gate": (2 * WIDTH, HIDDEN), "up": (2 * WIDTH, HIDDEN), "down": (HIDDEN, 2 * WIDTH)}
    values = []
    for name, shape in shapes.items():
        fields, value = FP8.form(rng, *shape)
        tensors |= {f"{BLOCK}shared_experts.{name}_proj.{f}": a for f, a in fields.items()}
        values.append(value.T[None])
    router = inputs.normal(rng, (EXPERTS, HIDDEN), BF16, scale=0.1)
    bias, x = inputs.normal(rng, (EXPERTS,), scale=0.3), inputs.normal(rng, (6, HIDDEN))
    tensors |= {f"{BLOCK}gate.weight": router, BLOCK + BIAS: bias}
    chosen = [within_two_of_four_groups(row, bias, 4) for row in x @ router.astype(F64).T]
    ids, gates = np.array([list(c) for c in chosen]), np.array([list(c.values()) for c in chosen])
    shared = {"w_in": np.concatenate(values[:2], axis=-1), "w_out": values[2]}
    of_shared, _ = oracle.mlp(x, spans=[slice(0, len(x))], **shared)
    return tensors, x, oracle.layer(x, ids, gates, **routed)[0] + of_shared


def write(folder, tensors, **changes):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def result_with_unquantized_tokens(module, x):
    for stack in filter(None, (module.experts, module.shared)):
        assert stack.recipe == "blockwise"
        stack.recipe = None
    with jax.default_matmul_precision("highest"):
        return np.asarray(nnx.jit(MoE.__call__)(module, x)[0])


def test_a_block_in_fp8(platform, block, tmp_path):
    tensors, x, expected = block
    module = MoE.from_pretrained(write(tmp_path, tensors), LAYER)
    assert list(nnx.state(module, nnx.Param)) == ["router"] and len(module.shared_slices) == 2
    assert_within(result_with_unquantized_tokens(module, x), expected, 1e-3)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_each_device_gets_its_own_experts_from_the_files(cpu, block, tmp_path, monkeypatch, kind):
    (tensors, x, expected), stack, largest = block, np.stack, []
    monkeypatch.setattr(np, "stack", lambda parts: largest.append(len(parts)) or stack(parts))
    with jax.set_mesh(make_mesh(kind, e=4)):
        parallel = Parallel(experts="e")
        module = MoE.from_pretrained(write(tmp_path, tensors), LAYER, parallel=parallel)
        monkeypatch.undo()
        assert max(largest) == EXPERTS // 4
        assert module.experts.w_out.get_value().data.sharding.spec[0] == "e"
        assert_within(result_with_unquantized_tokens(module, x), expected, 1e-3)


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"model_type": None, "scoring_func": "sigmoid"}, {}, (4, "sigmoid", None, 1.0, 4)),
        ({"norm_topk_prob": None, "n_group": 2}, {}, (4, "sigmoid", False, 2.5, None)),
        ({"scoring_func": "tanh"}, {"scoring": "softmax", "k": 2}, (2, "softmax", True, 2.5, 4)),
    ],
)
def test_the_routing_options(cpu, block, tmp_path, changes, options, expected):
    moe = MoE.from_pretrained(write(tmp_path, block[0], **changes), LAYER, **options)
    assert (moe.k, moe.scoring, moe.normalize, moe.scale, moe.groups) == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "new_moe"}, "no known model_type.*load_experts"),
        ({"model_type": "phimoe"}, "SparseMixer.*load_experts"),
        ({"model_type": "mixtral"}, f"no use for .*{BIAS}.*load_experts"),
        ({"model_type": "axk2", "num_experts_per_tok": 6}, "outside the best groups"),
        ({"scoring_func": "softmax"}, "otherwise takes 'sigmoid'.*scoring="),
        ({"route_scale": 3}, "otherwise takes 2.5.*scale="),
        ({"topk_method": "greedy"}, "topk_method.*load_experts"),
        ({"moe_router_logit_softcapping": 30}, "softcapping.*load_experts"),
        ({"num_experts_per_tok": None}, "k="),
        ({"norm_topk_prob": "false"}, "true or false"),
        ({"n_shared_experts": 1}, "width of 256, but config.json calls for 128"),
        ({"n_shared_experts": 0}, "calls for no shared expert"),
    ],
)
def test_a_config_that_is_refused(cpu, block, tmp_path, changes, words):
    with pytest.raises(ValueError, match=words):
        MoE.from_pretrained(write(tmp_path, block[0], **changes), LAYER)


@pytest.mark.parametrize(
    ("without", "further", "words"),
    [
        (BIAS, {}, f"lack {BLOCK}{BIAS}"),
        ("shared_experts", {}, "lack the shared expert"),
        ("shared_experts.up_proj", {}, "no up projection"),
        ("none", {"gate.tid2eid": (9, 4)}, "no use for.*tid2eid.*load_experts"),
        ("none", {"shared_expert_gate.weight": (1, HIDDEN)}, "no use for.*shared_expert_gate"),
        ("none", {"shared_experts.norm.weight": (HIDDEN,)}, "norm.weight would change"),
        ("none", {"gate.weight": (HIDDEN, EXPERTS)}, r"call for unquantized floats \[12, 256\]"),
    ],
)
def test_tensors_that_are_refused(cpu, block, tmp_path, without, further, words):
    tensors = {name: a for name, a in block[0].items() if not name.startswith(BLOCK + without)}
    tensors |= {BLOCK + name: np.ones(shape, F32) for name, shape in further.items()}
    with pytest.raises(ValueError, match=words):
        MoE.from_pretrained(write(tmp_path, tensors), LAYER)


def test_an_option_cannot_drop_a_weight(cpu, block, tmp_path):
    with pytest.raises(ValueError, match="score_bias is False, but the model has one"):
        MoE.from_pretrained(write(tmp_path, block[0]), LAYER, score_bias=False)
