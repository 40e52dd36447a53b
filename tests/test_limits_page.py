"""Each row of docs/limits.md has a test that exceeds it, and each such test has its row."""

import importlib
import re
import subprocess

import pytest
from harness import ROOT
from limits import exceeds

# Each item is a Rust test's file, the beginning of the row that it claims, and its name.
RUST_TESTS = [
    (path, row, name)
    for path in sorted((ROOT / "server").rglob("*.rs"))
    for row, name in re.findall(
        r'// Exceeds the limit "([^"]+)".*?fn (\w+)', path.read_text(), re.S
    )
]


def rows():
    """Returns the first cell of each row in the tables of limits, without the targets of links."""
    page = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", (ROOT / "docs/limits.md").read_text())
    tables = re.findall(r"^\| What \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    return [line.split("|")[1].strip() for table in tables for line in table.splitlines()]


def claims():
    """Returns the beginnings of the rows that tests claim to exceed.

    A Python test claims a row with `exceeds`, and a Rust test with a comment.
    """
    found = [row for _, row, _ in RUST_TESTS]
    for path in (ROOT / "tests").glob("test_*.py"):
        for name, test in vars(importlib.import_module(path.stem)).items():
            marks = getattr(test, "pytestmark", []) if name.startswith("test_") else []
            found += [row for mark in marks if mark.name == "exceeds" for row in mark.args]
    return {re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", claim) for claim in found}


def test_each_limit_has_a_test_that_exceeds_it():
    beginnings = tuple(claims())
    assert rows()
    assert [row for row in rows() if not row.startswith(beginnings)] == []


def test_each_claim_names_exactly_one_row():
    page = rows()
    assert [claim for claim in claims() if sum(row.startswith(claim) for row in page) != 1] == []


@exceeds()
@pytest.mark.parametrize(
    ("path", "name"), [pytest.param(path, name, id=name) for path, _, name in RUST_TESTS]
)
def test_a_limits_rust_test_passes_under_the_cap(unit_test_programs, path, name):
    source = next(folder for folder in path.parents if folder in unit_test_programs)
    command = [unit_test_programs[source], name]
    done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    assert "test result: ok. 1 passed" in done.stdout, done.stdout + done.stderr
