"""A model's own metrics. Their values are in the server, where instances share them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

from . import side
from .errors import TritonModelException, text


class MetricKind(enum.IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Metric:
    def __init__(self, number: int, kind: MetricKind) -> None:
        self._number, self._kind = number, kind

    def increment(self, value: float) -> None:
        if self._kind == MetricKind.COUNTER and value < 0:
            raise TritonModelException("a counter cannot fall; use a gauge")
        self._record("increment", value, MetricKind.COUNTER, MetricKind.GAUGE)

    def set(self, value: float) -> None:
        self._record("set", value, MetricKind.GAUGE)

    def observe(self, value: float) -> None:
        self._record("observe", value, MetricKind.HISTOGRAM)

    def value(self) -> float:
        return float(side.get().ask({"read": self._number}))

    def __del__(self) -> None:
        side.tell_if_ours({"release": self._number})

    def _record(self, method: str, value: float, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.name.lower()} has no {method}()")
        # As text, since JSON has no infinity.
        side.get().tell({"record": (self._number, method == "set", repr(float(value)))})


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._family = (text(name), text(description), MetricKind(kind))
        side.get().ask({"family": self._family})

    def Metric(
        self, labels: dict[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        labels = {text(name): text(value) for name, value in (labels or {}).items()}
        bounds = None if buckets is None else [float(it) for it in buckets if math.isfinite(it)]
        return Metric(
            side.get().ask({"series": (self._family[0], labels, bounds)}), self._family[2]
        )
