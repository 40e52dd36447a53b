"""The files in deploy/ fit their schemas, and their command lines make a cluster."""

import contextlib
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from clusters import await_workers, complete, metric, write_llm
from harness import (
    DESPINA,
    ROOT,
    UNBATCHED,
    Server,
    despina,
    eventually,
    floats,
    times,
    write_model,
)

DEPLOY = ROOT / "deploy"


def documents(*names):
    return [
        manifest for name in names for manifest in yaml.safe_load_all((DEPLOY / name).read_text())
    ]


def manifests(kind=None):
    names = documents("kubernetes/kustomization.yaml")[0]["resources"]
    everything = documents(*(f"kubernetes/{name}" for name in names))
    return [manifest for manifest in everything if kind in (None, manifest["kind"])]


def validate(document):
    kubernetes_validate.validate(document, "1.33", strict=True)


def test_the_files_fit_their_schemas():
    (runtime,) = documents("kserve-runtime.yaml")
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": runtime["spec"]["containers"]}}
    for document in [*manifests(), pod]:
        validate(document)
    pod["spec"]["containers"][0]["readinessProb"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(pod)
    check = ["check-jsonschema", "--builtin-schema=vendor.compose-spec", DEPLOY / "compose.yaml"]
    subprocess.run(check, check=True)


def test_each_pod_is_given_the_time_that_its_server_takes_to_stop():
    help = despina("serve", "--help").stdout
    default = int(re.search(r"--exit-timeout-secs.*?default: (\d+)", help, re.DOTALL)[1])
    (runtime,) = documents("kserve-runtime.yaml")
    pods = [
        runtime["spec"],
        *(deployment["spec"]["template"]["spec"] for deployment in manifests("Deployment")),
    ]
    for pod in pods:
        (container,) = pod["containers"]
        flag = re.search(r"--exit-timeout-secs=(\d+)", " ".join(container["args"]))
        hook = container.get("lifecycle", {}).get("preStop")
        seconds = (int(flag[1]) if flag else default) + (
            int(hook["exec"]["command"][1]) if hook else 0
        )
        assert seconds < pod.get("terminationGracePeriodSeconds", 30)


def test_the_kserve_runtime_takes_the_flags_that_kserve_adds_for_triton(start, repository):
    (runtime,) = documents("kserve-runtime.yaml")
    assert runtime["metadata"]["annotations"]["serving.kserve.io/server-type"] == "tritonserver"
    (container,) = runtime["spec"]["containers"]
    flags = [flag for flag in container["args"][1:] if not re.search("-port=|-repository=", flag)]
    flags.append("--model-control-mode=explicit")
    with socket.create_server(("127.0.0.1", 0)) as collector:
        settings = ["mode=opentelemetry", "level=TIMESTAMPS"]
        settings.append(f"opentelemetry,url=http://127.0.0.1:{collector.getsockname()[1]}")
        settings.append("opentelemetry,resource=service.name=m-predictor")
        server = start(
            *flags, *(word for setting in settings for word in ("--trace-config", setting))
        )
        assert server.request("GET", container["readinessProbe"]["httpGet"]["path"])[0] == 200


def test_the_pods_form_a_cluster_and_have_what_is_probed_and_scaled_on(cluster, repository):
    model, members = write_llm(repository), {}
    for deployment in manifests("Deployment"):
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        name = deployment["metadata"]["name"]
        fields = {"metadata.name": name, "status.podIP": "127.0.0.1"}
        own = {e["name"]: fields[e["valueFrom"]["fieldRef"]["fieldPath"]] for e in container["env"]}
        local = {"DESPINA_NATS_URL": cluster.nats.url, "DESPINA_DATA_PLANE_PORT": "0"}
        assert {*local, "MODEL"} == {*manifests("ConfigMap")[0]["data"]}
        flags = [flag.replace("$(MODEL)", f"m={model}") for flag in container["args"][1:]]
        member = Server(cluster.folder, None, flags, own | local)
        members[name] = cluster.cleanup.enter_context(contextlib.closing(member))
        member.wait_until_listening()
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert member.request("GET", container[probe]["httpGet"]["path"])[0] == 200
    gateway = members["despina-gateway"]
    await_workers(gateway, 2)
    assert complete(gateway, "a" * 300, max_tokens=2)[0] == "despina-decode"
    assert metric(gateway, "cluster_splits_total") == 1
    for scaler in manifests("HorizontalPodAutoscaler"):
        page = members[scaler["spec"]["scaleTargetRef"]["name"]].metrics()
        assert all(
            f"\n{rule['pods']['metric']['name']}{{" in page for rule in scaler["spec"]["metrics"]
        )


def test_the_script_starts_a_cluster_and_leaves_no_process(repository, tmp_path):
    write_model(repository, "m", times(2), UNBATCHED)
    ports = {f"DESPINA_{service}_PORT": "0" for service in ("HTTP", "GRPC", "METRICS")}
    server = Server.__new__(Server)
    server.log_path, server.cleanup = tmp_path / "log", contextlib.ExitStack()
    with server.log_path.open("wb") as log, server.cleanup:
        command = [DEPLOY / "local-cluster", f"--model-repository={repository}"]
        env = os.environ | ports | {"DESPINA": DESPINA}
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as server.process:
            try:
                await_workers(server.wait_until_listening(), 2)
                assert server.grpc.y("m", floats(3)).tolist() == [6]
            finally:
                server.process.terminate()
    workers = re.findall(r"as process (\d+)", server.log())
    assert len(workers) == 2
    eventually(lambda: not any(Path("/proc", pid).exists() for pid in workers))


def test_the_dashboard_plots_metrics_that_exist(cluster, start):
    write_llm(cluster.repository)
    worker, gateway = cluster.worker("w"), cluster.gateway()
    await_workers(gateway, 1)
    servers = (worker, gateway, start("--model-control-mode=on-demand"))
    served = set(re.findall(r"^\w+", "".join(member.metrics() for member in servers), re.MULTILINE))
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    for query in [target["expr"] for panel in panels for target in panel["targets"]]:
        assert set() < set(re.findall(r"(?:nv|despina)_\w+", query)) <= served, query
