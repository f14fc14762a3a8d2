"""Writes the samples that this folder lacks, and never touches one that exists.

The released library must write them. Check out commit c24ad2c beside this clone, and run this
file with that checkout first on the path, under the oldest JAX that the tests use:

    PYTHONPATH=../released:tests/helpers python tests/format_v1/write.py

When the pinned JAX can no longer read `exports`, delete that folder alone and run this again.
"""

import pickle
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint
from exported_programs import PROGRAMS
from stored_kinds import kinds

import jax_sgmm
from jax_sgmm.backends import cuda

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


def write_exports():
    (HERE / "exports").mkdir(exist_ok=True)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(name) for name in cuda.TARGETS]
    for name, make in PROGRAMS.items():
        path, program = HERE / "exports" / f"{name}.bin", make(np.random.default_rng(0))
        if not path.exists():
            function = jax.jit(program.function)
            export = jax.export.export(function, platforms=["cuda"], disabled_checks=unchecked)
            path.write_bytes(export(*program.args).serialize())


if __name__ == "__main__":
    differs = ["git", "diff", "--quiet", RELEASE, "--", "."]
    if subprocess.run(differs, cwd=Path(jax_sgmm.__file__).parent).returncode:
        raise SystemExit(f"{jax_sgmm.__file__} is not the library of commit {RELEASE}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps file paths out of exports
    write_kinds()
    # Lowering only asks whether the extension loaded, so the checkout need not be compiled.
    with mock.patch.object(cuda, "obstacle", return_value=None):
        write_exports()
