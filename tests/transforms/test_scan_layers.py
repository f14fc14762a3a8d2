"""`scan_layers` over stacked weights of every format."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits
from oracle import BF16
from serving import Layer

from jax_sgmm import scan_layers

LAYERS, EXPERTS = 3, 8


def stack_and_step(rng, stored, hidden):
    layer = Layer(stored, None, BF16, "swiglu", bias=True)
    drawn = [layer.make_inputs(rng, 2, 2, EXPERTS, hidden, hidden)[0] for _ in range(LAYERS)]
    ids = rng.integers(EXPERTS, size=(2, 2), dtype=np.int32)

    def step(total, given):
        y = layer.call(given, ids)
        return total + y, y

    return jax.tree.map(lambda *leaves: np.stack(leaves), *drawn), step, np.zeros((2, hidden), BF16)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("stored", ["mxfp4", "int4", "nvfp4", "blockwise", None])
@pytest.mark.cpu_every(3)
def test_it_equals_scan_and_copies_no_weight(platform, rng, stored, unroll):
    hidden = 512 if platform.on_gpu else 32
    stack, step, zeros = stack_and_step(rng, stored, hidden)

    def scanned(stack):
        return scan_layers(step, zeros, stack, unroll=unroll)

    expected = platform.run(lambda stack: jax.lax.scan(step, zeros, stack), stack)
    assert_same_bits(platform.run(scanned, stack)[1], expected[1])
    if platform.on_gpu:
        assert platform.temporary_bytes(scanned, jax.device_put(stack)) < EXPERTS * hidden**2 // 8


def test_gradients_pass_through_it(cpu, rng):
    stack, step, zeros = stack_and_step(rng, "mxfp4", 32)

    def gradient(scan):
        def loss(x):
            return scan(step, zeros, stack | {"x": x})[0].astype(jnp.float32).sum()

        return cpu.run(jax.grad(loss), stack["x"])

    assert_same_bits(
        gradient(lambda *args: scan_layers(*args, unroll=np.False_)), gradient(jax.lax.scan)
    )


def test_a_partial_unrolling_is_refused():
    with pytest.raises(TypeError, match="unroll must be True or False"):
        scan_layers(lambda carry, _: (carry, None), 0, np.zeros(8), unroll=4)
