"""Describes a failed seed: its failures, its repository and the history of its requests."""

import math

from .judge import all_calls

NEARBY_CALLS = 12


def by_kind(failures):
    kinds = {}
    for failure in failures:
        kinds.setdefault(failure.kind, []).append(failure)
    return kinds


def history(run, calls, since=0, until=math.inf):
    entries = [(at, f"{at:.3f} ** {text}") for at, text in run.events if since <= at <= until]
    entries += [(call.sent, str(call)) for call in calls]
    return [line for _, line in sorted(entries)]


def history_of(run, call):
    """Returns the events and calls that led up to a call in its round."""
    since = max(at for at in run.round_starts if at <= call.sent)
    return history(run, nearby(run, call), since, call.ended)


def nearby(run, call):
    """Returns the call, its sequence, and the latest other calls that met it in some model."""

    def is_same_sequence(other):
        return call.step and other.step and other.step.sequence_id == call.step.sequence_id

    before = [other for other in all_calls(run) if other.sent <= call.ended and other is not call]
    met = [
        other
        for other in sorted(before, key=lambda other: other.sent)
        if other.ended >= call.sent and other.model.shares_a_part_with(call.model)
    ]
    steps = [other for other in before if is_same_sequence(other) and other.sent < call.sent]
    return {call, *(sorted(steps, key=lambda other: other.sent) or met)[-NEARBY_CALLS:]}


def repository(run):
    for member in run.deployment.members:
        yield f"{member.name}: despina serve {' '.join(member.flags)}"
    for model in run.scenario.models:
        yield f"\n{model.name} ({model.kind}), versions {list(model.versions)}"
        yield from (f"    {line}" for line in model.config.splitlines())


def describe(run, failures):
    """Returns the report to print, and writes the whole history to a file beside the logs."""
    seed = run.scenario.seed
    (run.folder / "history.txt").write_text("\n".join(history(run, all_calls(run))) + "\n")
    lines = [f"Seed {seed} failed.", "", "== Repository", *repository(run)]
    for kind, same in by_kind(failures).items():
        first = same[0]
        lines += ["", f"== {kind} ({len(same)} times)"]
        lines += [str(first.call)] * bool(first.call) + [first.details[:2000], "", "History:"]
        lines += history_of(run, first.call) if first.call else history(run, [])
    lines += ["", f"The models, the logs and the whole history are in {run.folder}"]
    lines.append(f"To replay it: target/venv/bin/python tests/whole_server --seed {seed}")
    return "\n".join(lines)
