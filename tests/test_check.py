"""Tests `despina check`, which validates a model repository without serving it."""

import json

import pytest
from google.protobuf import json_format, text_format
from harness import despina, identity, write_model
from tritonclient.grpc import model_config_pb2

CONFIG = """# Zażółć
name: "m"
max_batch_size : 8,
input [ { name: 'X', data_type: TYPE_FP32, dims: [ -1, 0x10 ], optional: True } ]
output: { name: "Y" reshape: { } };
sequence_batching { direct { minimum_slot_utilization: 0.1 } }
parameters [ { key: "a" value: { string_value: "1\\n" "2" } }, { key: "b" } ]
version_policy { all { } }
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_is_protobufs_own_however_the_file_was_saved(tmp_path, encoding, newline):
    (tmp_path / "config.pbtxt").write_text(CONFIG, encoding, newline=newline)
    parsed = text_format.Parse(CONFIG, model_config_pb2.ModelConfig())
    expected = json_format.MessageToDict(parsed, preserving_proto_field_name=True)
    assert json.loads(despina("check", "--json", tmp_path / "config.pbtxt").stdout) == expected


def test_a_repository_is_reported_model_by_model(repository):
    write_model(repository, "fine", identity(), "response_cache { enable: true }")
    write_model(repository, "misspelt", identity(), "\ninstance_group { kind: KIND_CUP }")
    write_model(repository, "mismatched", identity(), '\n\ninput { name: "Z" }')
    (repository / "plan/1").mkdir(parents=True)
    (repository / "plan/1/model.plan").touch()
    (repository / ".git").mkdir()
    result = despina("check", repository)
    assert (result.returncode, result.stderr) == (1, "error: 3 of 4 would not load\n")
    for expected in [
        "fine: ok\n  warning: ",
        "fine/config.pbtxt:1:1: 'response_cache' has no effect without --cache-config",
        "misspelt/config.pbtxt:2:24: 'kind' cannot be 'KIND_CUP'; did you mean 'KIND_CPU'?",
        "mismatched/config.pbtxt:3:9: the config has input 'Z', but the graph's inputs are 'X'",
        "backend 'tensorrt' (platform 'tensorrt_plan') is not supported",
    ]:
        assert expected in result.stdout


def test_a_model_may_be_named_by_its_folder_or_its_config(repository):
    folder = write_model(repository, "m", identity(), 'output { name: "Z" }')
    for path, cwd in [(folder, None), (folder / "config.pbtxt", None), (".", folder)]:
        assert "the graph's outputs are 'Y'" in despina("check", path, cwd=cwd).stdout


def test_a_lone_config_hears_of_every_unsupported_feature(tmp_path):
    file = tmp_path / "draft.pbtxt"
    file.write_text(
        'backend: "tensorrt"\nmodel_operations { op_library_filename: "a" }\n'
        "optimization { cuda { } }"
    )
    result = despina("check", file)
    assert result.returncode == 1
    for expected in [
        ":1:1: backend 'tensorrt'",
        ":2:1: 'model_operations'",
        ":3:16: 'optimization",
    ]:
        assert expected in result.stdout


def test_force_cpu_applies_to_check_too(repository):
    write_model(repository, "m", identity(), "instance_group { kind: KIND_GPU }")
    assert despina("check", repository).returncode == 1
    assert despina("check", "--force-cpu", repository).returncode == 0


def test_a_path_with_nothing_to_check_is_an_error(repository):
    assert "holds no model" in despina("check", repository).stderr
    assert despina("check", repository / "absent").returncode == 1
