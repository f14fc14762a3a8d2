"""What a program tells XLA's scheduler. `python -m benchmarks.meshes` checks the schedules."""

import re

import jax
import pytest
import training
from jax.sharding import PartitionSpec as P
from oracle import BF16, F32
from sharded import make_mesh, shardings

from jax_sgmm import Parallel
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.backends.cuda import ffi

pytestmark = pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension")

TOKENS, CHOICES, EXPERTS, HIDDEN, WIDTH = 16384, 4, 4, 4096, 2048


def program_for_hopper(devices, parallel):
    mesh = make_mesh("auto", a=devices)

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=shardings(mesh, P()))

    arrays = {
        "x": array(BF16, TOKENS, HIDDEN),
        "gates": array(F32, TOKENS, CHOICES),
        "w_in": (array(BF16, EXPERTS, HIDDEN, WIDTH),) * 2,
        "w_out": array(BF16, EXPERTS, WIDTH, HIDDEN),
    }
    step = jax.jit(training.layer_step(parallel=parallel))
    with jax.set_mesh(mesh), cuda.using_capability(90):
        traced = step.trace(arrays, arrays["x"], array("int32", TOKENS, CHOICES))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_on_a_mesh_each_kernel_states_its_time():
    program = program_for_hopper(2, Parallel(tokens="a"))
    calls = re.findall(r"custom_call @jax_sgmm_(\w+)_v\d+(.*)", program)
    times = [(name, int(re.search(r'latency_metadata = "(\d+)"', rest)[1])) for name, rest in calls]
    assert all(nanoseconds > 0 for _, nanoseconds in times)
    # Each of the three passes multiplies by `w_out`, and by a `w_in` of twice the size.
    down = 2 * (TOKENS // 2 * CHOICES) * WIDTH * HIDDEN / 1150e3
    gemms = sorted(nanoseconds for name, nanoseconds in times if name == "gemm")
    assert gemms == pytest.approx([down] * 3 + [2 * down] * 3, rel=0.02)
    assert "optimization_barrier" in program


def test_on_one_device_the_order_is_left_to_xla():
    program = program_for_hopper(1, Parallel(tokens="a"))
    assert "jax_sgmm_gemm" in program
    assert "latency_metadata" not in program and "optimization_barrier" not in program
