"""Running a program of the project in its own process, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import jax_sgmm

ROOT = Path(__file__).parents[2]


def python_environment():
    """The package under test comes first on the path, so that the source folder cannot hide it."""
    package, helpers = Path(jax_sgmm.__file__).parents[1], Path(__file__).parent
    path = [package, ROOT, helpers, os.environ.get("PYTHONPATH", ROOT)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}


def run_python(*arguments, **variables):
    command, environment = [sys.executable, "-P", *arguments], python_environment() | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
