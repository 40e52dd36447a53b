"""A model's custom metrics. Their values are kept in the server, where instances share them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

from . import messages
from .errors import TritonModelException, to_text


class MetricKind(enum.IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Metric:
    """One series of a family, which is to say one set of labels."""

    def __init__(self, series_id: int, kind: MetricKind) -> None:
        self._series_id = series_id
        self._kind = kind

    def increment(self, value: float) -> None:
        if self._kind == MetricKind.COUNTER and value < 0:
            raise TritonModelException("a counter cannot fall; use a gauge")
        self._record("increment", value, MetricKind.COUNTER, MetricKind.GAUGE)

    def set(self, value: float) -> None:
        self._record("set", value, MetricKind.GAUGE)

    def observe(self, value: float) -> None:
        self._record("observe", value, MetricKind.HISTOGRAM)

    def value(self) -> float:
        return float(messages.get_server().ask({"read": self._series_id}))

    def __del__(self) -> None:
        messages.send_if_connected({"release": self._series_id})

    def _record(self, method: str, value: float, *allowed_kinds: MetricKind) -> None:
        if self._kind not in allowed_kinds:
            raise TritonModelException(f"a {self._kind.name.lower()} has no {method}()")
        replaces = method == "set"
        # The value travels as text, since JSON has no infinity.
        messages.get_server().send({"record": (self._series_id, replaces, repr(float(value)))})


class MetricFamily:
    """A metric's name, description and kind, which all its series share."""

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name = to_text(name)
        self._kind = MetricKind(kind)
        messages.get_server().ask({"family": (self._name, to_text(description), self._kind)})

    def Metric(
        self, labels: dict[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        labels = {to_text(name): to_text(value) for name, value in (labels or {}).items()}
        bounds = None
        if buckets is not None:
            # The server adds the bucket for infinity itself.
            bounds = [float(bound) for bound in buckets if math.isfinite(bound)]
        series_id = messages.get_server().ask({"series": (self._name, labels, bounds)})
        return Metric(series_id, self._kind)
