"""Requests to this model, and its requests to others."""

from __future__ import annotations

import enum
import json
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from . import side
from .errors import TritonError, TritonModelException, text
from .responses import (
    InferenceResponse,
    InferenceResponseSender,
    checked_tensors,
    parameters_in_json,
)
from .tensor import Tensor
from .wire import Parcel

RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2

# Holds the tenant of the batch that `execute` is running. The list is emptied when that returns,
# since a task that was started there inherits it, and may go on to work for other tenants.
batch_tenant: ContextVar[list[str] | None] = ContextVar("batch_tenant", default=None)


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """A wish only. Tensors always come in the CPU's memory."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self.memory_type, self.device_id = preferred_memory_type, preferred_device_id


class InferenceTrace:
    def __init__(
        self, packed: tuple[dict[str, str], bool] | None = None, tenant: str | None = None
    ) -> None:
        self._packed = packed
        self._tenant = tenant

    def get_context(self) -> str | None:
        """W3C's headers in JSON, if the request is part of a trace."""
        given = self._packed[0] if self._packed else {}
        headers = {key: value for key, value in given.items() if key.startswith("trace")}
        return json.dumps(headers) if headers else None


class InferenceRequest:
    # The server's number for a request that it sent.
    _key = 0
    # What must be part of the key of all that a backend caches for the request.
    _cache_salt = ""
    _is_decoupled = False
    _sender: InferenceResponseSender | None = None
    _release_flags = RELEASE_ALL
    _model: tuple[str, int] | None = None
    # The inputs by name, once one of many has been looked up.
    _index: dict[str, Tensor] | None = None
    # The names of the outputs that are wanted.
    _outputs: Collection[str]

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
        self._id, self._model = text(request_id), (text(model_name), int(model_version))
        self._correlation_id = (
            text(correlation_id)
            if isinstance(correlation_id, (str, bytes))
            else int(correlation_id)
        )
        self._inputs, self._outputs = checked_tensors(inputs), [*map(text, requested_output_names)]
        self._flags, self._timeout = int(flags), int(timeout)
        self._parameters = parameters_in_json(parameters)
        self._trace = trace._packed if isinstance(trace, InferenceTrace) else None
        self._tenant = trace._tenant if isinstance(trace, InferenceTrace) else None
        numbers = [self._flags, self._timeout, self._model[1] + 1]
        numbers += [self._correlation_id] if isinstance(self._correlation_id, int) else []
        if not model_name or not all(0 <= number < 1 << 64 for number in numbers):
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
        self._flags = int(flags) & 3

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return self._parameters

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace, self._tenant)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def set_release_flags(self, flags: int) -> None:
        self._release_flags = flags

    def get_response_sender(self) -> InferenceResponseSender:
        if not self._key:
            raise TritonModelException("only a request from the server has a response sender")
        if self._sender is None:
            self._sender = InferenceResponseSender(self._key, self._outputs, self._is_decoupled)
        return self._sender

    def is_cancelled(self) -> bool:
        return self.get_response_sender().is_cancelled()

    def exec(self, decoupled: bool = False) -> Any:
        return self._start(decoupled)[1].result()

    def async_exec(self, decoupled: bool = False) -> Any:
        import asyncio

        loop = asyncio.get_running_loop()
        number, call = self._start(decoupled, awaits_first=True)

        def hang_up_if_unwanted(awaited: asyncio.Future[Any]) -> None:
            if awaited.cancelled():
                side.tell_if_ours({"hang_up": number})

        awaited = asyncio.wrap_future(call, loop=loop)
        if decoupled:
            awaited.add_done_callback(hang_up_if_unwanted)
        return awaited

    def _start(self, decoupled: bool, awaits_first: bool = False) -> tuple[int, Future[Any]]:
        """Gives the server's number for the call, and its result.

        With `awaits_first`, a stream is given once its first response has come, as in Triton.
        Reading a stream blocks, and would otherwise stop the event loop for all of that wait.
        """
        if self._model is None:
            raise TritonModelException(
                "make a new InferenceRequest, with a model_name, to call a model"
            )
        server, future = side.get(), running_future()
        parcel = Parcel(server.link.arena)
        try:
            inputs = parcel.pack(self._inputs)
        except BaseException:
            parcel.discard()
            raise
        request = (self._id, inputs, self._outputs, self._parameters)
        # Without either, the server decides.
        tenant = next(iter(batch_tenant.get() or ()), self._tenant)
        sequence = (self._correlation_id, self._flags, self._timeout, self._trace, tenant)

        def settle(error: Any, value: Any, blob: bytearray) -> None:
            if not decoupled:
                return future.set_result(read_event(error, value, blob)[0])
            stream = ResponseIterator(value, error)
            if awaits_first:
                stream._fetch_first(lambda: future.set_result(stream))
            else:
                future.set_result(stream)

        message = {"infer": (*self._model, bool(decoupled), request + sequence)}
        return server.start(message, settle, parcel), future


def running_future() -> Future[Any]:
    """One that cannot be cancelled under the thread that will settle it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def read_event(error: Any, event: Any, blob: bytearray) -> tuple[InferenceResponse, bool]:
    """The response, and whether it is the last."""
    if error:
        return InferenceResponse(error=TritonError(error[1], error[0])), True
    tensors, parameters, is_last = event
    response = InferenceResponse(side.get().link.unpack(tensors, blob))
    response._parameters = parameters
    return response, is_last


class ResponseIterator:
    """As in Triton, the last response may be empty."""

    def __init__(self, stream: int, error: Any) -> None:
        self._side, self._stream, self._error, self._is_over = side.get(), stream, error, False
        self._first: InferenceResponse | None = None

    def _fetch_first(self, then: Callable[[], None]) -> None:
        def keep(error: Any, event: Any, blob: bytearray) -> None:
            self._first, self._is_over = read_event(error, event, blob)
            then()

        if self._error:
            then()
        else:
            self._side.start({"next": self._stream}, keep)

    def __iter__(self) -> ResponseIterator:
        return self

    def __next__(self) -> InferenceResponse:
        if first := self._first:
            self._first = None
            return first
        if self._is_over:
            raise StopIteration
        future: Future[tuple[InferenceResponse, bool]] = Future()
        if self._error:
            future.set_result(read_event(self._error, None, bytearray()))
        else:
            self._side.start({"next": self._stream}, lambda *it: future.set_result(read_event(*it)))
        response, self._is_over = future.result()
        return response

    def cancel(self) -> None:
        if not self._is_over and not self._error:
            self._side.tell({"hang_up": self._stream})

    def __del__(self) -> None:
        if not self._is_over and not self._error:
            side.tell_if_ours({"hang_up": self._stream})
