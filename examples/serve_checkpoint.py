"""Serve one layer's experts straight from a quantized safetensors checkpoint.

python examples/serve_checkpoint.py fp8 model-00001-of-00007.safetensors --layer 0
python examples/serve_checkpoint.py mxfp4                     # a small random checkpoint

Families: fp8 (DeepSeek-V3, Qwen3 FP8), mxfp4 (gpt-oss) and nvfp4 (ModelOpt). Name every file that
holds a part of the layer.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import jax_sgmm
from jax_sgmm import Quantized, interop

Tensors = dict[str, np.ndarray]

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
DTYPES = {
    "U8": np.uint8,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
}


class Experts(NamedTuple):
    """The weights of one layer on the device, in the layout that the kernels read."""

    w_in: tuple[Quantized, Quantized]
    w_out: Quantized
    b_in: Any = None
    b_out: Any = None


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}.mlp.experts."


def read_layer(paths: list[Path], layer: int) -> Tensors:
    """One layer's expert tensors. They are read as bytes, since `safe_open` cannot give FP8."""
    prefix, tensors = layer_prefix(layer), {}
    for path in paths:
        for name, stored in safetensors.deserialize(path.read_bytes()):
            if name.startswith(prefix):
                array = np.frombuffer(stored["data"], DTYPES[stored["dtype"]])
                tensors[name.removeprefix(prefix)] = array.reshape(stored["shape"])
    return tensors


def stacked(tensors: Tensors, projection: str, *fields: str) -> list[np.ndarray]:
    """Tensors stored expert by expert, as in `3.up_proj.weight`, with the experts first."""
    indices = [int(index) for name in tensors if (index := name.split(".")[0]).isdigit()]
    experts = range(max(indices, default=0) + 1)
    return [np.stack([tensors[f"{e}.{projection}.{field}"] for e in experts]) for field in fields]


def load_fp8(tensors: Tensors) -> Experts:
    gate, up, down = (
        interop.from_fp8_blocks(*stacked(tensors, projection, "weight", "weight_scale_inv"))
        for projection in PROJECTIONS
    )
    return Experts((gate, up), down)


def load_nvfp4(tensors: Tensors) -> Experts:
    fields = ("weight", "weight_scale", "weight_scale_2")
    gate, up, down = (interop.from_nvfp4(*stacked(tensors, p, *fields)) for p in PROJECTIONS)
    return Experts((gate, up), down)


def load_mxfp4(tensors: Tensors) -> Experts:
    blocks, scales, bias = (tensors[f"gate_up_proj_{f}"] for f in ("blocks", "scales", "bias"))
    return Experts(
        w_in=interop.from_mxfp4(blocks, scales, interleaved=True),
        w_out=interop.from_mxfp4(tensors["down_proj_blocks"], tensors["down_proj_scales"]),
        b_in=(jnp.asarray(bias[:, 0::2]), jnp.asarray(bias[:, 1::2])),
        b_out=jnp.asarray(tensors["down_proj_bias"]),
    )


# For each family: its loader, its activation and the recipe for tokens. FP4 weights are upcast
# inside the kernel, so their tokens stay in bfloat16.
FAMILIES = {
    "fp8": (load_fp8, "swiglu", "blockwise"),
    "mxfp4": (load_mxfp4, jax_sgmm.ClampedSwiGLU(), None),
    "nvfp4": (load_nvfp4, "swiglu", None),
}


def load(family: str, paths: list[Path], layer: int) -> Experts:
    loader, _, _ = FAMILIES[family]
    try:
        return loader(read_layer(paths, layer))
    except (OSError, safetensors.SafetensorError) as error:
        raise SystemExit(f"Cannot read the checkpoint: {error}") from error
    except KeyError as error:
        raise SystemExit(
            f"The files lack {layer_prefix(layer)}{error.args[0]}. "
            "Check the family and --layer, and name all the files of that layer."
        ) from error


@functools.partial(jax.jit, static_argnums=0)
def serve(family: str, experts: Experts, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """The experts' output for tokens sorted by expert. Weights are arguments, never constants."""
    _, activation, recipe = FAMILIES[family]
    return jax_sgmm.moe_mlp(
        x, group_sizes=group_sizes, activation=activation, recipe=recipe, **experts._asdict()
    )


def random_layer(family: str, experts: int = 4, width: int = 256, hidden: int = 128) -> Tensors:
    """Random weights under the names, shapes and dtypes of a family's real checkpoints."""
    rng, tensors = np.random.default_rng(0), {}
    if family == "mxfp4":
        for name, n, k in (("gate_up_proj", 2 * hidden, width), ("down_proj", width, hidden)):
            tensors[f"{name}_blocks"] = rng.integers(0, 256, (experts, n, k // 32, 16), np.uint8)
            tensors[f"{name}_scales"] = rng.integers(120, 123, (experts, n, k // 32), np.uint8)
            tensors[f"{name}_bias"] = rng.normal(size=(experts, n)).astype(jnp.bfloat16)
        return tensors
    for expert in range(experts):
        for name in PROJECTIONS:
            n, k = (width, hidden) if name == "down_proj" else (hidden, width)
            fields = _random_fp8(rng, n, k) if family == "fp8" else _random_nvfp4(rng, n, k)
            tensors |= {f"{expert}.{name}.{field}": array for field, array in fields.items()}
    return tensors


def _random_fp8(rng: np.random.Generator, n: int, k: int) -> Tensors:
    return {
        "weight": rng.normal(0, 64, (n, k)).astype(jnp.float8_e4m3fn),
        "weight_scale_inv": rng.uniform(5e-4, 2e-3, (n // 128, k // 128)).astype(np.float32),
    }


def _random_nvfp4(rng: np.random.Generator, n: int, k: int) -> Tensors:
    return {
        "weight": rng.integers(0, 256, (n, k // 2), np.uint8),
        "weight_scale": rng.uniform(100, 448, (n, k // 16)).astype(jnp.float8_e4m3fn),
        "weight_scale_2": np.array(rng.uniform(5e-5, 2e-4), np.float32),
    }


def write_layer(tensors: Tensors, path: Path, layer: int) -> None:
    named = {layer_prefix(layer) + name: array for name, array in tensors.items()}
    safetensors.numpy.save_file(named, path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("files", nargs="*", type=Path, help="default: a small random checkpoint")
    parser.add_argument("--layer", type=int, default=0)
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.files:
            arguments.files = [Path(folder, "model.safetensors")]
            write_layer(random_layer(arguments.family), *arguments.files, arguments.layer)
        experts = load(arguments.family, arguments.files, arguments.layer)

    count, hidden, width = experts.w_out.shape
    print(f"Loaded {count} {arguments.family} experts, {width} wide with {hidden} hidden units.")
    rng, tokens = np.random.default_rng(0), 64
    x = rng.normal(size=(tokens, width)).astype(jnp.bfloat16)
    group_sizes = rng.multinomial(tokens, [1 / count] * count)
    y = np.asarray(serve(arguments.family, experts, x, group_sizes), np.float32)
    print(f"Served {len(y)} tokens; the output's root mean square is {np.mean(y**2) ** 0.5:.3f}.")


if __name__ == "__main__":
    main()
