"""Runs `despina doctor`, whose self-check covers every op and every weight format."""

import subprocess

from .results import check

# Doctor prints this for a GPU on which the self-check has run to its end.
SELF_CHECK_PASSED = "self-check passed"


def check_report(report):
    assert SELF_CHECK_PASSED in report, "doctor found no GPU that passes the self-check"
    assert "self-check failed" not in report, "a GPU failed the self-check"


def run(setup):
    command = [setup.binary, "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, env=setup.environment)
    print(done.stdout + done.stderr)
    check("the self-check", check_report, done.stdout)
