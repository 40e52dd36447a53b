"""despina doctor and despina completions, and the layout that a wheel installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import DESPINA, despina


def environment(changes):
    return {key: value for key, value in (os.environ | changes).items() if value is not None}


def test_doctor_shows_what_it_found_and_how_to_get_the_rest(without_onnxruntime):
    found = despina("doctor").stdout
    assert all(
        it in found for it in (os.environ["ORT_DYLIB_PATH"], sys.prefix, "numpy 2", "portable")
    )
    bare = despina("doctor", env=environment(without_onnxruntime))
    assert bare.returncode == 0
    assert all(
        it in bare.stdout for it in ("despina install onnxruntime", "no python3 on the PATH")
    )


def test_a_program_in_an_environment_uses_it_without_activation(tmp_path, without_onnxruntime):
    (tmp_path / "bin").mkdir()
    shutil.copy(Path(sys.prefix, "pyvenv.cfg"), tmp_path)
    (tmp_path / "lib").symlink_to(Path(sys.prefix, "lib"))
    (tmp_path / "bin/python3").symlink_to(Path(sys.executable).resolve())
    command = [shutil.copy(DESPINA, tmp_path / "bin/despina"), "doctor"]
    found = subprocess.check_output(command, env=environment(without_onnxruntime), text=True)
    assert f"{tmp_path}/lib/python3" in found
    assert f"{tmp_path}/bin/python3; numpy 2" in found


def test_bash_completes_flags_and_their_values():
    script = despina("completions", "bash").stdout
    for words, expected in [("--tls-ce", "--tls-cert"), ("--model-control-mode on", "on-demand")]:
        ask = f"COMP_WORDS=(despina serve {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))\n"
        ask += '_despina despina "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
        assert subprocess.check_output(["bash"], input=script + ask, text=True).strip() == expected
