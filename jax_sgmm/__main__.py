"""`python -m jax_sgmm`: what is installed, what serves each recipe, and a self-check."""

import importlib.metadata
import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm import __version__, quantize, ragged_dot
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.container import as_operand
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.recipes import RECIPES, RecipeName

SIZES, ROWS, K, N = (70, 0, 150), 256, 192, 136
# The relative error of a GEMM of normal values that quantization alone explains.
BOUNDS = {None: 0.005, "mxfp4": 0.25, "nvfp4": 0.25}
FP8_BOUND = 0.08


def _server(device: jax.Device, recipe: RecipeName | None) -> str:
    """What multiplies tokens and weights of `recipe` on `device`."""
    if device.platform != "gpu" or cuda.obstacle():
        return "XLA"

    def operands() -> tuple[Operand, Operand]:
        x, w = jnp.zeros((ROWS, K), jnp.bfloat16), jnp.zeros((1, K, N), jnp.bfloat16)
        if recipe is None:
            return Operand(x), Operand(w, layout=Layout.MN_MAJOR)
        return as_operand(quantize(x, recipe)), as_operand(quantize(w, recipe, axis=-2))

    capability = cuda.capability_of(device)
    tokens, weights = jax.eval_shape(operands)
    kernel = cuda.choose_kernel(tokens, weights, cuda.Request(True, capability))
    return "{} (tokens: {.value}; weights: {.value})".format(kernel.name, *kernel.conversions)


def _error(device: jax.Device, recipe: RecipeName | None) -> float:
    """The worst relative error among y, dx and dw, against NumPy."""
    rng = np.random.default_rng(0)
    shapes = (ROWS, K), (len(SIZES), K, N), (ROWS, N)
    arrays = [rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]

    def step(x: jax.Array, w: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(lambda x, w: ragged_dot(x, w, SIZES, recipe=recipe), x, w)
        return y, *pull_back(dy)

    results = jax.jit(step)(*jax.device_put(arrays, device))
    x, w, dy = (array.astype(np.float64) for array in arrays)
    member = np.searchsorted(np.cumsum(SIZES), np.arange(ROWS), "right")[:, None] == range(len(w))
    expected = (
        np.einsum("mg,mk,gkn->mn", member, x, w, optimize=True),
        np.einsum("mg,mn,gkn->mk", member, dy, w, optimize=True),
        np.einsum("mg,mk,mn->gkn", member, x, dy, optimize=True),
    )
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)
        for got, want in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))


def _report(device: jax.Device) -> bool:
    """Print a device's lines, and return whether it passed."""
    capability = getattr(device, "compute_capability", None)
    print(f"\n{device}: {device.device_kind}", end="")
    print(f", compute capability {capability}" if capability else "")
    passed = True
    for recipe in (*RECIPES, None):
        error = _error(device, recipe)
        within = error <= BOUNDS.get(recipe, FP8_BOUND)
        verdict = "ok" if within else "FAILED"
        print(f"  {recipe!s:<11} error {error:.4f}  {verdict:<6} {_server(device, recipe)}")
        passed &= within
    return passed


def main() -> None:
    names = ("jax", "jaxlib", "numpy")
    found = (one for name in names for one in importlib.metadata.distributions(name=name))
    versions = {"Python": platform.python_version(), "jax_sgmm": __version__}
    versions |= {one.name: one.version for one in found}
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    obstacle = cuda.obstacle()
    print(f"CUDA kernels: {f'not usable, since {obstacle}' if obstacle else 'loaded'}")
    outcomes = [_report(device) for device in jax.local_devices()]
    if not all(outcomes):
        sys.exit("\nThe self-check FAILED.")
    print("\nThe self-check passed.")


if __name__ == "__main__":
    main()
