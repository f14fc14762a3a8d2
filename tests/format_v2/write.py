"""Writes the samples that this folder lacks, and never touches one that exists.

The released library must write them. Check out commit 9c51744 beside this clone, and run this
file with that checkout first on the path, under the oldest JAX that the tests use:

    PYTHONPATH=../released:../released/examples:tests/helpers python tests/format_v2/write.py
"""

import pickle
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import orbax.checkpoint
import stored_layers
import train_moe
from flax import nnx

import jax_sgmm

HERE = Path(__file__).resolve().parent
RELEASE = "9c51744"


def write_pickle(path, tree):
    path.write_bytes(pickle.dumps(tree))


def write_orbax(path, tree):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def write_training_run(path, config):
    train_moe.PRESETS["cpu"] = config
    text = path.with_name("text.txt")
    text.write_text(stored_layers.TRAINING_TEXT)
    train_moe.main(["--text", str(text), "--recipe", "none", "--checkpoint", str(path)])
    shutil.rmtree(path / "unquantized-0" / "1")  # the last step is enough


def write_samples():
    int4 = {name: kind.quantized for name, kind in stored_layers.int4_kinds().items()}
    experts = {name: layer.experts for name, layer in stored_layers.layers().items()}
    states = {name: nnx.state(module) for name, module in stored_layers.modules().items()}
    for name, write, content in [
        ("int4.pickle", write_pickle, int4),
        ("int4_orbax", write_orbax, int4),
        ("experts.pickle", write_pickle, experts),
        ("moe_orbax", write_orbax, states),
        ("train_moe", write_training_run, train_moe.Config(*stored_layers.TRAINING_CONFIG)),
    ]:
        if not (HERE / name).exists():
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder, name), content)
                # Orbax only asks whether these files exist. Their text names the folder.
                for marker in Path(folder).rglob("commit_success.txt"):
                    marker.write_text("")
                shutil.move(Path(folder, name), HERE)


if __name__ == "__main__":
    for module in (jax_sgmm, train_moe):
        differs = ["git", "diff", "--quiet", RELEASE, "--", "."]
        if subprocess.run(differs, cwd=Path(module.__file__).parent).returncode:
            raise SystemExit(f"{module.__file__} is not that of commit {RELEASE}")
    jax.config.update("jax_platforms", "cpu")
    write_samples()
