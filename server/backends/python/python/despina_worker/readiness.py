"""Asks a model's `is_ready` once a second, on a thread that holds up nothing else."""

from __future__ import annotations

import reprlib
import threading
import time
from collections.abc import Callable
from types import CoroutineType
from typing import Any

import numpy as np

from . import pacing, side
from .errors import text

INTERVAL = 1.0
# As in Triton, an answer that takes longer than this is a no.
TIME_LIMIT = 5.0
MAX_REASON_LENGTH = 1000


class Readiness:
    def __init__(self, is_ready: Callable[[], Any], settled: Callable[[Any], Any]) -> None:
        """`settled` runs a coroutine on the model's event loop. The model is not ready for now."""
        self.is_ready = is_ready
        self.settled = settled
        self.stopped = threading.Event()
        side.get().tell({"expect_readiness": None})

    def start(self) -> None:
        threading.Thread(target=self.watch, name="despina", daemon=True).start()

    def watch(self) -> None:
        while not self.stopped.is_set():
            problem = self.problem()
            side.get().tell({"readiness": problem and text(problem[:MAX_REASON_LENGTH])})
            self.stopped.wait(INTERVAL)

    def problem(self) -> str | None:
        began = time.monotonic()
        try:
            verdict = self.is_ready()
            if type(verdict) is CoroutineType:
                pacing.loop_is_wanted.set()
                verdict = self.settled(verdict)
        except BaseException as raised:
            return f"is_ready() raised {raised!r}"
        finally:
            pacing.loop_is_wanted.clear()
        if time.monotonic() - began > TIME_LIMIT:
            return f"is_ready() took longer than {TIME_LIMIT:g} s"
        if not isinstance(verdict, (bool, np.bool_)):
            return f"is_ready() must return True or False, not {reprlib.repr(verdict)}"
        return None if verdict else "is_ready() gave False"
