"""Decides how long a response sender waits for a caller that is not reading.

A thread that serves only one request waits for as long as it takes. A thread that other requests
need too goes on sending, up to the server's limit on what a stream may leave unread. At that limit
it waits as well. The request then fails if it holds up another request and its caller has stalled.
The server's `src/process/backpressure.rs` does the counting.
"""

from __future__ import annotations

import math
import sys
import threading
import time
import weakref
from concurrent.futures import Future, wait
from typing import Any

from . import messages

# A shared thread waits this long for room before it sends anyway, if no other request needs it.
SHARED_THREAD_WAIT_SECONDS = 1.0
# A stream that is at its limit may hold up other requests for at least this long.
MIN_WAIT_AT_LIMIT_SECONDS = 2.0
# A waiting thread asks this often whether another request has come.
POLL_INTERVAL_SECONDS = 0.05

# This is set while an async `is_ready` needs the event loop.
is_ready_needs_loop = threading.Event()
# These threads were running before the first request, so none of them belongs to one request.
startup_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class ThreadHistory(threading.local):
    """Remembers whether the current thread has sent responses for more than one request."""

    first_request_key = 0
    has_served_several = False

    def record(self, request_key: int) -> None:
        if not self.first_request_key:
            self.first_request_key = request_key
        elif self.first_request_key != request_key:
            self.has_served_several = True


thread_history = ThreadHistory()


class FlowControl:
    """Makes one request's response sender wait for room in its stream."""

    def __init__(self, request_key: int) -> None:
        self.request_key = request_key
        # The server completes this once the caller has little unread, or the request has ended.
        self.room: Future[Any] | None = None
        # While other requests fill the stream, the sender must ask before each response.
        self.is_congested = False

    def wait_to_send(self, byte_size: int) -> None:
        """Returns when `byte_size` more bytes may be sent, or when the request has been failed.

        Unless the thread cannot wait, it gets at least one answer from the server. That answer also
        frees the arena blocks of earlier responses.
        """
        server = messages.get_server()
        if threading.get_ident() in server.busy_threads:
            server.send({"no_wait": (self.request_key, byte_size)})
            return
        backlog = self.ask_for_backlog(byte_size)
        if backlog["has_room"]:
            return
        has_waited_before = self.room is not None and not self.room.done()
        if self.room is None or not has_waited_before:
            self.room = server.ask_with_future({"room": self.request_key})

        # The wait before sending without room depends on what else needs this thread.
        thread = threading.current_thread()
        is_in_loop = has_running_loop()
        pool_queue = None if is_in_loop else thread_pool_queue(thread)
        if pool_queue is not None:
            max_wait = math.inf
        elif is_in_loop:
            max_wait = 0.0
        elif thread_history.has_served_several or thread in startup_threads:
            max_wait = 0.0 if has_waited_before else SHARED_THREAD_WAIT_SECONDS
        else:
            self.room.result()
            return

        started_at = time.monotonic()
        while True:
            others_wait = backlog["others_wait"] if pool_queue is None else not pool_queue.empty()
            if is_in_loop and is_ready_needs_loop.is_set():
                others_wait = True
            waited = time.monotonic() - started_at
            if self.room.done():
                return
            if not backlog["at_limit"] and (others_wait or waited >= max_wait):
                return
            if others_wait and waited >= MIN_WAIT_AT_LIMIT_SECONDS and backlog["has_stalled"]:
                server.send({"overflow": self.request_key})
                return
            wait([self.room], POLL_INTERVAL_SECONDS)
            backlog = self.ask_for_backlog(byte_size)

    def ask_for_backlog(self, byte_size: int) -> dict[str, bool]:
        """Returns the fields of the server's `BacklogReport` for this request."""
        message = {"backlog": (self.request_key, byte_size)}
        backlog: dict[str, bool] = messages.get_server().ask(message)
        self.is_congested = backlog["congested"]
        return backlog


def has_running_loop() -> bool:
    # asyncio is not imported here, since that is slow and most models never need it.
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


def thread_pool_queue(thread: threading.Thread) -> Any:
    """Returns the work queue of the ThreadPoolExecutor that owns `thread`, or None if none does."""
    pool_module = sys.modules.get("concurrent.futures.thread")
    return getattr(pool_module, "_threads_queues", {}).get(thread)
