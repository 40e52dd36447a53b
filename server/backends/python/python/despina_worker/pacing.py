"""Decides how long a sender waits for a caller that is not reading.

A thread that serves only that request waits for as long as it takes. Any other runs ahead, up to
the server's limit on what a stream holds. There it waits too, until that holds up another request
and the caller has stopped reading.
"""

from __future__ import annotations

import math
import sys
import threading
import time
import weakref
from concurrent.futures import Future, wait
from typing import Any

from . import side

# How long a shared thread waits for room before it runs ahead, if no other request needs it.
ROOM_PATIENCE = 1.0
# A stream that is at its limit may hold up other requests for at least this long.
LIMIT_PATIENCE = 2.0
# How often a waiting thread asks whether another request has come.
ASK_INTERVAL = 0.05

# It is set while an async `is_ready` needs the event loop.
loop_is_wanted = threading.Event()
# The threads that were running before the first request, and so are no one request's.
standing_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class History(threading.local):
    """Which requests a thread has sent responses for."""

    first_key = 0
    has_served_others = False

    def note(self, key: int) -> None:
        if not self.first_key:
            self.first_key = key
        elif self.first_key != key:
            self.has_served_others = True


history = History()


class Pacer:
    """For one request."""

    def __init__(self, key: int) -> None:
        self.key = key
        # The server answers this once the caller has little unread, or the request is over.
        self.room: Future[Any] | None = None
        # Other requests fill its stream, so it must ask before each response.
        self.is_crowded = False

    def wait(self, byte_size: int) -> None:
        """Returns when that many bytes may be sent.

        It hears from the server at least once, which also frees the blocks of earlier responses.
        """
        server = side.get()
        if threading.get_ident() in server.busy:
            return server.tell({"unpaced": (self.key, byte_size)})
        backlog = self.ask(byte_size)
        if backlog["has_room"]:
            return
        is_behind = self.room is not None and not self.room.done()
        if self.room is None or not is_behind:
            self.room = server.ask_later({"room": self.key})
        thread = threading.current_thread()
        is_in_loop = has_running_loop()
        pool_queue = None if is_in_loop else queue_of_pool(thread)
        if pool_queue is not None:
            patience = math.inf
        elif is_in_loop or history.has_served_others or thread in standing_threads:
            patience = 0.0 if is_in_loop or is_behind else ROOM_PATIENCE
        else:
            self.room.result()
            return
        began = time.monotonic()
        while True:
            others_wait = backlog["others_wait"] if pool_queue is None else not pool_queue.empty()
            others_wait |= is_in_loop and loop_is_wanted.is_set()
            waited = time.monotonic() - began
            if self.room.done() or (not backlog["is_full"] and (others_wait or waited >= patience)):
                return
            if others_wait and waited >= LIMIT_PATIENCE and backlog["has_stopped"]:
                return server.tell({"overflow": self.key})
            wait([self.room], ASK_INTERVAL)
            backlog = self.ask(byte_size)

    def ask(self, byte_size: int) -> dict[str, bool]:
        backlog: dict[str, bool] = side.get().ask({"backlog": (self.key, byte_size)})
        self.is_crowded = backlog["is_crowded"]
        return backlog


def has_running_loop() -> bool:
    # Most models never import it.
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


def queue_of_pool(thread: threading.Thread) -> Any:
    """The work that waits for a ThreadPoolExecutor's threads, if this is one of them."""
    pools = sys.modules.get("concurrent.futures.thread")
    return getattr(pools, "_threads_queues", {}).get(thread)
