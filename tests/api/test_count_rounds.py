"""`count_rounds` against a count in NumPy, and against the rounds that a layer runs."""

import dataclasses
import math

import jax
import numpy as np
import pytest
import training
from jax.sharding import PartitionSpec as P
from layouts import routings
from sharded import make_mesh

from jax_sgmm import Parallel, count_rounds, moe_layer

pytestmark = pytest.mark.usefixtures("cpu")

NODES, GPUS, TOKENS, CHOICES, EXPERTS = 2, 4, 20, 3, 16  # the tokens are those of one device
SHAPE, AXES = (NODES * GPUS * TOKENS, CHOICES), ("node", "gpu")
GATHER, SLOTS = "all_gather", "all_to_all"
EXCHANGES = [(SLOTS, SLOTS), GATHER, SLOTS, (GATHER, SLOTS), (SLOTS, GATHER), (GATHER, GATHER)]
FACTOR = 0.4


def parallel_with(exchange):
    return Parallel(tokens=AXES, experts=AXES, exchange=exchange, capacity_factor=FACTOR)


def expected_rounds(ids, exchange):
    # Indexed by the sender's node, GPU, token and choice, and then by the receiver's node and GPU.
    goes_to = ids[..., None] // (EXPERTS // (NODES * GPUS)) == np.arange(NODES * GPUS)
    goes_to = goes_to.reshape(NODES, GPUS, TOKENS, CHOICES, NODES, GPUS)

    def rounds(rows, even_share):
        return max(math.ceil(rows.max() / math.ceil(FACTOR * even_share)), 1)

    first, last = exchange if isinstance(exchange, tuple) else (None, exchange)
    choices, outer = TOKENS * CHOICES, 1
    if first == SLOTS:
        outer = rounds(goes_to.any(axis=(3, 5)).sum(axis=2), choices / NODES)
    if last == GATHER:
        return outer * rounds(goes_to.sum(axis=(0, 1, 2, 3)), choices)
    if first:
        return outer * rounds(goes_to.sum(axis=(0, 2, 3)), choices / GPUS)
    return rounds(goes_to.sum(axis=(2, 3)), choices / (NODES * GPUS))


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map", "unchecked shard_map"])
@pytest.mark.parametrize("exchange", EXCHANGES, ids=str)
def test_the_count(rng, exchange, way):
    def count(ids):
        return count_rounds(ids, EXPERTS, parallel_with(exchange))

    if "shard_map" in way:
        count = jax.shard_map(count, in_specs=P(AXES), out_specs=P(), check_vma=way == "shard_map")
    with jax.set_mesh(make_mesh("auto" if way == "auto" else "explicit", node=NODES, gpu=GPUS)):
        for ids in routings(rng, SHAPE, EXPERTS):
            actual = jax.jit(count)(jax.device_put(ids, P(AXES)))
            assert (actual.dtype, actual.shape) == (np.int32, ())
            assert actual == expected_rounds(ids, exchange)


@pytest.mark.cpu_every(6)
@pytest.mark.parametrize("exchange", EXCHANGES, ids=str)
def test_a_layer_runs_that_many_rounds(cpu, rng, exchange):
    """Each device calls a user's activation once in each round."""
    calls, parallel = [], parallel_with(exchange)

    def activation(rows):
        jax.debug.callback(lambda: calls.append(None))
        return rows

    arrays, _, ids = training.layer_inputs(rng, *SHAPE, EXPERTS, 8, 8, gated=False)
    with jax.set_mesh(make_mesh("auto", node=NODES, gpu=GPUS)):
        options = {"activation": activation, "recipe": None, "parallel": parallel}
        moe_layer(expert_ids=ids, **arrays, **options).block_until_ready()
        jax.effects_barrier()
        assert len(calls) == NODES * GPUS * count_rounds(ids, EXPERTS, parallel) > NODES * GPUS


def test_other_forms_of_the_ids(rng):
    ids, parallel = rng.integers(0, EXPERTS, SHAPE), parallel_with(SLOTS)
    parallel = dataclasses.replace(parallel, mesh=make_mesh("auto", node=NODES, gpu=GPUS))
    for given in (ids.tolist(), ids.astype(np.uint8), ids.reshape(NODES * GPUS, TOKENS, CHOICES)):
        assert count_rounds(given, np.int64(EXPERTS), parallel) == expected_rounds(ids, SLOTS)
    assert count_rounds(ids[:0], EXPERTS, parallel) == 1
    assert count_rounds(ids, EXPERTS, dataclasses.replace(parallel, capacity_factor=None)) == 1


def test_the_types_complete_the_split_of_the_tokens(rng):
    ids, parallel = rng.integers(0, EXPERTS, SHAPE, np.int32), parallel_with(SLOTS)
    with jax.set_mesh(make_mesh("explicit", node=NODES, gpu=GPUS)):
        placed, unnamed = jax.device_put(ids, P(AXES)), dataclasses.replace(parallel, tokens=())
        assert count_rounds(placed, EXPERTS, unnamed) == expected_rounds(ids, SLOTS)


@pytest.mark.parametrize(
    ("ids", "experts", "parallel", "error", "words"),
    [
        (0, 16, parallel_with(None), ValueError, "expert_ids.*scalar"),
        (np.zeros((8, 1)), 16, parallel_with(None), TypeError, "expert_ids"),
        ([[0]] * 6, 16, parallel_with(None), ValueError, "do not divide 6"),
        ([[0]] * 8, 2, parallel_with(None), ValueError, "experts.*all 8 devices"),
        ([[0]] * 8, 2**34, parallel_with(None), ValueError, "experts.*limit is 65536"),
        ([[0]] * 8, 16.0, parallel_with(None), TypeError, "experts.*integer"),
        ([[0]] * 8, 16, None, TypeError, "parallel"),
        ([[0]] * 8, 16, Parallel(tokens="node"), ValueError, "name the axes"),
        ([[0]] * 8, 16, Parallel(experts="rack"), ValueError, "'rack'"),
    ],
)
def test_errors(ids, experts, parallel, error, words):
    with jax.set_mesh(make_mesh("auto", node=NODES, gpu=GPUS)), pytest.raises(error, match=words):
        count_rounds(ids, experts, parallel)


def test_more_choices_than_a_layer_takes_are_refused():
    ids = jax.ShapeDtypeStruct((2**28, 8), np.int32)
    with (
        jax.set_mesh(make_mesh("auto", node=NODES, gpu=GPUS)),
        pytest.raises(ValueError, match=r"expert_ids.*split the call"),
    ):
        jax.eval_shape(lambda ids: count_rounds(ids, EXPERTS, parallel_with(None)), ids)
