"""Devices, and the fixtures that run one test body on each backend.

`-m "not cpu"` leaves out the CPU variants, and `--stress` runs the long form of the random tests.
"""

import collections
import gc
import importlib
import os
import shutil
import zlib
from pathlib import Path

# Set before JAX and NumPy load: several test processes share the GPU and the cores.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most of the time goes into compiling small programs for the CPU. Without LLVM's optimizer, and
# with XLA's simpler emitters, that is much quicker. The first flag applies to a GPU's code
# too, so a machine with one goes without them.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    )

import jax
import numpy as np
import pytest

gc.set_threshold(50_000)  # tracing makes many small objects, and few of them form cycles
jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite(
    "checks", "harness", "gemm_cases", "quantize_cases", "serving", "training"
)

from harness import GENERATIONS, activated  # noqa: E402

CPU = pytest.param("cpu", marks=pytest.mark.cpu)
SLOW_FOLDERS = ("layers", "transforms")  # without --stress, the CPU takes half as many variants


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="run thousands of draws and a soak")
    parser.addoption("--write-launches", action="store_true", help="rewrite launches.txt")
    parser.addoption("--part", default="0/1", metavar="I/N", help="run each Nth test from the Ith")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: the variant of a test that runs on the XLA path")
    config.addinivalue_line(
        "markers", "cpu_every(n): without --stress, run each nth CPU variant; 0, none"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, parts = map(int, config.getoption("--part").split("/"))
    items[:] = items[index::parts]
    if not config.getoption("--stress"):
        thin_cpu_variants(items)


def pytest_sessionfinish():
    gc.freeze()  # or collecting JAX's caches would outlast the time that a worker has to exit


def thin_cpu_variants(items):
    """The CPU compiles each variant's loops anew, which takes seconds."""
    seen = collections.Counter()
    for item in items:
        marker = item.get_closest_marker("cpu_every")
        stride = marker.args[0] if marker else 1
        stride *= 2 if item.path.parent.name in SLOW_FOLDERS else 1
        if item.get_closest_marker("cpu"):
            if stride == 0 or seen[item.function] % stride:
                item.add_marker(pytest.mark.skip(reason="runs on the CPU with --stress"))
            seen[item.function] += 1


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that a failure repeats."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def example(monkeypatch):
    """Imports a program of `examples/` by name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.fixture
def stress(request):
    return request.config.getoption("--stress")


@pytest.fixture(params=[CPU, *GENERATIONS])
def backend(request):
    """Each set of GEMM kernels in turn, with its device as the default one."""
    with activated(request.param) as active:
        yield active


@pytest.fixture(params=GENERATIONS)
def gpu_backend(request):
    """As `backend`, for work that is too large for a CPU."""
    with activated(request.param) as active:
        yield active


@pytest.fixture(params=[CPU, "gpu"])
def platform(request):
    """The CPU and the GPU, for tests in which the choice of GEMM kernel plays no part."""
    with activated(request.param) as active:
        yield active


@pytest.fixture
def gpu():
    with activated("gpu") as active:
        yield active


@pytest.fixture(params=[CPU])
def cpu(request):
    with activated(request.param) as active:
        yield active
