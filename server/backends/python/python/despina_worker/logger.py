"""`pb_utils.Logger`, which writes to the server's log."""

from __future__ import annotations

import enum
from typing import Any

from . import messages
from .errors import to_text

MAX_LINE_LENGTH = 64 << 10


class LogLevel(enum.IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


class Logger:
    """In a process that the model has started, lines are printed instead of logged."""

    LogLevel = LogLevel
    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR
    VERBOSE = LogLevel.VERBOSE

    @staticmethod
    def log(message: Any, level: int = INFO) -> None:
        if server := messages.current_server:
            line = to_text(message)
            if len(line) > MAX_LINE_LENGTH:
                # The middle is cut out, because a traceback has what matters at its end.
                half = MAX_LINE_LENGTH // 2
                notice = f"[{len(line) - MAX_LINE_LENGTH} characters left out]"
                line = f"{line[:half]} {notice} {line[-half:]}"
            server.send({"log": (int(level), line)})
        elif level != Logger.VERBOSE:
            print(message, flush=True)

    @staticmethod
    def log_info(message: Any) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: Any) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: Any) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: Any) -> None:
        Logger.log(message, Logger.VERBOSE)

    log_warning = log_warn
