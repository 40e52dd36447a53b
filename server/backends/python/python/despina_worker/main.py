"""The worker's main thread, which runs the server's commands on the model, one at a time."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import CoroutineType
from typing import Any

from . import backpressure, imports, loading, messages, writes
from .arena import Arena
from .config import ModelConfig
from .errors import TritonError, TritonModelException
from .logger import Logger
from .readiness import ReadinessMonitor
from .requests import RELEASE_RESCHEDULE, InferenceRequest, batch_tenant
from .responses import FINAL, InferenceResponse
from .wire import FrameBuilder, FrameChannel

# With more output names than this, building a set is quicker than searching the list.
MAX_SEARCHED_OUTPUTS = 8


def serve(
    command_socket: int,
    result_socket: int,
    message_socket: int,
    arena_descriptor: int,
    arena_capacity: int,
) -> None:
    """Runs commands until `finalize`, and then ends the process."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    arena = Arena(arena_descriptor, arena_capacity)
    channel = FrameChannel(command_socket, result_socket, arena)
    server = messages.ServerConnection(FrameChannel(message_socket, message_socket, arena))
    messages.current_server = server
    runner = ModelRunner(channel)
    operation = ""
    while operation != "finalize":
        operation, argument, blob = channel.receive()
        builder = FrameBuilder(arena, may_alias_inputs=True)
        error = None
        value = None
        try:
            if operation == "execute":
                value = runner.execute(argument, blob, builder)
            else:
                value = getattr(runner, operation)(*argument)
        except BaseException as raised:
            builder.discard()
            error = report_exception(raised)._to_wire()
        if messages.current_server is None:
            # The model has forked, and this is the child, which must not answer the server.
            os._exit(0)

        released = []
        if arena.released or builder.aliases:
            # If there are aliases, `execute` has already taken the lock.
            if not builder.aliases:
                arena.release_lock.acquire()
            released = arena.take_released()
            builder.copy_kept_aliases(released)
            arena.release_lock.release()
        channel.send((server.messages_sent, error, value), builder.blob, released)
        # The monitor starts only now, since an `is_ready` that never releases the GIL would
        # otherwise hold back the result of `initialize`.
        if operation == "initialize" and runner.readiness_monitor:
            runner.readiness_monitor.start()

    # The process ends as an interpreter usually does, but without waiting for the model's threads.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)


def report_exception(raised: BaseException) -> TritonError:
    """Logs the model's part of the traceback, and returns its last line as the caller's error."""
    lines = traceback.format_exception(type(raised), raised, raised.__traceback__)
    model_lines = [
        line for line in lines if "despina_worker" not in line and "<frozen " not in line
    ]
    if any(line.startswith("  File") for line in model_lines):
        Logger.log_error("".join(model_lines).rstrip())
    if isinstance(raised, TritonModelException):
        return TritonError(str(raised))
    return TritonError(f"{type(raised).__name__}: {raised}")


class ModelRunner:
    """Holds the model. Each of the server's commands calls the method that has its name.

    The commands are `check`, `load`, `complete`, `initialize`, `execute` and `finalize`.
    """

    def __init__(self, channel: FrameChannel) -> None:
        self.channel = channel
        self.is_decoupled = False
        self.is_iterative = False
        self.last_request_key = 0
        self.model_class: Any = None
        self.model: Any = None
        self.readiness_monitor: ReadinessMonitor | None = None
        # The event loop for the model's async methods has its own thread, and starts on first use.
        self.loop: Any = None
        self.loop_lock = threading.Lock()
        # These futures are kept here because the loop itself holds its tasks only weakly.
        self.background_executions: set[Future[Any]] = set()

    check = staticmethod(loading.check_script)

    def load(
        self, script: str, package: str, version_folder: str, import_folders: list[list[str]]
    ) -> None:
        """Imports the model. Each of `import_folders` is a folder and the server's copy of it."""
        imports.install_external_source_hook()
        writes.watch([folder for folder, _copy in import_folders])
        loading.version_folder = version_folder
        self.model_class = loading.import_model_class(script, package, import_folders)

    def complete(self, written_config: str) -> str | None:
        """Returns the config from `auto_complete_config` as JSON, or None without that method."""
        if not hasattr(self.model_class, "auto_complete_config"):
            return None
        config = self.model_class.auto_complete_config(ModelConfig(written_config))
        if not isinstance(config, ModelConfig):
            raise TritonModelException(
                "auto_complete_config must return the config that it is given"
            )
        return str(config)

    def initialize(self, args: dict[str, str], is_decoupled: bool, is_iterative: bool) -> Any:
        """Constructs and initialises the model.

        For the `vllm` backend, returns the tokenizer's folder, the context length and the size of
        the vocabulary. For any other model, returns None.
        """
        self.is_decoupled = is_decoupled
        self.is_iterative = is_iterative
        self.model = self.model_class()
        if hasattr(self.model, "initialize"):
            self.await_if_coroutine(self.model.initialize(args))
        backpressure.startup_threads.update(threading.enumerate())
        if callable(getattr(self.model, "is_ready", None)):
            self.readiness_monitor = ReadinessMonitor(self.model.is_ready, self.await_if_coroutine)
        return getattr(self.model, "despina_language", None)

    def finalize(self) -> None:
        if self.readiness_monitor:
            self.readiness_monitor.stopped.set()
            self.readiness_monitor = None
        # The model is released when this returns, so that its `__del__` runs before the exit.
        model = self.model
        self.model = None
        if hasattr(model, "finalize"):
            self.await_if_coroutine(model.finalize())

    def execute(
        self, wire_requests: list[Any], blob: bytearray, builder: FrameBuilder
    ) -> list[Any]:
        """Calls the model's `execute` on a batch, and returns an outcome for each request."""
        requests = []
        tenant = ""
        for wire_request in wire_requests:
            # The constructor is for BLS requests, and its checks are not needed here.
            request = InferenceRequest.__new__(InferenceRequest)
            (
                request._id,
                inputs,
                request._output_names,
                request._parameters,
                request._correlation_id,
                request._flags,
                request._timeout,
                request._trace,
                request._tenant,
                request._cache_salt,
            ) = wire_request
            if len(request._output_names) > MAX_SEARCHED_OUTPUTS:
                request._output_names = frozenset(request._output_names)
            # A batch belongs to one tenant. Only its padding rows may have none.
            tenant = request._tenant or tenant
            request._inputs = self.channel.decode_tensors(inputs, blob)
            request._is_decoupled = self.is_decoupled
            # The server numbers the requests in the same way.
            self.last_request_key += 1
            request._key = self.last_request_key
            requests.append(request)

        tenant_holder = [tenant]
        batch_tenant.set(tenant_holder)
        try:
            # The model gets its own list, which it may change.
            responses = self.model.execute(list(requests))
            if type(responses) is CoroutineType and self.is_decoupled:
                self.execute_in_background(responses, requests, tenant)
                responses = None
            elif type(responses) is CoroutineType:
                responses = self.await_if_coroutine(responses)
            if responses is None:
                responses = [None] * len(requests)
            elif self.is_decoupled:
                raise TritonModelException("a decoupled model's execute must return None")
            elif not isinstance(responses, (list, tuple)) or len(responses) != len(requests):
                given = f"{len(responses)}" if isinstance(responses, list) else f"{type(responses)}"
                raise TritonModelException(
                    f"execute must return a list of {len(requests)} responses, not {given}"
                )
            outcomes = []
            for request, response in zip(requests, responses):
                outcomes.append(self.outcome(request, response, builder))
        except BaseException:
            # The server fails the whole batch, so the response senders must send nothing more.
            for request in requests:
                request.get_response_sender()._is_closed = True
            raise
        finally:
            tenant_holder.clear()
        if builder.aliases:
            # The inputs' blocks are released as this returns, but outputs still lie in them. So no
            # other thread's message may report them before our result does. `serve` unlocks.
            self.channel.arena.release_lock.acquire()
        return outcomes

    def outcome(self, request: InferenceRequest, response: Any, builder: FrameBuilder) -> Any:
        """Returns a request's response, "open" if that comes later, or "again" to reschedule it."""
        sender = request._sender
        if request._release_flags == RELEASE_RESCHEDULE:
            if response is not None or not self.is_iterative:
                raise TritonModelException(
                    "to reschedule a request, set iterative_sequence, and return None for it"
                )
            # The request will come again, with a new response sender.
            request.get_response_sender()._is_closed = True
            return "again"
        if response is None:
            # The sender must exist, so that its finaliser ends the request if the model keeps
            # neither the request nor the sender.
            request.get_response_sender()
            return "open"
        if not isinstance(response, InferenceResponse):
            raise TritonModelException(
                f"execute must return InferenceResponses, not {type(response)}"
            )
        if sender:
            sender._is_closed = True
        return {"response": response._to_wire(builder, request._output_names)}

    def execute_in_background(
        self, execution: Coroutine[Any, Any, Any], requests: list[InferenceRequest], tenant: str
    ) -> None:
        """Runs a decoupled model's async `execute` on the loop, so the next batch can begin."""

        async def run() -> None:
            tenant_holder = [tenant]
            batch_tenant.set(tenant_holder)
            try:
                await execution
            except BaseException as raised:
                failure = InferenceResponse(error=report_exception(raised))
                for request in requests:
                    sender = request.get_response_sender()
                    if not sender._is_closed:
                        sender.send(failure, FINAL)
            finally:
                tenant_holder.clear()

        future = self.run_on_loop(run)
        self.background_executions.add(future)
        future.add_done_callback(self.background_executions.discard)

    def await_if_coroutine(self, value: Any) -> Any:
        """Takes what a model's method returned. If that is a coroutine, waits for its result."""

        async def run() -> tuple[Any, BaseException | None]:
            try:
                return await value, None
            except BaseException as raised:
                # Exceptions are returned, because a SystemExit that escaped would end the loop.
                return None, raised

        if type(value) is not CoroutineType:
            return value
        result, raised = self.run_on_loop(run).result()
        if raised is not None:
            raise raised
        return result

    def run_on_loop(self, function: Callable[[], Coroutine[Any, Any, Any]]) -> Future[Any]:
        # asyncio is imported late, because that takes as long as all the rest of the start.
        import asyncio

        with self.loop_lock:
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                threading.Thread(target=self.loop.run_forever, name="despina", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(function(), self.loop)
