"""The porting page's code for MaxText, run on a stand-in for the parts of `RoutedMoE` it uses."""

import re
from types import SimpleNamespace

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from programs import ROOT

from jax_sgmm import ClampedSwiGLU

EXPERTS, HIDDEN, WIDTH, LENGTH, CHOICES = 4, 32, 16, 8, 2
RULES = {
    "activation_batch": ("fsdp", "expert"),
    "activation_norm_length": None,
    "exp": "expert",
    "embed_moe": "fsdp",
    "mlp_moe": "tensor",
    None: None,
}


@pytest.fixture(scope="module")
def page():
    """What the section on MaxText defines. Its recipe is taken out, for a close comparison."""
    text = (ROOT / "docs/porting.md").read_text(encoding="utf-8")
    section = text.split("\n## From MaxText")[1].split("\n## ")[0]
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
    names = {"jax": jax, "jnp": jnp}  # MaxText's moe.py imports these two.
    exec(code.replace('recipe="blockwise"', "recipe=None"), names)
    return SimpleNamespace(**names)


def config_of(block, activation, limit=-1.0):
    return SimpleNamespace(
        decoder_block=SimpleNamespace(value=block),
        mlp_activations=[activation, "linear"],
        mlp_activations_limit=limit,
        mlp_bias=True,
        load_balance_loss_weight=0.0,
        routed_bias_update_rate=0.5,
    )


def routed_moe():
    devices = np.reshape(jax.devices("cpu"), (2, 2, 2))
    return SimpleNamespace(
        config=config_of("mixtral", "silu"),
        mesh=Mesh(devices, ("fsdp", "tensor", "expert")),
        num_experts=EXPERTS,
        rngs=None,
        get_topk=lambda logits, *_: jax.lax.top_k(logits, CHOICES),
        should_update_load_balance=lambda: True,
        _logical_to_mesh_axes=lambda names: P(*(RULES[name] for name in names)),
    )


def arguments(rng, batch):
    """The arguments of `sparse_matmul` after `self`."""

    def normal(*shape):
        return rng.normal(0, 0.5, shape).astype(np.float32)

    x, logits = normal(batch, LENGTH, HIDDEN), normal(batch, LENGTH, EXPERTS)
    weights = *normal(2, EXPERTS, HIDDEN, WIDTH), normal(EXPERTS, WIDTH, HIDDEN)
    biases = *normal(2, EXPERTS, WIDTH), normal(EXPERTS, HIDDEN)
    return x, logits, None, *weights, *biases


@pytest.mark.parametrize("batch", [1, 4])
def test_sparse_matmul_equals_the_oracle(page, rng, batch):
    x, logits, _, w0, w1, wo, b0, b1, bo = args = arguments(rng, batch)
    moe = routed_moe()
    with jax.set_mesh(moe.mesh):
        y, _, bias_updates = jax.jit(lambda *args: page.sparse_matmul(moe, *args))(*args)

    x, logits = x.reshape(-1, HIDDEN), logits.reshape(-1, EXPERTS)
    ids = np.argsort(-logits)[:, :CHOICES]
    gates = np.take_along_axis(logits, ids, axis=1)
    w_in, b_in = np.concatenate([w0, w1], axis=-1), np.concatenate([b0, b1], axis=-1)
    expected, _ = oracle.layer(x, ids, gates, w_in, wo, b_in=b_in, b_out=bo)
    np.testing.assert_allclose(np.reshape(y, x.shape), expected, atol=1e-4)

    counts = np.bincount(ids.ravel(), minlength=EXPERTS)
    np.testing.assert_array_equal(bias_updates, 0.5 * np.sign(ids.size / EXPERTS - counts))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (config_of("deepseek", "silu"), "swiglu"),
        (config_of("gemma4", "gelu"), "geglu"),
        (config_of("gpt_oss", "sigmoid", 7.0), ClampedSwiGLU(7, alpha=1.702, offset=1)),
        (config_of("deepseek4", "silu", 10.0), ClampedSwiGLU(10, alpha=1, offset=0)),
    ],
)
def test_each_family_gets_its_activation(page, config, expected):
    assert page.activation_of(config) == expected


@pytest.mark.parametrize("config", [config_of("llama4", "silu"), config_of("mixtral", "relu")])
def test_other_families_are_refused(page, config):
    with pytest.raises(ValueError, match="is not ported"):
        page.activation_of(config)


def count(primitive, jaxpr):
    here = sum(equation.primitive.name == primitive for equation in jaxpr.eqns)
    return here + sum(count(primitive, inner) for inner in jax.extend.core.subjaxprs(jaxpr))


def test_the_names_keep_remat_from_repeating_gemms(page, rng):
    moe, args = routed_moe(), arguments(rng, batch=4)

    def loss(args):
        return page.sparse_matmul(moe, *args)[0].sum()

    def gemms(loss):
        with jax.set_mesh(moe.mesh):
            return count("jax_sgmm_product", jax.make_jaxpr(jax.grad(loss))(args).jaxpr)

    def keeping(*names):
        return jax.checkpoint(loss, policy=jax.checkpoint_policies.save_only_these_names(*names))

    assert gemms(loss) == gemms(keeping("mlpwo", *page.MOE_NAMES)) == gemms(keeping("mlpwo")) - 2
