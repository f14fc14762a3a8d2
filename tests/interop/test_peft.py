"""Each row of the table of modules against transformers and PEFT, in both directions.

As in `test_transformers.py`, only one layer's block of a model has values.
"""

import re

import numpy as np
import pytest
import test_transformers
from checks import assert_within
from test_adapters import adapted, assert_updates, updates, weights
from test_transformers import build, fill, first_experts

from jax_sgmm.interop import load_adapters, load_experts, save_adapters
from jax_sgmm.interop.adapters.modules import MODULES
from jax_sgmm.interop.loading.families import FAMILIES

transformers = test_transformers.transformers

QUICK = ("gpt_oss", "granitemoe", "llama4_text", "mixtral", "nemotron_h")
SAVED = [
    name
    for name, module in MODULES.items()
    if module and not module.lost_by_peft and not FAMILIES[name].refusal
]


def values(experts):
    *inner, down = (np.asarray(weight, np.float64) for weight in weights(experts))
    return np.concatenate(inner, axis=2), down


@pytest.mark.parametrize("model_type", SAVED)
def test_peft_merges_the_saved_adapters(
    cpu, request, stress, rng, tmp_path, monkeypatch, model_type
):
    if not stress and model_type not in QUICK:
        pytest.skip("runs with --stress")
    model = build(request.getfixturevalue("transformers"), model_type)
    peft = pytest.importorskip("peft", minversion="0.19.1")
    monkeypatch.setattr(type(model.config), "validate", lambda config: None, raising=False)
    path = first_experts(model).removesuffix(".experts")
    layer, block = int(re.search(r"\.(\d+)(\.|$)", path)[1]), model.get_submodule(path)
    fill(rng, block)

    def saved(name):
        model.save_pretrained(tmp_path / name, state_dict=block.state_dict(prefix=f"{path}."))
        return load_experts(tmp_path / name, layer)

    plain = saved("base")
    experts = adapted(rng, plain, (1, 2, 3))
    save_adapters(tmp_path / "ours", {layer: experts}, base=tmp_path / "base")
    wrapped = peft.PeftModel.from_pretrained(model, tmp_path / "ours")
    wrapped.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    stated = model_type if model_type == "openai_privacy_filter" else None
    again = load_adapters(plain, tmp_path / "theirs", layer, model_type=stated)
    assert_updates(again, updates(experts))

    wrapped.merge_and_unload()
    for merged, base, update in zip(
        values(saved("merged")), values(plain), updates(experts), strict=True
    ):
        assert_within(merged, base + update, 1e-6)
