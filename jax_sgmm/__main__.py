"""`python -m jax_sgmm`: what is installed, what serves each recipe, and a self-check."""

import importlib.metadata
import platform
import sys
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm import __version__, grouped_dense, quantize, ragged_dot, scaled_grouped_mm
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core.formats import BF16
from jax_sgmm._src.core.operands import type_of
from jax_sgmm._src.core.recipes import RECIPES, RecipeName

SIZES, ROWS, K, N = (70, 0, 150), 256, 192, 136
# The relative error of a GEMM of normal values that quantization alone explains.
BOUNDS = {None: 0.005, "mxfp4": 0.25, "nvfp4": 0.25}
FP8_BOUND = 0.08

# The group sizes, rows, K and N on which Blackwell's kernels are compared with others, and timed.
Workload = tuple[tuple[int, ...], int, int, int]
COMPARED: Workload = (0, 70, 0, 1, 128, 391, 0), 620, 416, 272
TIMED: Workload = (2048,) * 8, 16384, 4096, 4096
BLACKWELL_RECIPES: tuple[RecipeName | None, ...] = "blockwise", "mxfp8", "mxfp4", "nvfp4", None
# Both multiply the same quantized values, so only the rounding of their results may differ.
SAME_VALUES_BOUND = 0.005


def _server(device: jax.Device, recipe: RecipeName | None) -> str:
    """What multiplies tokens and weights of `recipe` on `device`."""
    if device.platform != "gpu" or cuda.obstacle():
        return "XLA"

    of_tokens, of_weights = RECIPES[recipe].forward if recipe else (None, None)
    tokens, weights = type_of(of_tokens, (ROWS, K), BF16), type_of(of_weights, (1, N, K), BF16)
    capability = cuda.capability_of(device)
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
    return float(np.max(list(map(_relative_error, results, expected))))


def _relative_error(actual: jax.Array, expected: jax.Array | np.ndarray) -> float:
    got, want = (np.asarray(array, np.float64) for array in (actual, expected))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def _step(
    device: jax.Device, recipe: RecipeName | None, workload: Workload, capability: int
) -> Callable[[], list[jax.Array]]:
    """A compiled call of the kernels of `capability`, which gives y, dx and dw.

    For `COMPARED` it also has the other forms of those kernels: with a bias, with `add_to`, and
    with a float32 result.
    """
    sizes, rows, k, n = workload
    shapes = (rows, k), (len(sizes), k, n), (rows, n)

    def step(x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
        y, pull_back = jax.vjp(lambda x, w: ragged_dot(x, w, sizes, recipe=recipe), x, w)
        results = [y, *pull_back(dy)]
        if workload == COMPARED:
            results.append(grouped_dense(x, w, sizes, bias=8 * w[:, 0], recipe=recipe))
            a, b = (quantize(x, recipe, sizes), quantize(w, recipe, axis=1)) if recipe else (x, w)
            results.append(scaled_grouped_mm(a, b, sizes, add_to=8 * dy))
            results.append(scaled_grouped_mm(a, b, sizes, out_dtype=jnp.float32))
        return results

    with jax.default_device(device):
        arrays = [_varied(seed, shape) for seed, shape in enumerate(shapes)]
        with cuda.using_capability(capability):
            compiled = jax.jit(step).lower(*arrays).compile()
    return lambda: jax.block_until_ready(compiled(*arrays))


def _varied(seed: int, shape: tuple[int, ...]) -> jax.Array:
    """Values whose blocks get different scales, so that a misplaced scale shows."""
    values = jax.random.normal(jax.random.key(seed), shape)
    return (values**3).astype(jnp.bfloat16)


def _report_blackwell(device: jax.Device) -> bool:
    """Compare CUTLASS's kernels with those on `mma.sync`, and return whether they agree."""
    print("  CUTLASS's kernels against mma.sync; times are for ragged_dot and its gradients:")
    passed, (sizes, _, k, n) = True, TIMED
    for recipe in BLACKWELL_RECIPES:
        actual, expected = (_step(device, recipe, COMPARED, gpu)() for gpu in (100, 80))
        error = np.max(list(map(_relative_error, actual, expected)))
        passed &= (within := bool(error <= SAME_VALUES_BOUND))
        steps = (_step(device, recipe, TIMED, gpu) for gpu in (100, 80))
        new, old = (min(timeit.repeat(step, number=1, repeat=10)) for step in steps)
        print(
            f"  {recipe!s:<11} error {error:.4f}  {'ok' if within else 'FAILED':<6} "
            f"{new * 1e6:.0f} us ({6e-12 * sum(sizes) * k * n / new:.0f} TFLOPS), "
            f"against {old * 1e6:.0f} us"
        )
    return passed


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
    if device.platform != "gpu" or cuda.obstacle():
        return passed
    if cuda.has_blackwell_gemms(cuda.capability_of(device)):
        return _report_blackwell(device) and passed
    if cuda.is_blackwell(cuda.capability_of(device)):
        print(f"  This GPU's own kernels are left out. To try them: {cuda.INSTALL_FOR_BLACKWELL}")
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
