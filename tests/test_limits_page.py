"""Each row of docs/limits.md has a test that exceeds it, and each such test has its row."""

import importlib
import re

from harness import ROOT


def rows():
    """The first cell of each row of the tables of limits, without links' targets."""
    page = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", (ROOT / "docs/limits.md").read_text())
    tables = re.findall(r"^\| What \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    return [line.split("|")[1].strip() for table in tables for line in table.splitlines()]


def claims():
    """How the rows begin that tests claim: with `exceeds` in Python, and with a comment in Rust."""
    found = []
    for path in (ROOT / "tests").glob("test_*.py"):
        for name, test in vars(importlib.import_module(path.stem)).items():
            marks = getattr(test, "pytestmark", []) if name.startswith("test_") else []
            found += [row for mark in marks if mark.name == "exceeds" for row in mark.args]
    for path in (ROOT / "server").rglob("*.rs"):
        found += re.findall(r'// Exceeds the limit "([^"]+)"', path.read_text())
    return {re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", claim) for claim in found}


def test_each_limit_has_a_test_that_exceeds_it():
    beginnings = tuple(claims())
    assert rows()
    assert [row for row in rows() if not row.startswith(beginnings)] == []


def test_each_claim_names_exactly_one_row():
    page = rows()
    assert [claim for claim in claims() if sum(row.startswith(claim) for row in page) != 1] == []
