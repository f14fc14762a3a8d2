"""GPU programs exported by the first release, which hold the `_v1` targets to their meaning.

They were serialized by jax 0.10.2, since an older JAX need not read a newer one's. JAX promises to
read them for six months only: when a pinned JAX refuses them, see `format_v1/write.py`.
"""

import re
from pathlib import Path

import jax
import pytest
from exported_programs import PROGRAMS

from jax_sgmm._src.backends import cuda

EXPORTS = Path(__file__).parents[1] / "format_v1" / "exports"


def load(name):
    return jax.export.deserialize(bytearray((EXPORTS / f"{name}.bin").read_bytes()))


def targets_in(text):
    return set(re.findall(r"custom_call @(jax_sgmm\w+)", text))


def types(tree):
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def test_the_programs_call_each_target_and_the_library_still_has_it():
    called = set().union(*(targets_in(load(name).mlir_module()) for name in PROGRAMS))
    assert called == {"jax_sgmm_quantize_v1", "jax_sgmm_quantize_packed_v1", "jax_sgmm_product_v1"}
    assert called <= set(cuda.TARGETS)
    if cuda.ffi.kernels is not None:
        assert called <= set(cuda.ffi.kernels.handlers())


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_program_lowers_and_has_the_types_of_its_source(cpu, rng, name):
    exported, program = load(name), PROGRAMS[name](rng)
    lowered = jax.jit(exported.call).trace(*program.args).lower(lowering_platforms=("cuda",))
    assert {f"jax_sgmm_{kernel}_v1" for kernel in program.launches} <= targets_in(lowered.as_text())
    assert types(exported.out_avals) == types(jax.eval_shape(program.function, *program.args))


@pytest.mark.cpu_every(6)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_source_of_a_program_meets_the_oracle(cpu, rng, name):
    program = PROGRAMS[name](rng)
    program.check(cpu.run(program.function, *program.args))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_program_meets_the_oracle(gpu, rng, name):
    program = PROGRAMS[name](rng)
    program.check(gpu.run(load(name).call, *program.args, launches=program.launches))
