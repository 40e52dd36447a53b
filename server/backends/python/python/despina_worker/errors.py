"""Triton's two error types, and the conversion of a model's strings for the server."""

from __future__ import annotations

import enum
from typing import Any


class TritonModelException(Exception):
    """An exception that this library or a model raises. The caller sees only its message."""

    def message(self) -> str:
        return str(self)


class ErrorCode(enum.IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """The error that a response carries in place of outputs."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: str | bytes, code: int = ErrorCode.INTERNAL) -> None:
        self._message = to_text(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __str__(self) -> str:
        return self._message

    def _to_wire(self) -> list[Any]:
        """Returns the server's `WireError`."""
        return [self._code, self._message]


def to_text(value: Any) -> str:
    """Returns a value as a string that the server's JSON parser accepts.

    Bytes are decoded, since Triton takes bytes wherever it takes a str. A lone surrogate is
    escaped.
    """
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    return str(value).encode(errors="backslashreplace").decode(errors="replace")
