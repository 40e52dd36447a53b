"""Tests API keys and CORS."""

import contextlib
import json

import openai
import pytest
from harness import UNBATCHED, despina, floats, identity, write_model
from llms import write_reciter

FLAGS = ["--api-key=one;key", "--api-key=two", "--cors-origin=https://app.example"]
RIGHT = {"authorization": "Bearer two"}
ROUTES = [
    "/",
    "/v2",
    "/v2/logging",
    "/v2/models/echo/ready",
    "/v2/models/echo/infer",
    "/v2/models/m/generate_stream",
    "/v2/repository/index",
    "/v2/systemsharedmemory/status",
    "/v2/health/live/../../repository/index",
    "/v1/models",
    "/api/chat/completions",
    "/tokenize",
]


def populate(repository):
    write_reciter(repository / "m/1", "1abc</s>")
    write_model(repository, "echo", identity(), UNBATCHED)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_needs_a_key(server, route):
    for header in [None, "Bearer one", "Bearer tw", "Bearer two2", "Basic two", "two"]:
        headers = {"Authorization": header} if header else {}
        status, answer = server.request("POST", route, b"x" * 200_000, headers)
        assert (status, b"invalid_api_key" in answer) == (401, True)


def test_health_and_metrics_need_none_and_any_right_key_works(server, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "nv_inference_count" in server.metrics()
    assert client.y("echo", floats(1), headers=RIGHT) == [1]
    assert server.openai("one;key").completions.create(model="m", prompt="1").choices[0].text
    with pytest.raises(openai.AuthenticationError) as caught:
        server.openai("three").models.list()
    assert caught.value.code == "invalid_api_key"


def test_keys_come_from_the_environment_and_from_a_file(start, tmp_path):
    (tmp_path / "keys").write_text("\ufeff# ours\r\nfirst\r\n\r\n second \r\n")
    server = start("--api-key-file", tmp_path / "keys", env={"DESPINA_API_KEY": "third"})
    for key, status in [("first", 200), ("second", 200), ("third", 200), ("", 401)]:
        assert server.request("GET", "/v2", None, {"Authorization": f"Bearer {key}"})[0] == status


def test_an_empty_key_stops_the_start(start, tmp_path):
    (tmp_path / "keys").write_text("\n")
    for flags, env in [([], {"DESPINA_API_KEY": ""}), (["--api-key-file", tmp_path / "keys"], {})]:
        server = start(*flags, env=env, wait=False)
        assert server.process.wait(60) != 0
        assert "key" in server.log()


def allowed(server, method, origin, **headers):
    with contextlib.closing(server.connect()) as connection:
        connection.request(method, "/v1/models", None, {"Origin": origin} | headers)
        response = connection.getresponse()
        names = ["Access-Control-Allow-Origin", "Access-Control-Allow-Headers"]
        return response.status, *map(response.getheader, names)


def test_only_listed_origins_may_read_answers(server, start):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    ours = "https://app.example"
    assert allowed(server, "OPTIONS", ours, **asking) == (204, ours, "x-a")
    assert allowed(server, "GET", ours) == (401, ours, None)
    assert allowed(server, "OPTIONS", f"{ours}.net", **asking) == (204, None, None)
    assert allowed(server, "GET", f"{ours}.net", **RIGHT) == (200, None, None)
    assert allowed(start(), "GET", ours) == (403, None, None)


def test_the_chat_command(server):
    url = f"--url={server.address['HTTP']}"
    talk = despina("chat", url, "--api-key=two", input="1\n\na\n/exit\n1\n")
    assert (talk.returncode, talk.stdout) == (0, "abc\nbc\n")
    refused = despina("chat", url, "hello")
    assert (refused.returncode, "pass --api-key" in refused.stderr) == (1, True)
    stats = json.loads(server.request("GET", "/v2/models/m/stats", None, RIGHT)[1])
    assert stats["model_stats"][0]["inference_count"] >= 2
