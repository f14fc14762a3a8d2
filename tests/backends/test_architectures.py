"""Which GPUs the build chooses, with programs in place of nvcc and nvidia-smi."""

import os
import shutil
import subprocess

import pytest
from programs import ROOT

pytestmark = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("cmake"), reason="needs cmake and a shell"
)

BROAD = "80-real;89;90-real;100-real;120-real"


def choose(folder, nvidia_smi, request=""):
    (folder / "bin").mkdir()
    codes = " ".join(f"sm_{number}" for number in (75, 80, 86, 87, 89, 90, 100, 110, 120))
    for name, script in (("nvcc", f"echo {codes}"), ("nvidia-smi", nvidia_smi)):
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    script = folder / "choose.cmake"
    script.write_text(f'cmake_policy(VERSION 3.20)\ninclude("{ROOT}/cmake/architectures.cmake")')
    variables = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "CUDAARCHS": request}
    command = ["cmake", f"-DTOOLKIT={folder}", "-P", script]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("nvidia_smi", "cudaarchs", "chosen"),
    [
        ("echo 9.0; echo 9.0", "", "90-real"),
        ("echo 7.5; echo 8.7; echo 12.0", "", "87-real;120-real"),
        ("echo 13.0", "", "89-virtual"),
        ("echo 7.5", "", BROAD),
        ("echo driver 580.1 does not match; exit 18", "", BROAD),
        ("echo 9.0", "80;89-virtual", "80;89-virtual"),
        ("echo 9.0", "7.5 8.6,sm_90a-real", "86;90-real"),
        ("echo 8.9", "native", "89-real"),
        ("echo 8.9", "all", BROAD),
    ],
)
def test_the_choice(tmp_path, nvidia_smi, cudaarchs, chosen):
    assert choose(tmp_path, nvidia_smi, cudaarchs).stdout.split()[-1] == chosen


@pytest.mark.parametrize("cudaarchs", ["hopper", "75", "90;91"])
def test_an_unknown_architecture_is_refused(tmp_path, cudaarchs):
    result = choose(tmp_path, "echo 9.0", cudaarchs)
    assert result.returncode and f'CUDAARCHS is "{cudaarchs}"' in result.stderr
