"""The examples and the benchmark, in short runs."""

import importlib
import json

import jax
import numpy as np
import oracle
import pytest
from checks import assert_groups_close
from foreign import unpacked
from oracle import BF16, F64
from programs import ROOT, run_python

PROSE = "The quick brown fox jumps over the lazy dog.\n" * 40


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def training(example, monkeypatch):
    module = example("train_moe")
    tiny = module.Config(128, 128, 4, 2, layers=1, batch=8, length=16, steps=30, learning_rate=1e-2)
    monkeypatch.setitem(module.PRESETS, "cpu", tiny)
    return module


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    return str(tmp_path / "prose.txt")


def test_training_learns_as_well_in_fp8_and_plots_it(platform, training, prose, tmp_path, capsys):
    curves = training.main(["--text", prose, "--plot", str(tmp_path / "loss.png")])
    fp8, unquantized = curves["blockwise"][30], curves["unquantized"][30]
    assert fp8 != unquantized and abs(fp8 - unquantized) < 0.05 and fp8 < 0.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    backend = "the CUDA kernels" if platform.on_gpu else "plain XLA"
    assert capsys.readouterr().out.count(f"served by {backend}") == 2


def test_training_learns_on_a_mesh(cpu, training, prose):
    if jax.default_backend() != "cpu":
        pytest.skip("the example simulates a mesh only where there is no GPU")
    assert training.main(["--text", prose, "--mesh", "2x2"])["blockwise"][30] < 0.5


def test_the_default_text_is_split_and_all_of_the_held_out_part_is_scored(cpu, training):
    config = training.PRESETS["gpu"]
    text, held_out = training.split_text(training.python_manual(), config)
    batches = training.held_out_batches(held_out, config)
    scored = np.concatenate([windows[:, 1:].ravel()[:count] for windows, count in batches])
    assert len(text) > 8 * len(held_out) > 100_000
    np.testing.assert_array_equal(scored, held_out[1:])


def test_line_endings_and_encodings_do_not_change_the_text(cpu, training, tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "saved.txt").write_text(PROSE, encoding, newline="\r\n")
        assert training.read_text(tmp_path / "saved.txt", encoding) == PROSE


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "Cannot read --text"),
        (b"caf\xe9 " * 99, [], "--encoding"),
        (b"short", [], "has 5 bytes"),
        (PROSE.encode(), ["--mesh", "2,2"], "such as 2x4"),
        (PROSE.encode(), ["--mesh", "1x3"], "must divide"),
    ],
    ids=["missing", "latin-1", "short", "mesh syntax", "mesh size"],
)
def test_training_explains_bad_input(cpu, training, tmp_path, content, options, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        training.main(["--text", str(tmp_path / "text"), *options])


def stored_value(family, tensors, name):
    """One projection of one expert as `[N, K]`, straight from the checkpoint's tensors."""
    weight = tensors[f"{name}.weight"]
    if family == "fp8":
        scale = oracle.expand(tensors[f"{name}.weight_scale_inv"], (128, 128), weight.shape)
        return weight.astype(F64) * scale
    scale = tensors[f"{name}.weight_scale"].astype(F64).repeat(16, axis=1)
    return unpacked(weight) * scale * tensors[f"{name}.weight_scale_2"]


def reference_layer(family, tensors):
    """The keyword arguments of `oracle.mlp`."""
    if family != "mxfp4":
        gate, up, down = (
            np.stack([stored_value(family, tensors, f"{e}.{name}_proj") for e in range(12)]).mT
            for name in ("gate", "up", "down")
        )
        return {"w_in": np.concatenate([gate, up], axis=2), "w_out": down}
    layer = {"activation": "clamped_swiglu"}
    for side, name in (("in", "gate_up_proj"), ("out", "down_proj")):
        value = (
            unpacked(tensors[f"{name}_blocks"])
            * 2 ** (tensors[f"{name}_scales"] - 127.0)[..., None]
        )
        layer[f"w_{side}"] = value.reshape(*value.shape[:2], -1).mT
        layer[f"b_{side}"] = tensors[f"{name}_bias"]
    for key in ("w_in", "b_in"):
        layer[key] = np.concatenate([layer[key][..., 0::2], layer[key][..., 1::2]], axis=-1)
    return layer


@pytest.mark.parametrize(("family", "bound"), [("fp8", 0.08), ("mxfp4", 0.01), ("nvfp4", 0.01)])
def test_a_checkpoint_in_two_files_is_served(platform, example, tmp_path, family, bound):
    """The reference leaves tokens unquantized, hence the wider bound for FP8."""
    serving, paths = example("serve_checkpoint"), [tmp_path / "first", tmp_path / "second"]
    tensors = serving.random_layer(family, experts=12)
    for index, path in enumerate(paths):
        serving.write_layer(dict(list(tensors.items())[index::2]), path, layer=3)
    x, sizes = np.random.default_rng(0).normal(size=(60, 256)).astype(BF16), [9, 0, 6] * 4
    with platform.launching("product"):
        y = np.asarray(serving.serve(family, serving.load(family, paths, 3), x, np.int32(sizes)))
    spans = oracle.group_rows(sizes, len(x))
    expected, _ = oracle.mlp(x, spans=spans, **reference_layer(family, tensors))
    assert_groups_close(y, expected, spans, bound)
    with pytest.raises(SystemExit, match=r"lack model\.layers\.3\.mlp\.experts"):
        serving.load(family, paths[:1], 3)


def test_serving_runs_without_a_checkpoint(cpu, example, capsys):
    example("serve_checkpoint").main(["nvfp4"])
    assert "Served 64 tokens" in capsys.readouterr().out


def test_the_benchmark_saves_a_run_and_writes_its_page(cpu, tmp_path):
    saved, page = tmp_path / "run.json", tmp_path / "performance.md"
    options = ["bf16", "--only=deepseek", "--shrink=64", "--peers=lax", "--json", saved]
    run_python("-m", "benchmarks", *options, JAX_PLATFORMS="cpu")
    run_python("-m", "benchmarks.page", saved, page)
    (table,) = json.loads(saved.read_text())["tables"]
    assert [list(row["timings"]) for row in table["rows"]] == [["jax_sgmm", "lax"]] * 2
    assert "| deepseek-v3 down " in page.read_text()


def test_the_benchmark_does_not_time_a_wrong_result(cpu, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import contenders, measure, problems, workloads

    right = contenders.CONTENDERS["forward"]["bf16"]
    wrong = right._replace(step=lambda *operands: right.step(*operands).at[-1].set(0))
    monkeypatch.setitem(contenders.CONTENDERS["forward"], "wrong", wrong)
    problem = problems.Forward(workloads.TRAIN[0].shrunk(64))
    timings = dict(measure.measure([measure.Entry(problem, name) for name in ("wrong", "bf16")]))
    failed, passed = timings.values()
    assert failed.seconds is None and "wrong result" in failed.failure
    assert passed.failure is None
