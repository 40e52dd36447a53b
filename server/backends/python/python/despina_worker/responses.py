from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from . import pacing, side
from .errors import TritonError, TritonModelException
from .tensor import Tensor
from .wire import Parcel, encode

FINAL = 1
# A sender asks for room after each such amount. A response counts as at least the second.
WINDOW_BYTES, RESPONSE_BYTES = 1 << 20, 1 << 10


def checked_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"expected a pb_utils.Tensor, not {type(tensor)}")
    return tensors


def parameters_in_json(parameters: dict[str, Any] | None) -> str:
    if not parameters:
        return "{}"
    for key, value in parameters.items():
        if not isinstance(key, str) or not isinstance(value, (bool, int, float, str, list, dict)):
            raise TritonModelException(
                f"parameter {key!r} must be a bool, a number or a str, under a str"
            )
    return encode(parameters)


class InferenceResponse:
    # The tensors by name, once one of many has been looked up.
    _index: dict[str, Tensor] | None = None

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
        self._parameters = parameters_in_json(parameters) if parameters else "{}"

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return self._parameters

    def _packed(self, parcel: Parcel, wanted: Container[str]) -> list[Any]:
        if self._error is not None:
            return [self._error._packed(), [], "{}"]
        return [None, parcel.pack(self._tensors, wanted), self._parameters]


class InferenceResponseSender:
    def __init__(self, key: int, wanted: Container[str], is_decoupled: bool) -> None:
        self._key, self._wanted, self._is_decoupled = key, wanted, is_decoupled
        self._side, self._unasked_bytes = side.get(), 0
        self._pacer: pacing.Pacer | None = None
        # Its stream may be one that was crowded before it began.
        self._crowdings = 0
        self._has_sent = self._is_closed = self._is_cancelled = self._is_watched = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        is_final = bool(flags & FINAL)
        if self._is_closed:
            raise TritonModelException("the response sender has been closed")
        if response is None and not is_final:
            raise TritonModelException("send() needs a response, the final flag, or both")
        if not self._is_decoupled and self._has_sent == (response is not None):
            raise TritonModelException("a model that is not decoupled sends exactly one response")
        parcel = Parcel(self._side.link.arena)
        try:
            packed = None if response is None else response._packed(parcel, self._wanted)
        except BaseException:
            parcel.discard()
            raise
        is_first = not self._has_sent
        self._has_sent, self._is_closed = True, is_final
        pacing.history.note(self._key)
        self._unasked_bytes += parcel.size + RESPONSE_BYTES
        if not is_first and response is not None and self._must_ask():
            byte_size = self._unasked_bytes
            self._unasked_bytes = 0
            self._crowdings = self._side.crowdings
            self._pacer = self._pacer or pacing.Pacer(self._key)
            self._pacer.wait(byte_size)
        self._side.tell(
            {"respond": (self._key, packed, is_final or not self._is_decoupled)}, parcel
        )

    def _must_ask(self) -> bool:
        return (
            self._unasked_bytes >= WINDOW_BYTES
            or self._crowdings != self._side.crowdings
            or (self._pacer is not None and self._pacer.is_crowded)
        )

    def is_cancelled(self) -> bool:
        if not self._is_watched and not self._is_closed:
            self._is_watched, self._side.watched[self._key] = True, self
            if self._side.ask({"watch": self._key}):
                self._is_cancelled = True
        return self._is_cancelled

    def __del__(self) -> None:
        if not self._is_closed:
            side.tell_if_ours({"forsake": self._key})
