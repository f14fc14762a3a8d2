"""What each kind of call launches on each GPU. `launches.txt` has the table.

After a change that is meant to launch something else, run this file with `--write-launches`, and
read the table's diff.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from adapters import adapted
from jax import ShapeDtypeStruct
from launches import launches
from oracle import BF16, F16, F32

from jax_sgmm import (
    Recipe,
    grouped_dense,
    moe_layer,
    moe_mlp,
    quantize,
    quantize_weights,
    ragged_dot,
)
from jax_sgmm._src.backends.cuda import ffi

pytestmark = [
    pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension"),
    pytest.mark.filterwarnings("ignore::jax_sgmm.SlowPathWarning"),
    pytest.mark.xdist_group("launches"),
]

TABLE = Path(__file__).with_name("launches.txt")
EXPERTS, CHOICES, HIDDEN = 8, 4, 1024


def layer(function=moe_layer, tokens=1024, width=768, dtype=BF16, wanted=None, **options):
    """A call and its arguments. `wanted` names the gradients, which by default are all."""
    stored, halves, biases = (options.pop(name, None) for name in ("stored", "halves", "biases"))
    transposed, batch = options.get("transposed"), options.pop("batch", ())

    def weight(k, n):
        plain = ShapeDtypeStruct((EXPERTS, n, k) if transposed else (EXPERTS, k, n), dtype)
        return jax.eval_shape(lambda w: quantize(w, stored, axis=1), plain) if stored else plain

    arrays = {
        "x": ShapeDtypeStruct((*batch, tokens, HIDDEN), dtype),
        "w_in": (weight(HIDDEN, width),) * 2 if halves else weight(HIDDEN, 2 * width),
        "w_out": weight(width, HIDDEN),
    }
    if biases:
        arrays["b_in"] = ShapeDtypeStruct((EXPERTS, 2 * width), dtype)
        arrays["b_out"] = ShapeDtypeStruct((EXPERTS, HIDDEN), dtype)
    if rank := options.pop("rank", None):
        for side, count, k, n in (
            ("in", 1 + bool(halves), HIDDEN, 2 * width),
            ("out", 1, width, HIDDEN),
        ):
            for factor, shape in (("a", (EXPERTS, k, rank)), ("b", (EXPERTS, rank, n // count))):
                array = ShapeDtypeStruct(shape, F32)
                arrays[f"lora_{factor}_{side}"] = (array,) * 2 if count == 2 else array
    fixed = {"group_sizes": ShapeDtypeStruct((EXPERTS,), jnp.int32)}
    if function is moe_layer:
        arrays["gates"] = ShapeDtypeStruct((tokens, CHOICES), F32)
        fixed = {"expert_ids": ShapeDtypeStruct((tokens, CHOICES), jnp.int32)}
    if options.pop("quantized_once", None):
        pairs = (jax.eval_shape(quantize_weights, arrays[name]) for name in ("w_in", "w_out"))
        fixed["w_quantized"] = tuple(pairs)
    trained = {name: arrays.pop(name) for name in (list(arrays) if wanted is None else wanted)}

    def call(trained, others):
        given = trained | others | options
        x = given.pop("x")
        run = adapted(function)
        return jax.vmap(lambda x: run(x=x, **given))(x) if batch else run(x=x, **given)

    def step(trained, others):
        y, backward = jax.vjp(lambda trained: call(trained, others), trained)
        return y, backward(y)

    return step if trained else call, trained, arrays | fixed


def dense(x, w_in, w_out, group_sizes, **options):
    return grouped_dense(x, w_in, group_sizes, activation="swiglu", **options)


def product(x, w_in, w_out, group_sizes, **options):
    return ragged_dot(x, w_in, group_sizes, **options)


def swiglu(rows):
    gate, up = jnp.split(rows, 2, axis=1)
    return jax.nn.silu(gate) * up


SERVE, TUNE = {"wanted": ()}, {"wanted": ("x", "gates")}
LORA = {"rank": 16, "wanted": ("x", "gates", "lora_a_in", "lora_b_in", "lora_a_out", "lora_b_out")}
CALLS = {
    "train": {},
    "train, narrow experts": {"width": 256},
    "train, (gate, up)": {"halves": True},
    "train, (gate, up) transposed": {"halves": True, "transposed": True},
    "train, w_quantized": {"quantized_once": True},
    "train, biases": {"biases": True},
    "train, float16": {"dtype": F16},
    "train, w_out alone": {"wanted": ("w_out",)},
    "train, recipe None": {"recipe": None, "halves": True},
    "train, rowwise": {"recipe": "rowwise"},
    "train, mxfp8": {"recipe": "mxfp8"},
    "train, 16-bit gradients": {"recipe": Recipe("blockwise", dgrad=None, wgrad=None)},
    "train, a function": {"activation": swiglu},
    "train, vmap": {"batch": (3,)},
    "train, vmap, tensorwise": {"batch": (3,), "recipe": "tensorwise"},
    "train moe_mlp": {"function": moe_mlp},
    "train moe_mlp, (gate, up)": {"function": moe_mlp, "halves": True, "width": 256},
    "train grouped_dense": {"function": dense},
    "train ragged_dot": {"function": product},
    "tune, frozen blockwise": TUNE | {"stored": "blockwise"},
    "tune, frozen mxfp4": TUNE | {"stored": "mxfp4"},
    "tune, LoRA on blockwise": LORA | {"stored": "blockwise"},
    "tune, LoRA on mxfp4, (gate, up)": LORA | {"stored": "mxfp4", "halves": True},
    "tune, LoRA of rank 3, recipe None": LORA | {"rank": 3, "recipe": None},
    "prefill, blockwise": SERVE | {"stored": "blockwise", "halves": True},
    "prefill, mxfp4": SERVE | {"stored": "mxfp4", "recipe": None},
    "prefill, mxfp4, FP8 tokens": SERVE | {"stored": "mxfp4", "halves": True, "width": 736},
    "decode, blockwise": SERVE | {"stored": "blockwise", "tokens": 4},
    "decode, blockwise, 16 rows an expert": SERVE | {"stored": "blockwise", "tokens": 32},
    "decode, mxfp4, 16 rows an expert": SERVE | {"stored": "mxfp4", "recipe": None, "tokens": 32},
    "decode, mxfp4, FP8 tokens": SERVE | {"stored": "mxfp4", "tokens": 32},
    "decode, LoRA on blockwise": SERVE | {"stored": "blockwise", "tokens": 4, "rank": 16},
    "decode moe_mlp, recipe None": SERVE | {"function": moe_mlp, "tokens": 4, "recipe": None},
}


def read_table():
    sections = (section.splitlines() for section in TABLE.read_text().split("\n\n"))
    return {heading: [line.strip() for line in lines] for heading, *lines in sections}


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.parametrize("name", CALLS)
def test_the_launches(request, name, capability):
    heading, found = f"{name} on {capability / 10}", launches(capability, *layer(**CALLS[name]))
    if request.config.getoption("--write-launches"):
        table = read_table() | {heading: found}
        sections = ("\n  ".join([heading, *lines]) for heading, lines in table.items())
        TABLE.write_text("\n\n".join(sections) + "\n")
    assert found == read_table()[heading]
