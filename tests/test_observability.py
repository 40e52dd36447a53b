"""Tests what monitoring tools see: health, reflection, metrics and settings."""

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import WAIT_SECONDS, floats, identity, write_model
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

Status = health_pb2.HealthCheckResponse
ODD_NAME = 'say "hi"'


def populate(repository):
    tags = 'metric_tags { key: "team" value: "a,b" }'
    write_model(repository, ODD_NAME, identity(dims="n, 1"), tags)


def test_grpc_health_follows_readiness(start):
    server = start()
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(health_pb2.HealthCheckRequest()).status == Status.SERVING
        changes = health.Watch(health_pb2.HealthCheckRequest(), timeout=WAIT_SECONDS)
        assert next(changes).status == Status.SERVING
        server.process.terminate()
        assert next(changes).status == Status.NOT_SERVING


def test_reflection_describes_every_call_that_tritonclient_knows(server):
    name = "inference.GRPCInferenceService"
    with grpc.insecure_channel(server.address["gRPC"]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {name, "grpc.health.v1.Health"} <= set(database.get_services())
        ours = DescriptorPool(database).FindServiceByName(name)
    tritons = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    assert set(ours.methods_by_name) == set(tritons.methods_by_name)


def test_prometheus_reads_the_metrics_and_they_agree_with_the_statistics(server):
    server.grpc.y(ODD_NAME, floats([1], [2], [3]))
    families = text_string_to_metric_families(server.metrics())
    samples = {family.name: family.samples[0] for family in families}
    rows = samples["nv_inference_count"]
    assert (rows.labels, rows.value) == ({"_team": "a,b", "model": ODD_NAME, "version": "1"}, 3)
    assert samples["nv_cpu_memory_total_bytes"].value > samples["nv_cpu_memory_used_bytes"].value

    statistics = server.statistics(ODD_NAME)
    spent = {kind: value["ns"] for kind, value in statistics["inference_stats"].items()}
    assert samples["nv_inference_request_duration_us"].value == spent["success"] // 1000
    parts = ("queue", "compute_input", "compute_infer", "compute_output")
    assert 0 < sum(spent[part] for part in parts) <= spent["success"]
    assert [batch["batch_size"] for batch in statistics["batch_stats"]] == [3]


def test_trace_settings_are_checked_kept_and_warned_about(server):
    with pytest.raises(InferenceServerException, match="did you mean 'trace_rate'"):
        server.grpc.update_trace_settings(settings={"trace_count": "5", "trace_rat": "5"})
    assert server.http.get_trace_settings()["trace_count"] == "-1"
    server.grpc.update_trace_settings(settings={"trace_level": ["TIMESTAMPS"]})
    assert server.http.get_trace_settings(ODD_NAME)["trace_level"] == ["TIMESTAMPS"]
    assert "writes no traces" in server.log()
