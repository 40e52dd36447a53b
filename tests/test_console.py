"""Tests the page at /ui in Chromium, and the OpenAPI description with schemathesis."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import pytest
from clusters import await_workers, write_llm
from encoders import write_encoder
from harness import UNBATCHED, floats, times, write_model
from llms import write_reciter
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=document.title=1>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "run tests/setup"
    with sync_playwright() as playwright:
        # Nothing but the server can be reached, as on a machine that is offline.
        offline = (
            "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        )
        yield playwright.chromium.launch(
            executable_path=program, args=[offline, "--no-proxy-server"]
        )


@pytest.fixture
def page(browser):
    with contextlib.closing(browser.new_page()) as page:
        yield page
        assert not page.page_errors()


def send(page, model, text=None):
    with page.expect_response(re.compile("/v2/models/")):
        page.select_option("#target", model)
    if text:
        expect(page.locator("#kind")).to_have_value("Chat")
        page.fill("#request", text)
    else:
        expect(page.locator("#request")).to_have_value(re.compile("inputs"))
    page.click("#send")


def test_the_page_asks_for_a_key_shows_models_and_tries_them(start, repository, page):
    write_model(repository, "triple", times(3), UNBATCHED)
    write_model(repository, MARKUP, times(3), f'backend: "{MARKUP}"')
    write_reciter(repository / "chat/1", "1<b>c</s>")
    server = start("--api-key=k", "--exit-on-error=false")
    page.goto(f"http://{server.address['HTTP']}/ui/")
    for key, outcome in [("wrong", "#problem"), ("k", "main")]:
        page.fill("#key", key)
        page.keyboard.press("Enter")
        expect(page.locator(outcome)).to_be_visible()
    rows = page.locator("#models tr")
    expect(rows).to_contain_text(
        [re.compile(f"{MARKUP}UNAVAILABLE.*{MARKUP}"), "chat1READY", "triple1READY"]
    )
    send(page, "triple")
    expect(page.locator("#answer")).to_contain_text('"data":[3.0]')
    send(page, "chat", "1")
    expect(page.locator("#answer")).to_have_text("<b>c")
    assert (page.title(), page.locator("img, b").count()) == ("Despina", 0)
    server.grpc.y("triple", floats(1), headers={"authorization": "Bearer k"})
    expect(rows.last.locator("td").nth(4)).to_have_text("2")
    for title in ("Requests a second", "Mean latency", "Tokens a second"):
        expect(page.locator("figure", has_text=title).locator("small")).not_to_have_text("Peak 0")
    server.close()
    expect(page.locator("#problem")).to_contain_text("does not answer")


def test_a_gateway_shows_its_members(cluster, page):
    write_llm(cluster.repository)
    cluster.worker("first")
    gateway = cluster.gateway("--worker-name=gate")
    await_workers(gateway, 1)
    page.goto(f"http://{gateway.address['HTTP']}/ui")
    expect(page.locator("#members tr")).to_contain_text(["firstworker127.0.0.1", "gategateway"])


def test_a_real_browser_cannot_be_turned_against_a_keyless_server(start, repository, page):
    write_model(repository, "m", times(3), UNBATCHED)
    server, other = start(), start()
    body = json.dumps({"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]})
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => 0)"
    rebound = server.address["HTTP"].replace("127.0.0.1", "rebound.test")
    for origin, target, count in [
        (other.address["HTTP"], server.address["HTTP"], 0),
        (rebound, rebound, 0),
        (server.address["HTTP"], server.address["HTTP"], 1),
    ]:
        page.goto(f"http://{origin}/v2")
        page.evaluate(post, [f"http://{target}/v2/models/m/infer", body])
        assert server.metric("count", "m") == count


def test_schemathesis_finds_no_failure_of_ours_and_no_answer_outside_the_description(
    start, repository, tmp_path
):
    write_model(repository, "triple", times(3), UNBATCHED)
    write_reciter(repository / "chat/1", "1abc</s>", context=64)
    write_encoder(repository / "embed/1", "bert")
    server = start("--model-control-mode=on-demand")
    described = json.loads(server.request("GET", "/openapi.json")[1])
    # With real names, requests get past the first check.
    schemas, names = described["components"]["schemas"], {"enum": ["chat", "embed", "triple"]}
    for request in (
        "Sampling",
        "ResponsesRequest",
        "EmbeddingsRequest",
        "RerankRequest",
        "TokenizeRequest",
        "DetokenizeRequest",
    ):
        schemas[request]["properties"]["model"] = names
    for operation in [
        operation for path in described["paths"].values() for operation in path.values()
    ]:
        for parameter in operation["parameters"]:
            parameter["schema"] = {"model": names, "version": {"enum": [1]}}.get(
                parameter["name"], parameter["schema"]
            )
    (tmp_path / "openapi.json").write_text(json.dumps(described))
    # 501 is for a feature that is switched off or missing, such as CUDA.
    (tmp_path / "schemathesis.toml").write_text(
        '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", "501"]'
    )
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [
        "schemathesis",
        "run",
        "openapi.json",
        f"--url=http://{server.address['HTTP']}",
        f"--checks={checks}",
    ]
    command += [
        "--phases=fuzzing",
        f"--max-examples={os.environ.get('EXAMPLES_PER_ROUTE', 8)}",
        "--seed=1",
        "--suppress-health-check=all",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert "panicked" not in server.log()
