"""`pb_utils.InferenceRequest`: a request to this model, or this model's BLS request to another."""

from __future__ import annotations

import enum
import json
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from . import messages
from .errors import TritonError, TritonModelException, to_text
from .responses import (
    InferenceResponse,
    InferenceResponseSender,
    checked_tensors,
    parameters_to_json,
)
from .tensor import Tensor
from .wire import FrameBuilder

# These are Triton's flags for `set_flags` and `set_release_flags`.
SEQUENCE_START = 1
SEQUENCE_END = 2
RELEASE_ALL = 1
RELEASE_RESCHEDULE = 2

# This holds a list with the tenant of the batch that `execute` is running. The list is emptied when
# `execute` returns, since a task that was started there inherits the variable, and may go on to
# work for other tenants.
batch_tenant: ContextVar[list[str] | None] = ContextVar("batch_tenant", default=None)


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """The preference is accepted and has no effect: tensors always come in the CPU's memory."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self.memory_type = preferred_memory_type
        self.device_id = preferred_device_id


class InferenceTrace:
    """Ties a BLS request to the request that caused it, by that request's trace and tenant."""

    def __init__(
        self, wire_trace: tuple[dict[str, str], bool] | None = None, tenant: str | None = None
    ) -> None:
        self._wire_trace = wire_trace
        self._tenant = tenant

    def get_context(self) -> str | None:
        """Returns the W3C trace headers as JSON, or None if the request is not part of a trace."""
        if not self._wire_trace:
            return None
        headers, _is_recorded = self._wire_trace
        w3c_headers = {name: value for name, value in headers.items() if name.startswith("trace")}
        return json.dumps(w3c_headers) if w3c_headers else None


class InferenceRequest:
    """The constructor makes a BLS request. `main.py` makes the server's requests without it."""

    # The server's key for a request that it has sent. It is 0 for a BLS request.
    _key = 0
    # A backend that caches anything for the request must make this part of the cache's key.
    _cache_salt = ""
    _is_decoupled = False
    _sender: InferenceResponseSender | None = None
    _release_flags = RELEASE_ALL
    # The name and version of the model that a BLS request is for.
    _target: tuple[str, int] | None = None
    # This index is built when an input is first looked up by name, if there are many inputs.
    _tensors_by_name: dict[str, Tensor] | None = None
    _output_names: Collection[str]

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._id = to_text(request_id)
        version = int(model_version)
        self._target = (to_text(model_name), version)
        self._correlation_id = (
            to_text(correlation_id)
            if isinstance(correlation_id, (str, bytes))
            else int(correlation_id)
        )
        self._inputs = checked_tensors(inputs)
        self._output_names = list(map(to_text, requested_output_names))
        self._flags = int(flags)
        self._timeout = int(timeout)
        self._parameters = parameters_to_json(parameters)
        self._trace = trace._wire_trace if isinstance(trace, InferenceTrace) else None
        self._tenant = trace._tenant if isinstance(trace, InferenceTrace) else None

        # The version is shifted by one, because -1 is valid and lets the server choose.
        unsigned = [self._flags, self._timeout, version + 1]
        if isinstance(self._correlation_id, int):
            unsigned.append(self._correlation_id)
        if not model_name or not all(0 <= number < 1 << 64 for number in unsigned):
            raise TritonModelException(
                "a request needs a model_name, and numbers from 0 to 2^64 - 1"
            )

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = int(flags) & (SEQUENCE_START | SEQUENCE_END)

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return self._parameters

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace, self._tenant)

    def requested_output_names(self) -> set[str]:
        return set(self._output_names)

    def set_release_flags(self, flags: int) -> None:
        self._release_flags = flags

    def get_response_sender(self) -> InferenceResponseSender:
        if not self._key:
            raise TritonModelException("only a request from the server has a response sender")
        if self._sender is None:
            self._sender = InferenceResponseSender(
                self._key, self._output_names, self._is_decoupled
            )
        return self._sender

    def is_cancelled(self) -> bool:
        return self.get_response_sender().is_cancelled()

    def exec(self, decoupled: bool = False) -> Any:
        """Runs a BLS request. Returns its response or, with `decoupled`, an iterator of them."""
        _bls_id, future = self._submit(decoupled)
        return future.result()

    def async_exec(self, decoupled: bool = False) -> Any:
        """Starts a BLS request, and returns an awaitable for what `exec` would return."""
        import asyncio

        loop = asyncio.get_running_loop()
        bls_id, future = self._submit(decoupled, prefetches_first=True)

        def forward_cancellation(awaitable: asyncio.Future[Any]) -> None:
            if awaitable.cancelled():
                messages.send_if_connected({"cancel": bls_id})

        awaitable = asyncio.wrap_future(future, loop=loop)
        if decoupled:
            awaitable.add_done_callback(forward_cancellation)
        return awaitable

    def _submit(self, decoupled: bool, prefetches_first: bool = False) -> tuple[int, Future[Any]]:
        """Sends a BLS request. Returns the id by which the server knows it, and its future.

        With `prefetches_first`, a stream's future completes only once the first response has come,
        as in Triton. Reading a stream blocks, and would otherwise stop the event loop until then.
        """
        if self._target is None:
            raise TritonModelException(
                "make a new InferenceRequest, with a model_name, to call a model"
            )
        server = messages.get_server()
        future = uncancellable_future()
        builder = FrameBuilder(server.channel.arena)
        try:
            inputs = builder.add_tensors(self._inputs)
        except BaseException:
            builder.discard()
            raise
        # The running batch's tenant comes first, then the trace's. With none, the server decides.
        tenant = next(iter(batch_tenant.get() or ()), self._tenant)
        wire_request = (
            self._id,
            inputs,
            self._output_names,
            self._parameters,
            self._correlation_id,
            self._flags,
            self._timeout,
            self._trace,
            tenant,
        )

        def on_answer(error: Any, value: Any, blob: bytearray) -> None:
            if not decoupled:
                future.set_result(decode_bls_answer(error, value, blob)[0])
                return
            stream = ResponseIterator(value, error)
            if prefetches_first:
                stream._prefetch_first(lambda: future.set_result(stream))
            else:
                future.set_result(stream)

        model_name, version = self._target
        message = {"infer": (model_name, version, bool(decoupled), wire_request)}
        return server.ask_with_callback(message, on_answer, builder), future


def uncancellable_future() -> Future[Any]:
    """Returns a future that is already running, so the listener thread can always complete it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def decode_bls_answer(error: Any, value: Any, blob: bytearray) -> tuple[InferenceResponse, bool]:
    """Returns the response in one of the server's answers, and whether that is the last."""
    if error:
        code, message = error
        return InferenceResponse(error=TritonError(message, code)), True
    tensors, parameters, is_last = value
    response = InferenceResponse(messages.get_server().channel.decode_tensors(tensors, blob))
    response._parameters = parameters
    return response, is_last


class ResponseIterator:
    """The responses to a decoupled BLS request. As in Triton, the last response may be empty."""

    def __init__(self, bls_id: int, error: Any) -> None:
        """If the server refused the request, `error` becomes the only response."""
        self._server = messages.get_server()
        self._bls_id = bls_id
        self._error = error
        self._has_ended = False
        self._prefetched: InferenceResponse | None = None

    def _prefetch_first(self, on_arrival: Callable[[], None]) -> None:
        def on_answer(error: Any, value: Any, blob: bytearray) -> None:
            self._prefetched, self._has_ended = decode_bls_answer(error, value, blob)
            on_arrival()

        if self._error:
            on_arrival()
        else:
            self._server.ask_with_callback({"next": self._bls_id}, on_answer)

    def __iter__(self) -> ResponseIterator:
        return self

    def __next__(self) -> InferenceResponse:
        if prefetched := self._prefetched:
            self._prefetched = None
            return prefetched
        if self._has_ended:
            raise StopIteration
        future: Future[tuple[InferenceResponse, bool]] = Future()

        def on_answer(error: Any, value: Any, blob: bytearray) -> None:
            future.set_result(decode_bls_answer(error, value, blob))

        if self._error:
            on_answer(self._error, None, bytearray())
        else:
            self._server.ask_with_callback({"next": self._bls_id}, on_answer)
        response, self._has_ended = future.result()
        return response

    def cancel(self) -> None:
        if not self._has_ended and not self._error:
            self._server.send({"cancel": self._bls_id})

    def __del__(self) -> None:
        if not self._has_ended and not self._error:
            messages.send_if_connected({"cancel": self._bls_id})
