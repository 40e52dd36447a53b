"""`pb_utils.InferenceResponse`, and the response sender with which a decoupled model answers."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from . import backpressure, messages
from .errors import TritonError, TritonModelException
from .tensor import Tensor
from .wire import FrameBuilder, to_json

# This is `TRITONSERVER_RESPONSE_COMPLETE_FINAL`.
FINAL = 1
# A response sender asks the server for room each time that it has sent this much.
WINDOW_BYTES = 1 << 20
# Each response counts as this much beyond its tensors, so that empty responses are limited too.
RESPONSE_OVERHEAD_BYTES = 1 << 10


def checked_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"expected a pb_utils.Tensor, not {type(tensor)}")
    return tensors


def parameters_to_json(parameters: dict[str, Any] | None) -> str:
    if not parameters:
        return "{}"
    for key, value in parameters.items():
        if not isinstance(key, str) or not isinstance(value, (bool, int, float, str, list, dict)):
            raise TritonModelException(
                f"parameter {key!r} must be a bool, a number or a str, under a str"
            )
    return to_json(parameters)


class InferenceResponse:
    """A model's own response, or the response to one of its BLS requests."""

    # This index is built when a tensor is first looked up by name, if there are many tensors.
    _tensors_by_name: dict[str, Tensor] | None = None

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._tensors = checked_tensors(output_tensors or ())
        self._error = (
            error if error is None or isinstance(error, TritonError) else TritonError(error)
        )
        self._parameters = parameters_to_json(parameters) if parameters else "{}"

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return self._parameters

    def _to_wire(self, builder: FrameBuilder, output_names: Container[str]) -> list[Any]:
        """Adds the requested outputs to a frame, and returns the server's `WireResponse`."""
        if self._error is not None:
            return [self._error._to_wire(), [], "{}"]
        return [None, builder.add_tensors(self._tensors, output_names), self._parameters]


class InferenceResponseSender:
    """Sends one request's responses, from any thread and even after `execute` has returned."""

    def __init__(self, request_key: int, output_names: Container[str], is_decoupled: bool) -> None:
        self._request_key = request_key
        self._output_names = output_names
        self._is_decoupled = is_decoupled
        self._server = messages.get_server()
        self._bytes_since_asking = 0
        self._flow_control: backpressure.FlowControl | None = None
        # This starts at 0, not at the current count, since the stream may be congested already.
        self._seen_congestion_count = 0
        self._has_sent = False
        self._is_closed = False
        self._is_cancelled = False
        self._watches_cancellation = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        is_final = bool(flags & FINAL)
        has_response = response is not None
        if self._is_closed:
            raise TritonModelException("the response sender has been closed")
        if not has_response and not is_final:
            raise TritonModelException("send() needs a response, the final flag, or both")
        # The two are equal for a second response, and for a final flag before any response.
        if not self._is_decoupled and self._has_sent == has_response:
            raise TritonModelException("a model that is not decoupled sends exactly one response")

        builder = FrameBuilder(self._server.channel.arena)
        wire_response = None
        if response is not None:
            try:
                wire_response = response._to_wire(builder, self._output_names)
            except BaseException:
                builder.discard()
                raise
        is_first = not self._has_sent
        self._has_sent = True
        self._is_closed = is_final
        backpressure.thread_history.record(self._request_key)
        self._bytes_since_asking += builder.tensor_bytes + RESPONSE_OVERHEAD_BYTES
        if not is_first and has_response and self._must_ask_for_room():
            self._wait_for_room()
        ends_request = is_final or not self._is_decoupled
        self._server.send({"respond": (self._request_key, wire_response, ends_request)}, builder)

    def _must_ask_for_room(self) -> bool:
        return (
            self._bytes_since_asking >= WINDOW_BYTES
            or self._seen_congestion_count != self._server.congestion_count
            or (self._flow_control is not None and self._flow_control.is_congested)
        )

    def _wait_for_room(self) -> None:
        byte_size = self._bytes_since_asking
        self._bytes_since_asking = 0
        self._seen_congestion_count = self._server.congestion_count
        if self._flow_control is None:
            self._flow_control = backpressure.FlowControl(self._request_key)
        self._flow_control.wait_to_send(byte_size)

    def is_cancelled(self) -> bool:
        # Only the first call asks the server, which from then on reports a cancellation by itself.
        if not self._watches_cancellation and not self._is_closed:
            self._watches_cancellation = True
            self._server.cancellation_watchers[self._request_key] = self
            if self._server.ask({"watch": self._request_key}):
                self._is_cancelled = True
        return self._is_cancelled

    def __del__(self) -> None:
        if not self._is_closed:
            messages.send_if_connected({"dropped": self._request_key})
