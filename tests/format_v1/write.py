"""Writes the samples that this folder lacks, and never touches one that exists.

The released library must write them. Check out commit c24ad2c beside this clone, and run this
file with that checkout first on the path, under the oldest JAX that the tests use:

    PYTHONPATH=../released:tests/helpers python tests/format_v1/write.py
"""

import pickle
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import orbax.checkpoint
from stored_kinds import kinds

import jax_sgmm

HERE = Path(__file__).resolve().parent
RELEASE = "c24ad2c"


def write_kinds():
    tree = {name: kind.quantized for name, kind in kinds().items()}
    if not (HERE / "kinds.pickle").exists():
        (HERE / "kinds.pickle").write_bytes(pickle.dumps(tree))
    if not (HERE / "kinds_orbax").exists():
        # Orbax records the path that it saves to, so that is a temporary one.
        with tempfile.TemporaryDirectory() as folder:
            with orbax.checkpoint.StandardCheckpointer() as checkpointer:
                checkpointer.save(Path(folder, "kinds_orbax"), tree)
            shutil.move(Path(folder, "kinds_orbax"), HERE)


if __name__ == "__main__":
    differs = ["git", "diff", "--quiet", RELEASE, "--", "."]
    if subprocess.run(differs, cwd=Path(jax_sgmm.__file__).parent).returncode:
        raise SystemExit(f"{jax_sgmm.__file__} is not the library of commit {RELEASE}")
    jax.config.update("jax_platforms", "cpu")
    write_kinds()
