"""Running a function on one backend so that faults show: jitted, over dirty memory, twice."""

import collections
import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from jax_sgmm._src.backends import cuda

HOPPER_KERNELS = (
    "hopper_fp8",
    "hopper_fp8_decode",
    "hopper_fp8_projection",
    "hopper_fp8_dact",
    "hopper_16bit",
    "hopper_16bit_dact",
    "hopper_16bit_gathered",
    "hopper_fp8_transposed",
    "hopper_mxfp4",
    "hopper_mxfp4_prefill",
    "hopper_upcast",
    "hopper_upcast_prefill",
    "hopper_transposed",
    "hopper_fp4_decode",
    "swapped_decode_layer",
    "gemv_decode_layer",
)
BLACKWELL_KERNELS = ("cutlass_mxfp8", "cutlass_mxfp4", "cutlass_nvfp4", "cutlass_bf16")
GEMM_KERNELS = (
    *HOPPER_KERNELS,
    *BLACKWELL_KERNELS,
    *("mma_decode", "mma_fp8", "mma_upcast", "mma_16bit", "mma_thin", "portable", "decode_layer"),
)
# The sets of GEMM kernels, by the first compute capability that has each.
GENERATIONS = {"hopper": 90, "ampere": 80, "ada": 89}
# A build with SGMM_BLACKWELL has one more set, for 10.x or as a stand-in on Hopper.
if cuda.ffi.kernels and any(map(cuda.ffi.kernels.has_blackwell_code_for, (90, 100))):
    GENERATIONS["blackwell"] = 100
NAN_BYTE = 0xFF  # NaN in every float format that has one
HUGE_BYTE = 0x7B  # a large finite number in every format


def to_host(tree):
    return jax.tree.map(np.asarray, tree)


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        one, other = np.asarray(one), np.asarray(other)
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_array_equal(one.ravel().view(np.uint8), other.ravel().view(np.uint8))


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str  # "cpu", one of GENERATIONS, or "gpu" for the device's own choice
    device: jax.Device
    optimized: bool = False  # without LLVM's optimizer, a CPU compiles in half the time

    @property
    def on_gpu(self):
        return self.name != "cpu"

    def sample(self, cases, count, rng):
        """Every case on a GPU. The CPU compiles each one anew, and takes `count` of them."""
        if self.on_gpu:
            return list(cases)
        return [cases[index] for index in rng.choice(len(cases), count, replace=False)]

    def run(self, function, *args, launches=()):
        """`function(*args)` under `jit`, as NumPy arrays. For `launches`, see `launching`."""
        # An executable from JAX's cache may replay a CUDA graph, whose launches are not counted.
        uncached = (lambda *args: function(*args)) if launches and self.on_gpu else function
        with self.launching(*launches):
            return self.compile(uncached, *args)(*args)

    def compile(self, function, *args):
        """A callable from arguments shaped like `args` to NumPy results."""
        compiled = self._executable(function, jax.device_put(args))

        def call(*args):
            # No device is named, since jax 0.10 would then refuse FP4 arrays for their layout.
            args = jax.device_put(args)
            if not self.on_gpu:
                return to_host(compiled(*args))
            first, second = (self._run_dirty(compiled, args, b) for b in (NAN_BYTE, HUGE_BYTE))
            assert_same_bits(first, second)
            return first

        return call

    def temporary_bytes(self, function, *args):
        """The scratch memory of `function`, which is compiled but never run."""
        return self._executable(function, args).memory_analysis().temp_size_in_bytes

    def _executable(self, function, args):
        options = {} if self.on_gpu or self.optimized else {"xla_backend_optimization_level": 0}
        return jax.jit(function).lower(*args).compile(options)

    def _run_dirty(self, compiled, args, byte):
        """Fresh GPU memory reads as zero, which would hide an unwritten result."""
        results = jax.tree.leaves(compiled.out_info)
        sizes = [result.size * result.dtype.itemsize for result in results]
        sizes.append(compiled.memory_analysis().temp_size_in_bytes)
        dirt = jax.device_put([np.full(size, byte, np.uint8) for size in sizes], self.device)
        for buffer in jax.block_until_ready(dirt):
            buffer.delete()
        # Copies, since a view would keep its buffer from being dirtied for the next run.
        return jax.tree.map(np.array, jax.device_get(compiled(*args)))

    @contextlib.contextmanager
    def launching(self, *kernels, never=()):
        """On a GPU, require that the block launches and awaits `kernels`, and none of `never`.

        "product" stands for any GEMM kernel. Except on "hopper", so do Hopper's names.
        """
        if not self.on_gpu:
            yield
            return
        before = collections.Counter(cuda.launch_counts())
        yield
        launched = set(collections.Counter(cuda.launch_counts()) - before)
        assert launched.isdisjoint(never)
        if self.name in ("ampere", "ada", "blackwell"):
            assert launched.isdisjoint(HOPPER_KERNELS)
        assert self.name in ("blackwell", "gpu") or launched.isdisjoint(BLACKWELL_KERNELS)
        assert self.name != "ampere" or "mma_fp8" not in launched
        for kernel in kernels:
            assert launched & self._servers(kernel), f"{kernel} was not among {launched}"

    def _servers(self, kernel):
        if kernel == "product" or (kernel in HOPPER_KERNELS and self.name != "hopper"):
            return set(GEMM_KERNELS)
        if self.name == "blackwell" and kernel in ("quantize", "quantize_gathered"):
            return {kernel, "quantize_swizzled"}
        if kernel == "decode_layer":
            return {kernel, "swapped_decode_layer", "gemv_decode_layer"}
        return {kernel}


def _gpu_for(name):
    if jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    device = jax.devices()[0]
    capability, needed = cuda.capability_of(device), GENERATIONS.get(name, 80)
    if name == "blackwell":
        if not cuda.ffi.kernels.has_blackwell_code_for(capability):
            pytest.skip("this build's kernels for Blackwell do not run on this GPU")
    elif capability < needed or (name == "hopper" and capability > needed):
        pytest.skip(f"needs compute capability {needed / 10}, not {capability / 10}")
    return device


@contextlib.contextmanager
def activated(name):
    """Make a backend the default, or skip the test if this machine lacks it."""
    device = jax.devices("cpu")[0] if name == "cpu" else _gpu_for(name)
    is_forced = name in ("ampere", "ada", "blackwell")
    kernels = cuda.using_capability(GENERATIONS[name]) if is_forced else contextlib.nullcontext()
    with jax.default_device(device), kernels:
        yield Backend(name, device)
