"""Tests the smaller commands, flags from the environment, and the layout that a wheel installs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DESPINA, UNBATCHED, despina, identity, json_body, write_model


def environment(changes):
    return {key: value for key, value in (os.environ | changes).items() if value is not None}


def test_doctor_shows_what_it_found_and_how_to_get_the_rest(without_onnxruntime):
    found = despina("doctor").stdout
    assert all(
        words in found
        for words in (os.environ["ORT_DYLIB_PATH"], sys.prefix, "numpy 2", "portable")
    )
    bare = despina("doctor", env=environment(without_onnxruntime))
    assert bare.returncode == 0
    assert all(
        words in bare.stdout for words in ("despina install onnxruntime", "no python3 on the PATH")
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


def service_variables(name):
    """Returns the variables that Kubernetes sets in each pod for a Service with one named port."""
    prefix, link = name.upper().replace("-", "_"), "tcp://127.0.0.1:8000"
    suffixes = {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": "8000",
        "SERVICE_PORT_HTTP": "8000",
        "PORT": link,
        "PORT_8000_TCP": link,
        "PORT_8000_TCP_PROTO": "tcp",
        "PORT_8000_TCP_PORT": "8000",
        "PORT_8000_TCP_ADDR": "127.0.0.1",
    }
    return {f"{prefix}_{suffix}": value for suffix, value in suffixes.items()}


def test_the_variables_of_kubernetes_services_do_not_stop_the_start(repository, tmp_path):
    flags = re.findall(r"--([a-z-]+)-port\b", despina("serve", "--help").stdout)
    assert {"http", "grpc", "metrics"} <= set(flags)
    env = {}
    for name in ["despina", *(f"despina-{flag}" for flag in flags)]:
        env |= service_variables(name)
    # The flags are read before the repository, so its error shows that they were taken.
    run = despina("serve", f"--model-repository={tmp_path / 'absent'}", env=environment(env))
    assert (run.returncode, "absent" in run.stderr, "DESPINA_" in run.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DESPINA_THREADS", "many"),
        ("DESPINA_MODEL_CONTROL_MODE", "sometimes"),
        ("DESPINA_EXIT_ON_ERROR", ""),
        ("DESPINA_TLS_CERT", "without-a-key.pem"),
        ("DESPINA_BACKEND_CONFIG", "onnxruntime,colour=red"),
    ],
)
def test_a_bad_value_from_the_environment_names_its_variable(repository, name, value):
    ports = {f"DESPINA_{service}_PORT": "0" for service in ("HTTP", "GRPC", "METRICS")}
    env = environment(ports | {"DESPINA_MODEL_REPOSITORY": str(repository), name: value})
    run = despina("serve", env=env)
    assert run.returncode
    assert f"the environment sets {name};" in run.stderr


def test_infer_reads_json_as_it_is_saved(start, repository, tmp_path):
    write_model(repository, "m", identity(), UNBATCHED)
    write_model(repository, "text", identity("string"), UNBATCHED)
    url, file = f"--url={start().address['gRPC']}", tmp_path / "request.json"

    def infer(model, content):
        file.write_bytes(content)
        run = despina("infer", url, model, file)
        return run.stderr or json.dumps(json.loads(run.stdout)["outputs"][0]["data"])

    numbers = "[NaN, Infinity, -Infinity, 1.5]"
    request = json.dumps(json_body(json.loads(numbers), shape=[4.0]), indent=1).replace(
        "\n", "\r\n"
    )
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert infer("m", f"\ufeff{request}".encode(encoding)) == numbers
    assert infer("m", f'{{"X": {numbers}}}'.encode()) == numbers
    assert "[NaN,1.5]" in despina("infer", url, "m", "X=[NaN, 1.5]").stdout
    texts = json.dumps(["NaN", 'a "NaN" \\', "Infinity", "\u00e9"])
    assert infer("text", f'{{"X": {texts}}}'.encode("utf-16")) == texts
    assert "NaN" in infer("text", b'{"X": ["a", NaN]}').partition("error:")[2]
    assert "save it as UTF-8" in infer("text", '{"X": ["\u00e9"]}'.encode("cp1252"))
    assert "save it as UTF-8" in infer("m", request.encode("utf-16-le"))
    assert "column 12" in infer("m", b'{"X": [NaN,]}')
