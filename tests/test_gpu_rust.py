"""Runs the Rust tests that need a GPU, on the stand-in driver. Their names begin with `on_gpu_`.

On a real GPU, `cargo test --workspace on_gpu_ -- --ignored` runs them.
"""

import os
import subprocess

import pytest
import stand_in
from harness import ROOT


@pytest.mark.parametrize("crate", ["engines/cuda", "backends/llm"])
def test_a_crates_tests_pass_on_the_stand_in(unit_test_programs, tmp_path, crate):
    folder = ROOT / "server" / crate
    command = [unit_test_programs[folder / "src"], "--ignored", "on_gpu_"]
    env = os.environ | stand_in.build(tmp_path)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok. 0 passed" not in done.stdout
    assert "stand-in CUDA driver:" not in done.stderr
