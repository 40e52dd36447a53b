"""Defines a call: a request as it is planned, and the record of what became of it."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Question:
    """What a call asks, as tensors for the v2 protocol and as a body for OpenAI's API."""

    summary: str
    inputs: dict | None = None
    output: str = ""
    # A shape to state for the inputs in place of their own.
    claimed_shape: tuple | None = None
    # The size of the output, if it can be put in shared memory.
    output_bytes: int = 0
    # Whether /generate can express the inputs, which it takes without their shapes.
    is_flat: bool = False
    path: str = ""
    body: dict | None = None
    is_on_openai: bool = True
    can_stream: bool = False


@dataclass
class Step:
    """A call's place in a sequence."""

    sequence_id: int | str
    is_start: bool
    is_end: bool
    # The call that starts its sequence.
    start: "Call | None" = field(default=None, repr=False)


@dataclass(eq=False)
class Call:
    id: str
    key: str | None
    model: Any
    version: int | None
    question: Question
    route: Any
    # Each key uses the same names for its regions.
    region: str
    step: Step | None = None
    # The fault that has singled this call out, if any has.
    fault: Any = None

    sent: float | None = None
    ended: float | None = None
    responses: list = field(default_factory=list)
    reported_versions: set = field(default_factory=set)
    error: str | None = None
    # The server may never have seen the call, as when the connection failed.
    may_be_lost: bool = False
    # For each part of the model, the editions of its files that could have served the call.
    editions: dict = field(default_factory=dict)

    @property
    def is_answered(self):
        return self.ended is not None and self.error is None

    def parameters(self):
        if not self.step:
            return {}
        return {
            "sequence_id": self.step.sequence_id,
            "sequence_start": self.step.is_start,
            "sequence_end": self.step.is_end,
        }

    def __str__(self):
        words = [f"{self.sent:.3f}-{self.ended:.3f}", self.id, f"key={self.key}", self.model.name]
        words += [f"version={self.version}"] * bool(self.version)
        words.append(self.route.__name__)
        if step := self.step:
            words += [f"sequence={step.sequence_id!r}"]
            words += ["start"] * step.is_start + ["end"] * step.is_end
        words += [f"({type(self.fault).__name__})"] * bool(self.fault)
        outcome = f"error: {self.error}" if self.error else brief(self.model.read(self))
        return f"{' '.join(words)} {self.question.summary} -> {outcome}"[:500]


def brief(answer):
    """Formats an answer as text, in which whole numbers have no fraction."""
    return re.sub(r"\.0(?=[],])", "", str(answer))


@dataclass
class Task:
    """The calls that one caller makes, either each after the previous has ended or all at once."""

    calls: list
    waits: bool


class CallError(Exception):
    """The server answered with an error."""


class ConnectionLost(CallError):
    """The call ended with no answer from the model's route, so it may not have arrived."""


class Violation(Exception):
    """The server did what no situation allows. The arguments are the kind and the details."""
