from __future__ import annotations

import enum
from typing import Any


class TritonModelException(Exception):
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
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = list(ErrorCode)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = list(ErrorCode)[4:]

    def __init__(self, message: str | bytes, code: int = ErrorCode.INTERNAL) -> None:
        self._message = text(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __str__(self) -> str:
        return self._message

    def _packed(self) -> list[Any]:
        return [self._code, self._message]


def text(value: Any) -> str:
    """Triton takes bytes wherever it takes a str. The server's JSON takes no lone surrogate."""
    if type(value) is str and value.isascii():
        return value
    data = (
        value
        if isinstance(value, (bytes, bytearray))
        else str(value).encode(errors="backslashreplace")
    )
    return data.decode(errors="replace")
