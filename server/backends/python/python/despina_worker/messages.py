"""The message socket, on which any thread may talk to the server at any time.

The server's `src/process/messages.rs` lists the messages.
"""

from __future__ import annotations

import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .errors import TritonModelException
from .wire import FrameBuilder, FrameChannel

# An answer is an error and a value. The error is None, or a code and a message.
Answer = tuple[Any, Any]
# A callback takes an answer's error and value, and the blob that holds its small tensors.
AnswerCallback = Callable[[Any, Any, bytearray], None]

# This is None in a process that the model has started, which must not use the socket.
current_server: ServerConnection | None = None


def get_server() -> ServerConnection:
    if current_server is None:
        raise TritonModelException("only a model's own process can call the server")
    return current_server


def send_if_connected(message: Any) -> None:
    """Sends a message from a finaliser or a hook, which also run in the model's child processes."""
    if current_server:
        current_server.send(message)


def disconnect() -> None:
    global current_server
    current_server = None


os.register_at_fork(after_in_child=disconnect)


class ServerConnection:
    """Sends messages to the server, and receives answers and notifications on a listener thread."""

    def __init__(self, channel: FrameChannel) -> None:
        self.channel = channel
        self.write_lock = threading.Lock()
        self.messages_sent = 0
        self.message_ids = itertools.count(1)
        self.callbacks: dict[int, AnswerCallback] = {}
        # These response senders have asked whether they are cancelled. The key is their request's.
        self.cancellation_watchers: weakref.WeakValueDictionary[int, Any] = (
            weakref.WeakValueDictionary()
        )
        # This counts the times that the server has reported a congested stream. Each time, every
        # response sender asks for room, since only the server knows which requests share a stream.
        self.congestion_count = 0
        # A finaliser may run at any point, even on the listener thread or in the middle of `send`.
        # Such a thread would deadlock if it waited for the socket. So it is listed here, and its
        # messages are deferred to another thread.
        self.busy_threads: set[int] = set()
        self.deferred: queue.SimpleQueue[tuple[Any, FrameBuilder | None, int]] = queue.SimpleQueue()
        for target in (self.listen, self.send_deferred):
            threading.Thread(target=target, name="despina", daemon=True).start()

    def send(self, message: Any, builder: FrameBuilder | None = None, message_id: int = 0) -> None:
        """Sends a message, with the tensors in `builder`. It does not wait for an answer."""
        thread = threading.get_ident()
        if thread in self.busy_threads:
            self.deferred.put((message, builder, message_id))
            return
        arena = self.channel.arena
        released = []
        self.busy_threads.add(thread)
        try:
            if arena.released and arena.release_lock.acquire(blocking=False):
                released = arena.take_released()
                arena.release_lock.release()
            with self.write_lock:
                self.channel.send((message_id, message), builder.blob if builder else b"", released)
                self.messages_sent += 1
        finally:
            self.busy_threads.remove(thread)

    def ask_with_callback(
        self, message: Any, callback: AnswerCallback, builder: FrameBuilder | None = None
    ) -> int:
        """Sends a message that is to be answered, and returns its id.

        The callback runs on the listener thread, so it must not wait for the server.
        """
        message_id = next(self.message_ids)
        self.callbacks[message_id] = callback
        self.send(message, builder, message_id)
        return message_id

    def ask_with_future(self, message: Any, builder: FrameBuilder | None = None) -> Future[Answer]:
        future: Future[Answer] = Future()
        self.ask_with_callback(
            message, lambda error, value, _blob: future.set_result((error, value)), builder
        )
        return future

    def ask(self, message: Any, builder: FrameBuilder | None = None) -> Any:
        """Sends a message and waits. Returns the answer's value, or raises its error."""
        if threading.get_ident() in self.busy_threads:
            raise TritonModelException("a finaliser or a signal handler cannot wait for the server")
        error, value = self.ask_with_future(message, builder).result()
        if error:
            _code, error_message = error
            raise TritonModelException(error_message)
        return value

    def listen(self) -> None:
        self.busy_threads.add(threading.get_ident())
        while True:
            self.handle_frame(*self.channel.receive())

    def handle_frame(self, operation: str, argument: Any, blob: bytearray) -> None:
        if operation == "answer":
            message_id, error, value = argument
            self.callbacks.pop(message_id)(error, value, blob)
        elif operation == "congested":
            self.congestion_count += 1
        elif operation == "cancelled" and (sender := self.cancellation_watchers.get(argument)):
            sender._is_cancelled = True

    def send_deferred(self) -> None:
        while True:
            self.send(*self.deferred.get())
