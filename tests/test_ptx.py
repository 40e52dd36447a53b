"""Checks the committed PTX of the GPU's kernels with NVIDIA's own tools, which need no GPU."""

import re
import subprocess

import pytest
from cuda_tools import (
    CRATE,
    MODULES,
    committed_ptx,
    compile_module,
    installed,
    needs_nvrtc,
    read_sources,
)

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def spilled_bytes(path, architecture, folder):
    """Assembles a module, and gives the bytes of registers that each kernel spills."""
    command = [installed("nvidia/cuda_nvcc/bin/ptxas"), path, "--gpu-name", architecture]
    command += ["--verbose", "--warning-as-error", "--output-file", folder / "module.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reports = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", done.stderr)
    return {kernel: int(count) for kernel, count in reports}


def test_the_script_makes_every_committed_module():
    assert sorted(path.stem for path in (CRATE / "ptx").iterdir()) == sorted(MODULES)


@needs_nvrtc
@pytest.mark.parametrize("module", MODULES)
def test_the_ptx_is_what_its_source_compiles_to(module):
    # pytest would take minutes to describe the difference between two such texts.
    is_current = compile_module(module, read_sources()) == committed_ptx(module)
    assert is_current, "run target/venv-cuda/bin/python server/engines/cuda/compile_kernels.py"


@pytest.mark.parametrize("module", MODULES)
def test_each_kernel_assembles_for_each_architecture_without_spills(tmp_path, module):
    path = CRATE / f"ptx/{module}.ptx"
    ptx = path.read_text()
    # Driver 525 reads no later version.
    assert ptx.startswith(".version 8.0\n.target sm_80\n")
    no_spills = dict.fromkeys(re.findall(r"\.entry (\w+)", ptx), 0)
    for architecture in ARCHITECTURES:
        assert spilled_bytes(path, architecture, tmp_path) == no_spills, architecture


def test_a_spill_would_be_noticed(tmp_path):
    starved = committed_ptx("attention").replace(".minnctapersm 1", ".minnctapersm 8")
    (tmp_path / "starved.ptx").write_text(starved)
    assert spilled_bytes(tmp_path / "starved.ptx", "sm_80", tmp_path)["attend_128"] > 0
