"""Calls a model's `is_ready` once a second on a thread of its own, and tells the server."""

from __future__ import annotations

import reprlib
import threading
import time
from collections.abc import Callable
from types import CoroutineType
from typing import Any

import numpy as np

from . import backpressure, messages
from .errors import to_text

INTERVAL_SECONDS = 1.0
# As in Triton, the model is not ready if `is_ready` takes longer than this.
TIMEOUT_SECONDS = 5.0
MAX_PROBLEM_LENGTH = 1000


class ReadinessMonitor:
    """From the monitor's creation until its first report, the model counts as not ready."""

    def __init__(self, is_ready: Callable[[], Any], await_coroutine: Callable[[Any], Any]) -> None:
        """`await_coroutine` runs a coroutine on the model's event loop, and returns its result."""
        self.is_ready = is_ready
        self.await_coroutine = await_coroutine
        self.stopped = threading.Event()
        messages.get_server().send({"expect_readiness": None})

    def start(self) -> None:
        threading.Thread(target=self.run, name="despina", daemon=True).start()

    def run(self) -> None:
        while not self.stopped.is_set():
            problem = self.find_problem()
            if problem is not None:
                problem = to_text(problem[:MAX_PROBLEM_LENGTH])
            messages.get_server().send({"readiness": problem})
            self.stopped.wait(INTERVAL_SECONDS)

    def find_problem(self) -> str | None:
        """Calls `is_ready`. Returns why the model is not ready, or None if it is ready."""
        started_at = time.monotonic()
        try:
            result = self.is_ready()
            if type(result) is CoroutineType:
                backpressure.is_ready_needs_loop.set()
                result = self.await_coroutine(result)
        except BaseException as raised:
            return f"is_ready() raised {raised!r}"
        finally:
            backpressure.is_ready_needs_loop.clear()
        if time.monotonic() - started_at > TIMEOUT_SECONDS:
            return f"is_ready() took longer than {TIMEOUT_SECONDS:g} s"
        if not isinstance(result, (bool, np.bool_)):
            return f"is_ready() must return True or False, not {reprlib.repr(result)}"
        return None if result else "is_ready() gave False"
