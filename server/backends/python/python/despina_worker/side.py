"""The second socket, on which any thread may talk to the server at any time."""

from __future__ import annotations

import enum
import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .errors import TritonModelException, text
from .wire import Link, Parcel

MAX_LOG_LENGTH = 64 << 10

# The error or None, and the value.
Answer = tuple[Any, Any]

# There is one in a worker, and none in a process that a model has started.
current: Side | None = None


def get() -> Side:
    if current is None:
        raise TritonModelException("only a model's own process can call the server")
    return current


def forget() -> None:
    global current
    current = None


os.register_at_fork(after_in_child=forget)


class Side:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.writing, self.sent = threading.Lock(), 0
        self.numbers = itertools.count(1)
        self.waiting: dict[int, Callable[[Any, Any, bytearray], None]] = {}
        # By request, those that have asked whether they are cancelled.
        self.watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # How often the server has said that a stream is crowded. Each time, every sender asks for
        # room, since only the server knows which requests share that stream.
        self.crowdings = 0
        # A finaliser may run anywhere, even in one of these threads, which must not wait for
        # themselves. Its message is then left for another.
        self.busy: set[int] = set()
        self.deferred: queue.SimpleQueue[tuple[Any, Parcel | None, int]] = queue.SimpleQueue()
        for work in (self.listen, self.tell_deferred):
            threading.Thread(target=work, name="despina", daemon=True).start()

    def tell(self, message: Any, parcel: Parcel | None = None, number: int = 0) -> None:
        arena, unneeded, thread = self.link.arena, [], threading.get_ident()
        if thread in self.busy:
            return self.deferred.put((message, parcel, number))
        self.busy.add(thread)
        try:
            if arena.unneeded and arena.telling.acquire(blocking=False):
                unneeded = arena.take_unneeded()
                arena.telling.release()
            with self.writing:
                self.link.send((number, message), parcel.blob if parcel else b"", unneeded)
                self.sent += 1
        finally:
            self.busy.remove(thread)

    def start(
        self,
        message: Any,
        then: Callable[[Any, Any, bytearray], None],
        parcel: Parcel | None = None,
    ) -> int:
        """`then` gets the answer on the thread that listens, so it must not talk to the server."""
        number = next(self.numbers)
        self.waiting[number] = then
        self.tell(message, parcel, number)
        return number

    def ask(self, message: Any, parcel: Parcel | None = None) -> Any:
        if threading.get_ident() in self.busy:
            raise TritonModelException("a finaliser or a signal handler cannot wait for the server")
        error, value = self.ask_later(message, parcel).result()
        if error:
            raise TritonModelException(error[1])
        return value

    def ask_later(self, message: Any, parcel: Parcel | None = None) -> Future[Answer]:
        future: Future[Answer] = Future()
        self.start(message, lambda error, value, _: future.set_result((error, value)), parcel)
        return future

    def listen(self) -> None:
        self.busy.add(threading.get_ident())
        while True:
            self.hear(*self.link.receive())

    def hear(self, operation: str, argument: Any, blob: bytearray) -> None:
        if operation == "answer":
            number, error, value = argument
            self.waiting.pop(number)(error, value, blob)
        elif operation == "crowded":
            self.crowdings += 1
        elif sender := self.watched.get(argument):
            sender._is_cancelled = True

    def tell_deferred(self) -> None:
        while True:
            self.tell(*self.deferred.get())


def tell_if_ours(message: Any) -> None:
    """For a finaliser, which also runs in a process that the model has forked."""
    if current:
        current.tell(message)


class LogLevel(enum.IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


class Logger:
    LogLevel = LogLevel
    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: Any, level: int = INFO) -> None:
        if current:
            line = text(message)
            if len(line) > MAX_LOG_LENGTH:
                # A traceback has what matters at its end.
                half = MAX_LOG_LENGTH // 2
                cut = f"[{len(line) - MAX_LOG_LENGTH} characters left out]"
                line = f"{line[:half]} {cut} {line[-half:]}"
            current.tell({"log": (int(level), line)})
        elif level != Logger.VERBOSE:
            print(message, flush=True)

    @staticmethod
    def log_info(message: Any) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: Any) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: Any) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: Any) -> None:
        Logger.log(message, Logger.VERBOSE)

    log_warning = log_warn
