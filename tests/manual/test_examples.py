"""The examples and the benchmark, in short runs."""

import json
import shutil

import jax
import model_folders
import numpy as np
import pytest
from programs import ROOT, run_python

PROSE = "The quick brown fox jumps over the lazy dog.\n" * 40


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
    with platform.launching("product"):
        curves = training.main(["--text", prose, "--plot", str(tmp_path / "loss.png")])
    fp8, unquantized = curves["blockwise"][30], curves["unquantized"][30]
    assert fp8 != unquantized and abs(fp8 - unquantized) < 0.05 and fp8 < 0.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.count("nats per byte, on ") == 2


def test_training_on_a_mesh_with_microbatches_resumes_bit_for_bit(
    platform, training, prose, tmp_path
):
    mesh = "2x2" if jax.default_backend() == "cpu" else "1x1"
    options = ["--text", prose, "--checkpoint", str(tmp_path), "--mesh", mesh, "--fsdp"]
    whole = training.main([*options, "--accumulate", "2"])
    assert whole["blockwise"][30] < 0.5
    shutil.rmtree(tmp_path / "blockwise-0" / "30")
    assert training.main([*options, "--accumulate", "2"]) == whole
    with pytest.raises(SystemExit, match="another --accumulate"):
        training.main(options)


def test_seeds_are_compared_in_pairs(cpu, training):
    line = training.compare("fp8", np.array([1.01, 2.06]), np.array([1.0, 2.0]))
    assert "+2.00% over 2 seeds, with a standard error of 1.00%" in line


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


def test_a_checkpoint_is_served_from_its_folder_or_all_its_files(
    platform, example, rng, tmp_path, capsys
):
    family, serve = model_folders.FAMILIES["gpt-oss"], example("serve_checkpoint").main
    model_folders.write_folder(tmp_path, family.config, model_folders.draw_layer(rng, family)[0])
    files = sorted(map(str, tmp_path.glob("*.safetensors")))
    with platform.launching("product"):
        serve([str(tmp_path), "--layer", "1"])
    of_folder = capsys.readouterr().out
    serve([*files, "--layer", "1"])
    assert "Loaded 12 experts" in of_folder and capsys.readouterr().out == of_folder
    with pytest.raises(SystemExit, match="add the shard"):
        serve([files[0], "--layer", "1"])


def test_serving_runs_without_a_checkpoint(cpu, example, capsys):
    example("serve_checkpoint").main(["--recipe", "nvfp4"])
    assert "Served 64 tokens" in capsys.readouterr().out


def test_the_benchmark_saves_a_run_and_writes_its_page(cpu, tmp_path):
    saved, page = tmp_path / "run.json", tmp_path / "performance.md"
    options = ["bf16", "--only=deepseek", "--shrink=64", "--peers=lax", "--json", saved]
    run_python("-m", "benchmarks", *options, JAX_PLATFORMS="cpu")
    run_python("-m", "benchmarks.page", saved, page)
    (table,) = json.loads(saved.read_text())["tables"]
    assert [list(row["timings"]) for row in table["rows"]] == [["jax_sgmm", "lax"]] * 2
    assert "| Forward, BF16 " in page.read_text()


def test_the_benchmark_checks_served_layers_and_stored_weights(cpu, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import clock, measure, problems, workloads

    monkeypatch.setattr(clock, "ROUNDS", 1)
    padded = problems.ServedLayers(workloads.GPT_OSS.on(16)._replace(padded=True).shrunk(64))
    entries = [measure.Entry(padded, name) for name in ("BF16", "BF16 unrolled", "INT4 scanned")]
    entries.append(measure.Entry(problems.MlpForward(workloads.DECODE_MLP.shrunk(64)), "bf16"))
    entries.append(
        measure.Entry(problems.ServedBlocks(workloads.GPT_OSS.on(16).shrunk(64)), "BF16")
    )
    entries.append(measure.Entry(problems.RoutedLayer(workloads.MIXTURES[-1].shrunk(64)), "lax"))
    assert [timing.failure for _, timing in measure.measure(entries)] == [None] * 6


def test_the_benchmark_notices_a_lost_adapter(cpu, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import clock, contenders, measure, problems, workloads

    monkeypatch.setattr(clock, "ROUNDS", 1)
    tuned = contenders.CONTENDERS["frozen moe_layer"]
    right = tuned["LoRA on MXFP4"]
    lost = right._replace(step=lambda x, gates, _, *rest: right.step(x, gates, [], *rest))
    monkeypatch.setitem(tuned, "lost", lost)
    problem = problems.TunedLayer(workloads.MIXTURES[0].shrunk(64))
    entries = [measure.Entry(problem, name) for name in ("LoRA on MXFP4", "lost")]
    passed, failed = (timing.failure for _, timing in measure.measure(entries))
    assert passed is None and "wrong result" in failed


def test_the_page_merges_runs_and_shows_a_failed_row(cpu, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import measure, page, results, sections

    def run(*names, seconds):
        tables = [table for name in names for table in getattr(sections.Sections(64), name)()]
        entries = [e for t in tables for row in t.rows for e in (row.ours, *row.others.values())]
        assert all(entry.contender for entry in entries)
        timings = dict.fromkeys(entries, measure.Timing(seconds))
        timings[entries[0]] = measure.Timing(failure="no kernel")
        filled = [results.fill(table, timings) for table in tables]
        return {"command": "", "date": "", "device": "", "versions": {}, "tables": filled}

    first = run("sweep", "serve", "inputs", "mma", "stacked", seconds=0.111)
    page.write([first, run("serve", seconds=0.222)], tmp_path / "performance.md")
    served, others = (tmp_path / "performance.md").read_text().split("## GEMMs")
    assert "222000" in served and "failed" in served and "111000" not in served
    assert "111000" in others and (tmp_path / "performance_sweep.png").exists()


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
