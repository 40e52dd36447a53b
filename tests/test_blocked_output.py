"""A server whose output is not being read goes on serving, and stops when it is told to."""

import contextlib
import json
import os
import threading

import pytest
from harness import WAIT_SECONDS, eventually
from limits import exceeds

LONG_PATH = "/v2/" + "x" * 290


@pytest.fixture
def pipe(tmp_path):
    """Provides the path of a named pipe, and the pipe's reading end."""
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDWR), "rb") as reader:
        yield path, reader


def flood(server, count):
    with contextlib.closing(server.connect()) as connection:
        for _ in range(count):
            connection.request("GET", LONG_PATH, headers={"x-request-id": "y" * 128})
            connection.getresponse().read()


@pytest.mark.parametrize("is_flag", [False, True])
def test_a_signal_stops_a_server_whose_log_is_full(start, pipe, is_flag):
    flags = [f"--log-file={pipe[0]}"] * is_flag
    launcher = [] if is_flag else ["sh", "-c", 'exec "$@" 2>"$0"', pipe[0]]
    server = start("--log-requests", *flags, launcher=launcher)
    flood(server, 500)
    server.process.terminate()
    assert server.process.wait(WAIT_SECONDS) == 0


@exceeds("Log entries")
def test_entries_beyond_the_limit_are_dropped_and_counted(start, pipe):
    path, reader = pipe
    server = start("--log-format=json", "--log-verbose=1", f"--log-file={path}")
    count, entries = 5000, []
    flood(server, count)

    def read():
        while not entries or "dropped" not in entries[-1]["message"]:
            entries.append(json.loads(reader.readline()))

    threading.Thread(target=read, daemon=True).start()
    eventually(lambda: entries and "dropped" in entries[-1]["message"])
    dropped = int(entries[-1]["message"].split()[0])
    assert dropped > 0
    assert dropped + sum("xxx" in entry["message"] for entry in entries) == 2 * count
