"""Meshes that span several processes: over NCCL on GPUs, and over Gloo on the CPU.

The ranks start once, and run the jobs of all selected tests in order. With fewer than four GPUs
they share what there is.
"""

import shutil
import subprocess
import sys

import jax
import model_folders
import numpy as np
import oracle
import pytest
import training
from checks import assert_groups_close
from harness import activated, assert_same_bits
from rank_jobs import Connect, Hang, Serving, Step, Training
from ranks import started

from jax_sgmm import Parallel

pytestmark = [
    pytest.mark.xdist_group("ranks"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo or NCCL, as on Linux"),
]

BOTH, GATHER, SLOTS = ("a", "b"), "all_gather", "all_to_all"


def with_rounds(exchange, experts=BOTH, **axes):
    """With a factor below 1 the buffers are bounded, although there are few rows."""
    return Parallel(tokens=BOTH, experts=experts, exchange=exchange, capacity_factor=0.95, **axes)


STEPS = {
    "data": Step(Parallel(tokens=BOTH), "auto"),
    "all_gather": Step(with_rounds(GATHER), "shard_map"),
    "all_to_all": Step(with_rounds(SLOTS), "typed"),
    "two_levels": Step(with_rounds((GATHER, SLOTS)), "auto"),
    "two_all_to_alls": Step(with_rounds((SLOTS, SLOTS)), "shard_map"),
    "width": Step(Parallel(tokens=BOTH, width="b"), "typed"),
    "fsdp": Step(Parallel(tokens=BOTH, fsdp="a"), "shard_map"),
    "fsdp_rowwise": Step(Parallel(tokens="a", width="b", fsdp="a"), "auto", "rowwise"),
    "unquantized": Step(Parallel(tokens="a", experts="b"), "unchecked shard_map", None),
    "w_quantized": Step(with_rounds(SLOTS, "a", fsdp="b"), "auto", w_quantized=True),
    "adapters": Step(Parallel(tokens=BOTH, experts="b", fsdp="a"), "auto", adapters=True),
}
SERVED = {
    "block_fp8": Serving("DeepSeek-V3", Parallel(tokens=BOTH, experts=BOTH)),
    "mxfp4": Serving("gpt-oss", Parallel(experts=BOTH)),
}
ALWAYS_ON_THE_CPU = ("w_quantized", "block_fp8")


def cases(names):
    """On the CPU, most of them need `--stress`."""
    marks = {name: pytest.mark.cpu_every(int(name in ALWAYS_ON_THE_CPU)) for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks[n]) for n in names])


def skip_unless_gpus_can_be_shared():
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi, to see whether processes may share a GPU")
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    modes = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    if set(modes.split()) != {"Default"}:
        pytest.skip(f"needs GPUs that processes may share, but their modes are {modes.split()}")


def selected_jobs(session, platform):
    selected = [
        item.callspec.params["name"]
        for item in session.items
        if "ranks" in item.fixturenames
        and item.callspec.params["ranks"] == platform
        and not item.get_closest_marker("skip")
    ]
    train_moe = Training(steps=200 if platform == "gpu" else 20)
    jobs = {"connect": Connect(), **STEPS, **SERVED, "train_moe": train_moe}
    return {name: jobs[name] for name in selected}


@pytest.fixture(scope="module", params=["gpu", pytest.param("cpu", marks=pytest.mark.cpu)])
def ranks(request, tmp_path_factory):
    with activated(request.param) as backend:
        if backend.on_gpu:
            skip_unless_gpus_can_be_shared()
        jobs, gpus = selected_jobs(request.session, request.param), jax.device_count()
        with started(jobs, tmp_path_factory.mktemp("ranks"), gpus * backend.on_gpu) as running:
            yield running


@cases(["connect"])
def test_the_ranks_reach_each_other(ranks, name):
    """The first collectives are slow, so they run while the layers compile."""
    sums = [total.ravel().tolist() for total in ranks.results(name)]
    assert sums == [[6], [2, 4], [1, 5]]


@cases(STEPS)
def test_a_step_matches_the_oracle(ranks, name):
    step, runs = STEPS[name], ranks.results(name)
    arrays, dy, routings = step.inputs()
    bound = 0.1 if step.recipe else 1e-2
    for (results, _), ids in zip(runs, routings[:3], strict=False):
        actual, expected = training.join_halves(results), training.expected_layer(arrays, dy, ids)
        assert actual.keys() == {"y", *arrays}
        training.assert_step_within(actual, expected, bound)
        # Row by row and expert by expert, so that one lost choice shows.
        for array in ("y", "x", "w_in", "w_out"):
            assert_groups_close(actual[array], expected[array], bound=1.5 * bound, name=array)
    assert_same_bits(runs[0], runs[-1])
    even, skewed, absent, _ = (rounds for _, rounds in runs)
    assert absent == 1
    assert skewed > even if step.parallel.exchange else skewed == even == 1


@cases(SERVED)
def test_each_rank_loads_and_serves_its_own_experts(ranks, name):
    y, bytes_read = ranks.results(name)
    tensors, values, tokens = SERVED[name].inputs()
    family = model_folders.FAMILIES[SERVED[name].family]
    expected, _ = oracle.layer(*tokens, **values, activation=family.activation)
    assert_groups_close(y, expected, bound=0.1 if family.recipe else 1.5e-2)
    share = sum(tensor.nbytes for tensor in tensors.values()) / len(bytes_read)
    assert bytes_read == pytest.approx([share] * len(bytes_read), rel=0.01)


@cases(["train_moe"])
def test_training_ends_where_one_device_does(ranks, name):
    alone = ranks.jobs[name].prepare(None, on_mesh=False)()
    of_ranks = np.array(list(ranks.results(name).values())).T
    expected = np.array(list(alone.values()))
    assert expected[-1] < 0.75 * expected[0]
    assert (of_ranks == of_ranks[0]).all()
    # Roundings grow. On one device, another order of each batch moves the first loss by up to
    # 0.7%, the last by 1.4%, and those between by 3%.
    np.testing.assert_allclose(of_ranks[0, 0], expected[0], rtol=0.01)
    np.testing.assert_allclose(of_ranks[0, -1], expected[-1], rtol=0.02)


@pytest.mark.cpu_every(0)
def test_a_hung_rank_fails_its_job_and_ends_them_all(cpu, tmp_path):
    with started({"hang": Hang()}, tmp_path, patience=15) as running:
        with pytest.raises(pytest.fail.Exception, match=r"(?s)before 'hang'.*Timeout.*rank_jobs"):
            running.results("hang")
        assert all(process.returncode for process in running.processes)
