"""Compares the record of a run with what its scenario allows. Each check yields failures."""

import contextlib
import itertools
import re
from dataclasses import dataclass

from .call import Call, brief
from .ensembles import Ensemble
from .run import TIME_LIMIT


@dataclass
class Failure:
    verdict: str
    details: str
    call: Call | None = None

    @property
    def kind(self):
        return f"{self.verdict}, from: {self.call.model.kind}" if self.call else self.verdict


def judge(run):
    failures = [Failure(*violation.args, call) for violation, call in run.violations]
    reported = {failure.call for failure in failures}
    for check in CHECKS:
        failures += [each for each in check(run) if not each.call or each.call not in reported]
    return failures


def made(calls):
    return [call for call in calls if call.ended is not None]


def all_calls(run):
    return made(call for each in run.scenario.rounds for call in each.calls())


def sequences(task):
    """Groups a task's calls by sequence. A call outside any sequence is a group by itself."""
    groups = []
    for call in made(task.calls):
        if not call.step or call.step.is_start:
            groups.append([])
        groups[-1].append(call)
    return groups


def histories(earlier):
    """Yields each list of earlier steps that the model may have seen.

    The model must see each step once and in order, but a step that may never have reached the
    server can also be missing, or have come late.
    """
    sure = [call.question for call in earlier if not call.may_be_lost]
    unsure = [at for at, call in enumerate(earlier) if call.may_be_lost]
    yield sure
    for at in unsure:
        for place in range(at, len(sure) + 1):
            yield [*sure[:place], earlier[at].question, *sure[place:]]


def right_answers(call, earlier, reference):
    for history in histories(earlier):
        for numbers in itertools.product(*call.editions.values()):
            editions = dict(zip(call.editions, numbers, strict=True))
            yield call.model.expected(call, call.version, history, editions, reference)


def is_right(call, answers):
    """Returns whether each response of a call matches one of the possible answers.

    A reload may come between two responses, and a call that failed may have only the first few.
    """
    got = call.model.read(call)
    if call.is_answered and all(len(got) != len(answer) for answer in answers):
        return False
    return all(
        any(answer[at : at + 1] == [item] for answer in answers) for at, item in enumerate(got)
    )


def check_answers(run):
    tasks = [task for each in run.scenario.rounds for task in each.tasks()]
    with contextlib.closing(run.reference) as reference:
        for calls in (calls for task in tasks for calls in sequences(task)):
            for at, call in enumerate(calls):
                if not call.is_answered and not call.model.read(call):
                    continue
                earlier = calls[:at]
                if refused := [each.id for each in earlier if each.fault and each.fault.is_refused]:
                    yield Failure("a sequence that went on after a failed step", refused[0], call)
                    break
                answers = list(right_answers(call, earlier, reference))
                if is_right(call, answers):
                    continue
                if any(each.error for each in earlier):
                    verdict = "a sequence that went on after a failed step"
                else:
                    verdict = "a wrong step of a sequence" if call.step else "a wrong answer"
                yield Failure(verdict, f"expected {' or '.join(map(brief, answers[:3]))}", call)
                break


def check_versions(run):
    for call in all_calls(run):
        version = call.model.reported_version(call.version)
        if version and call.reported_versions - {version}:
            yield Failure("a wrong version", f"{call.reported_versions}, not {version}", call)


def check_times(run):
    for call in all_calls(run):
        if call.ended - call.sent > TIME_LIMIT:
            yield Failure("a request that did not end in time", f"{TIME_LIMIT} s", call)


def check_errors(run):
    for each in run.scenario.rounds:
        for task in each.tasks():
            for calls in sequences(task):
                failed = (
                    call for call in calls if call.error and not lacks_start(task, call, calls)
                )
                unallowed = (
                    call for call in failed if not is_allowed(run, each.faults, call, calls)
                )
                if call := next(unallowed, None):
                    yield Failure("an error that nothing allows", call.error, call)


def lacks_start(task, call, sequence):
    """Returns whether a call failed only because its sequence's start never reached a remote model.

    A remote model refuses an id whose step has failed until a start reaches it. If an ensemble's
    decoupled step returns no response for a start, the start does not reach the next step.
    """
    start = sequence[0]
    chains = [part for part in call.model.parts() if isinstance(part, Ensemble) and part.is_chain]
    unreached = [
        part for each in chains if each.steps[0].is_decoupled for part in each.steps[1].parts()
    ]
    refusers = [f"model '{part.name}': " for part in unreached if part.is_remote]
    return (
        start.is_answered
        and not call.model.read(start)
        and any(each.error for each in task.calls[: task.calls.index(start)])
        and any(refuser in call.error for refuser in refusers)
        and "an earlier request of it failed or was cancelled" in call.error
    )


def is_allowed(run, faults, call, sequence):
    def in_play(call):
        return [
            fault
            for fault in faults
            if fault.takes_single_calls or run.struck.get(fault, call.ended) < call.ended
        ]

    def has_own_cause(call):
        pairs = itertools.permutations(in_play(call), 2)
        return call.error and (
            any(fault.allows(call) for fault in in_play(call))
            or any(fault.allows_with(other, call) for fault, other in pairs)
        )

    if has_own_cause(call):
        return True
    if not call.step or "sequence" not in call.error.replace(call.model.name, ""):
        return False
    # The server may end a sequence for another of its steps, or for a fault that loses its state.
    return any(has_own_cause(step) and step.sent < call.ended for step in sequence) or any(
        fault.ends_sequences_of(call.model) for fault in in_play(call)
    )


def check_each_model_answered(run):
    """A run that proves nothing must not pass. `check_answers` has seen these answers too."""
    answered = {call.model for call in all_calls(run) if call.is_answered and call.responses}
    if silent := [model.name for model in run.scenario.models if model not in answered]:
        yield Failure("a model that gave no answer", ", ".join(silent))


def check_enough_was_answered(run):
    """Keeps the rounds with faults from passing by errors alone. Calm rounds allow no error."""
    rounds = [each for each in run.scenario.rounds[:-1] if each.faults]
    calls = [call for each in rounds for tasks in each.callers for t in tasks for call in t.calls]
    answered = sum(call.is_answered for call in calls)
    if made(calls) and 4 * answered < len(made(calls)):
        yield Failure("too few answers", f"{answered} of {len(made(calls))} calls under faults")


def check_error_texts(run):
    calls = {call.id: call for call in all_calls(run)}
    for call in calls.values():
        for quoted in re.findall(r"<(c\d+)>", call.error or ""):
            if calls[quoted].key != call.key:
                yield Failure("another key's error text", call.error, call)


def same_question_of_key(run):
    """Maps each call to the calls of its API key that asked the same, itself included."""
    groups = {}
    for call in all_calls(run):
        groups.setdefault((call.key, call.question.summary), []).append(call)
    return {call: group for group in groups.values() for call in group}


def check_response_cache(run):
    """A Python model must have run for this key, since another key's cached response is private."""
    ran = run.deployment.ids_that_ran()
    for call, same in same_question_of_key(run).items():
        has_run = any(each.id in ran for each in same)
        if call.model.has_python() and call.is_answered and call.responses and not has_run:
            yield Failure("another key's cached response", "the model never ran it", call)


def check_prefix_cache(run):
    for call, same in same_question_of_key(run).items():
        if call.route.is_openai and call.is_answered and call.question.body.get("n", 1) == 1:
            details = call.responses[-1]["usage"].get("prompt_tokens_details") or {}
            is_first = not any(each is not call and each.sent < call.ended for each in same)
            if is_first and details.get("cached_tokens"):
                yield Failure("another key's cached prompt", str(details), call)


CHECKS = [
    check_answers,
    check_versions,
    check_times,
    check_errors,
    check_each_model_answered,
    check_enough_was_answered,
    check_error_texts,
    check_response_cache,
    check_prefix_cache,
]
