"""Marks a test as the one that exceeds a row of docs/limits.md, and caps what it may cost."""

import contextlib
import os
import re
import signal
import threading
from pathlib import Path

import pytest

PF_FORKNOEXEC = 0x40


def exceeds(*rows, megabytes=512, seconds=120):
    """Marks a test as exceeding the rows of docs/limits.md whose first cells begin with `rows`.

    The test fails if it takes more than `seconds`, or if the processes that it starts ever hold
    more than `megabytes` together. The time only ends a test that hangs, so it is generous.
    """

    def mark(test):
        test = pytest.mark.exceeds(*rows, megabytes=megabytes)(test)
        return pytest.mark.timeout(seconds, func_only=True)(test)

    return mark


def status_kilobytes(pid, field):
    """Returns a field of /proc/PID/status, or 0 if the process has ended."""
    with contextlib.suppress(OSError, TypeError):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(re.search(rf"^{field}:\s*(\d+)", status, re.MULTILINE)[1])
    return 0


def has_own_program(pid):
    """Returns false between `fork` and `exec`, when a process shows its parent's memory."""
    with contextlib.suppress(OSError):
        flags = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6])
        return not flags & PF_FORKNOEXEC
    return False


def held_megabytes(pid):
    """Returns resident memory without mapped files, which the kernel can take back."""
    return (status_kilobytes(pid, "RssAnon") + status_kilobytes(pid, "RssShmem")) >> 10


def descendants(pid):
    """Returns the ids of all processes below `pid`. Any of them may end during the search."""
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []
    children = []
    for thread in threads:
        with contextlib.suppress(OSError):
            children += map(int, (thread / "children").read_text().split())
    return children + [below for child in children for below in descendants(child)]


@contextlib.contextmanager
def memory_cap(megabytes):
    """Kills the processes started within it once they hold too much, as a cgroup would.

    For a process that was already running, such as a file's shared server, only growth counts.
    Only this pytest process's descendants count, so tests in other processes have no effect.
    """
    before = {pid: held_megabytes(pid) for pid in descendants(os.getpid())}
    is_over = threading.Event()
    excess = []

    def watch():
        while not is_over.wait(0.02):
            processes = filter(has_own_program, descendants(os.getpid()))
            growth = {pid: held_megabytes(pid) - before.get(pid, 0) for pid in processes}
            if sum(growth.values()) > megabytes:
                excess.append(sum(growth.values()))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(max(growth, key=growth.get), signal.SIGKILL)
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        assert not excess, f"the test's processes held {excess[0]} MB, over its cap of {megabytes}"
