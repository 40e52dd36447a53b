"""Plays a scenario, and records what happens. The clock only ends a hang."""

import asyncio
import contextlib
import time

from harness import WAIT_SECONDS

from .call import CallError, ConnectionLost, Violation
from .deployment import LOAD_WAIT_SECONDS, QUEUE_SIZE, Deployment
from .reference import Reference

# Ordinary callers together stay well within every queue, so that only a flood can fill one.
MAX_WEIGHT = QUEUE_SIZE // 2
# Seconds within which every request must end, even while others do. A whole round takes a few, so
# a request that needs more is starving.
TIME_LIMIT = 2 * WAIT_SECONDS


class Run:
    def __init__(self, scenario, folder):
        self.scenario = scenario
        self.folder = folder
        self.began = time.monotonic()
        # Pairs of a time and a line of text, for all but the calls.
        self.events = []
        # Pairs of a violation and the call that met it, if one did.
        self.violations = []
        self.round_starts = []
        # When each fault began.
        self.struck = {}
        # How many faults are at work, and how many of the round's callers have not finished.
        self.striking = 0
        self.callers = 0
        self.weight = 0
        self.ended_calls = 0
        self.timeouts = set()

    def now(self):
        return time.monotonic() - self.began

    def note(self, text):
        self.events.append((self.now(), text))

    def report(self, violation, call=None):
        self.violations.append((violation, call))

    async def play(self):
        self.progress = asyncio.Condition()
        self.deployment = Deployment(self.scenario, self.folder, self.report)
        self.reference = Reference(self.deployment)
        async with self.deployment.cleanup:
            try:
                await self.deployment.start()
                for number, each in enumerate(self.scenario.rounds):
                    self.round_starts.append(self.now())
                    self.note(f"round {number}: {', '.join(map(str, each.faults)) or 'no faults'}")
                    await self.play_round(each)
            except* Violation as group:
                for violation in group.exceptions:
                    self.report(violation)
            self.check_members()

    async def play_round(self, this):
        count = sum(len(task.calls) for tasks in this.callers for task in tasks)
        self.callers = len(this.callers)
        async with asyncio.TaskGroup() as group:
            for fault in this.faults:
                group.create_task(self.strike(fault, self.ended_calls + int(fault.delay * count)))
            for tasks in this.callers:
                group.create_task(self.perform_each(tasks))
        for connection in self.deployment.connections.values():
            async with self.patience("a stream to end"):
                await connection.end_streams()
        for fault in this.faults:
            async with self.patience(f"the recovery from {fault}", LOAD_WAIT_SECONDS):
                await fault.recover(self)
        if this.faults and this is not self.scenario.rounds[-1]:
            await self.deployment.settle()

    @contextlib.asynccontextmanager
    async def patience(self, what, seconds=WAIT_SECONDS):
        """Times out only when no call at all has ended for a long time. Slowness is no fault."""
        try:
            async with asyncio.timeout(seconds) as timeout:
                self.timeouts.add(timeout)
                yield
        except TimeoutError:
            raise Violation("a wait without an end", f"waiting for {what}") from None
        finally:
            self.timeouts.discard(timeout)

    def renew_patience(self):
        deadline = asyncio.get_running_loop().time() + WAIT_SECONDS
        for timeout in self.timeouts:
            if not timeout.expired() and timeout.when() < deadline:
                timeout.reschedule(deadline)

    async def strike(self, fault, after_calls):
        async with self.progress:
            await self.progress.wait_for(lambda: self.ended_calls >= after_calls)
        self.struck[fault] = self.now()
        self.note(f"{fault} begins")
        self.striking += 1
        try:
            async with self.patience(str(fault), LOAD_WAIT_SECONDS):
                await fault.strike(self)
        except CallError as error:
            raise Violation("an error that nothing allows", f"in {fault}: {error}") from None
        self.striking -= 1
        self.note(f"{fault} is done")

    async def perform_each(self, tasks):
        for task in tasks:
            await self.perform(task)
        self.callers -= 1

    async def perform(self, task, is_limited=True):
        made = []
        is_unsure = False
        for call in task.calls:
            # A step that may still be on its way must not meet the next sequence with its id.
            if call.step and call.step.is_start and is_unsure:
                break
            weight = call.model.weight * is_limited
            if self.striking and is_limited:
                # This spreads the traffic over a fault that takes longer than the round would.
                await asyncio.sleep(0.02 if task.waits else 0.005)
            async with self.progress:
                await self.progress.wait_for(lambda more=weight: self.weight + more <= MAX_WEIGHT)
                self.weight += weight
            made.append(asyncio.create_task(self.make(call, weight)))
            if task.waits:
                await made[-1]
                is_unsure |= call.may_be_lost
                if call.step and call.may_be_lost and not call.fault:
                    break
        await asyncio.gather(*made)
        async with self.progress:
            self.ended_calls += len(task.calls) - len(made)
            self.progress.notify_all()

    async def make(self, call, weight):
        editions = self.deployment.editions
        oldest = {part: editions[part].oldest for part in call.model.parts() if part.has_editions}
        call.sent = self.now()
        request = call.route(self.deployment.connection(call.model.site), call)
        try:
            async with asyncio.timeout(TIME_LIMIT + 1), self.patience("the request to end"):
                await (call.fault.make(self, call, request) if call.fault else request)
        except CallError as error:
            call.error = str(error)
            call.may_be_lost |= isinstance(error, ConnectionLost)
        except TimeoutError:
            call.error = "given up"
        except Violation as violation:
            self.fail(call, violation)
        except (KeyError, ValueError) as error:
            self.fail(call, Violation("a malformed response", repr(error)))
        call.ended = self.now()
        self.renew_patience()
        call.editions = {part: range(at, editions[part].newest + 1) for part, at in oldest.items()}
        async with self.progress:
            self.weight -= weight
            self.ended_calls += 1
            self.progress.notify_all()

    def fail(self, call, violation):
        call.error = violation.args[0]
        self.report(violation, call)

    def check_members(self):
        for member in self.deployment.members:
            if "panicked" in member.log():
                self.report(Violation("a panic", member.log().partition("panicked")[2][:500]))
            elif not member.is_ended and member.process.poll() is not None:
                self.report(
                    Violation("a server that ended", f"{member.name}: {member.log()[-500:]}")
                )
