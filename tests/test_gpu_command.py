"""Tries `tests/gpu` itself on the stand-in driver, so that it works when it meets a GPU."""

import os
import site
import subprocess
import sys

import pytest
from harness import DESPINA, ROOT

TORCH = ROOT / "target/venv-torch/bin/python"
# A machine that runs tests/gpu may lack these, so no part may import them.
ABSENT_PACKAGES = ["gguf", "harness"]
FAKE_SANITIZER = """#!/bin/sh
case $1 in
--tool=memcheck) printf 'self-check passed\\n========= ERROR SUMMARY: 0 errors\\n' ;;
--tool=racecheck) echo '========= Error: Race reported between Write access at 0x10' ;;
*) echo '========= Error: Device not supported.' ;;
esac
"""


def run(*arguments, python=sys.executable, env=None):
    command = [python, ROOT / "tests/gpu", *arguments]
    env = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=800, env=env)


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.mark.skipif(not TORCH.exists(), reason="tests/setup has not installed PyTorch")
def test_its_checks_pass_and_it_prints_the_targets():
    """The other parts would take a minute more. Without `--parts`, this command runs them too."""
    parts = "--parts=encoders,speed"
    env = {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    done = run(DESPINA, "--stand-in", parts, "--minutes=13", python=TORCH, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed, 0 failed, 0 skipped" in done.stdout
    rows = [line for line in done.stdout.splitlines() if line.endswith(("| Met |", "| Missed |"))]
    assert len(rows) == 5
    assert "its figures mean nothing" in done.stdout


def test_its_models_need_no_package_that_a_gpus_machine_may_lack(tmp_path):
    program = f"""
import pathlib, sys
sys.modules.update(dict.fromkeys({ABSENT_PACKAGES}))
from gpu_checks import encoders, invariance, quantizable
import families
for name in families.MODELS:
    families.quantization.dequantize(*families.text_model(name))
families.write_model(pathlib.Path(sys.argv[1]), "gpt_oss-mxfp4")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "m"], cwd=ROOT / "tests", check=True)


def test_each_finding_is_reported_whatever_other_parts_do(tmp_path):
    write_program(tmp_path / "compute-sanitizer", FAKE_SANITIZER)
    binary = write_program(
        tmp_path / "despina", "#!/bin/sh\necho 'the self-check failed'; exit 1\n"
    )
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = run(binary, "--parts=doctor,encoders,sanitizer", env=env)
    assert done.returncode == 1
    for line in [
        "FAILED   the self-check",
        "FAILED   encoders ended with status 1",
        "passed   memcheck",
        "FAILED   racecheck",
        "SKIPPED  synccheck, because compute-sanitizer does not support this device",
        "1 passed, 3 failed, 1 skipped",
    ]:
        assert line in done.stdout.splitlines(), done.stdout


def test_a_part_that_hangs_is_ended_and_fails(tmp_path):
    binary = write_program(tmp_path / "despina", "#!/bin/sh\nexec sleep 900\n")
    done = run(binary, "--parts=doctor", "--minutes=0.01")
    assert done.returncode == 1
    assert "FAILED   doctor ran out of time" in done.stdout
