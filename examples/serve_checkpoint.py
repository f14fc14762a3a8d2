"""Serve one layer's experts straight from a safetensors checkpoint.

python examples/serve_checkpoint.py path/to/model --layer 3
python examples/serve_checkpoint.py path/to/model --recipe mxfp4  # quantizes as it loads
python examples/serve_checkpoint.py                               # a small random checkpoint
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import jax_sgmm
from jax_sgmm import interop

RECIPES = ("blockwise", "mxfp4", "nvfp4")
TOKENS = 64


def write_random_layer(folder: Path, layer: int) -> Path:
    rng, prefix = np.random.default_rng(0), f"model.layers.{layer}.mlp.experts"
    shapes = {f"{prefix}.gate_up_proj": (4, 256, 256), f"{prefix}.down_proj": (4, 256, 128)}
    tensors = {
        name: rng.normal(0, 0.06, shape).astype(jnp.bfloat16) for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"hidden_act": "silu"}))
    return folder


@jax.jit
def serve(experts: interop.Experts, x: jax.Array, logits: jax.Array) -> jax.Array:
    """Weights are arguments, never constants. FP4 weights take their tokens in bfloat16."""
    recipe = experts.recipe if experts.recipe == "blockwise" else None
    return experts(x, *jax_sgmm.route(logits, min(2, experts.count)), recipe=recipe)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="*", help="a model's folder, or its safetensors files")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--recipe", choices=RECIPES, help="for weights that are stored unquantized")
    arguments = parser.parse_intermixed_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        paths = arguments.paths or write_random_layer(Path(folder), arguments.layer)
        try:
            experts = interop.load_experts(paths, arguments.layer, recipe=arguments.recipe)
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot load the checkpoint: {error}") from error

    count, width, features = experts.w_out.shape
    print(f"Loaded {count} experts, {features} wide with {width} hidden units.")
    rng = np.random.default_rng(0)
    x, logits = (rng.normal(size=(TOKENS, n)).astype(jnp.bfloat16) for n in (features, count))
    y = np.asarray(serve(experts, x, logits), np.float32)
    print(f"Served {len(y)} tokens; the output's root mean square is {np.mean(y**2) ** 0.5:.3f}.")


if __name__ == "__main__":
    main()
