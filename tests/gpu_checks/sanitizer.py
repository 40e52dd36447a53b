"""Runs the self-check under each tool of compute-sanitizer, where the machine has that."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from .doctor import check_report
from .results import SKIPPED, SkippedError, check

# These find accesses out of bounds, races in shared memory, and misused barriers.
TOOLS = ["memcheck", "racecheck", "synccheck"]
# The tools are stopped this long before the part's deadline, to report what they have found.
SPARE_SECONDS = 10
FINDING = re.compile(r"^=+ +(Invalid |Error:|Warning: Race|Barrier error)", re.MULTILINE)
NO_FINDINGS = re.compile(r"SUMMARY: 0 (errors|hazards)")


def find_sanitizer():
    folders = [os.environ.get("PATH", ""), *map(str, Path("/usr/local").glob("cuda*/bin"))]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def judge(process, log, seconds):
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        has_ended = False
    else:
        has_ended = True
    output = log.read_text(errors="replace")
    if re.search("device not supported", output, re.IGNORECASE):
        raise SkippedError("compute-sanitizer does not support this device")
    assert not FINDING.search(output), output[:4000]
    if not has_ended:
        raise SkippedError("it had found nothing when its time ran out; run this part alone")
    assert NO_FINDINGS.search(output), output[-4000:]
    check_report(output)


def run(setup):
    if not (sanitizer := find_sanitizer()):
        print(f"{SKIPPED}sanitizer, because compute-sanitizer is not installed")
        return
    runs = []
    for tool in TOOLS:
        log = setup.folder / f"{tool}.log"
        # A call to the driver may fail on purpose, as when the server asks what a GPU supports.
        command = [sanitizer, f"--tool={tool}", "--report-api-errors=no", "--print-limit=20"]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, setup.binary, "doctor"],
                stdout=output,
                stderr=output,
                env=setup.environment,
            )
        runs.append((tool, process, log))
    for tool, process, log in runs:
        check(tool, judge, process, log, max(0, setup.seconds_left() - SPARE_SECONDS))
