"""Faults in which processes are killed or told to stop."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from pythons import workers

from ..call import Call, CallError, Step, Violation
from ..deployment import until
from ..routes import own_stream
from .fault import Fault, fault, says, was_withdrawn


@contextlib.asynccontextmanager
async def holding_a_call(run, models):
    """Enters once one of these models is paused in Python mid-call, or the traffic has ended."""
    deployment = run.deployment
    names = [model.name for model in models if model.is_python]
    held = [deployment.signal("held", name) for name in names]
    for path in held:
        path.unlink(missing_ok=True)
    with deployment.holding(names):
        await until(
            lambda: not names or any(map(Path.exists, held)) or not run.callers,
            "a call to reach a Python model",
        )
        yield


@fault
class KillPython(Fault):
    """A Python model's processes on one server get SIGKILL."""

    def __init__(self, scenario, model=None):
        super().__init__(scenario)
        self.model = model or scenario.dice.choice([m for m in scenario.models if m.is_python])
        self.killed = []

    async def strike(self, run):
        deployment = run.deployment
        async with deployment.lock, holding_a_call(run, [self.model]):
            for pid in workers(deployment.holders[self.model.site][0]):
                if deployment.signal("pid", self.model.name, str(pid)).exists():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                    self.killed.append(pid)

    async def recover(self, run):
        """The server knows of a death once it has reaped the process, and no sooner."""
        folders = [Path(f"/proc/{pid}") for pid in self.killed]
        await until(lambda: not any(map(Path.exists, folders)), "a killed process to be reaped")

    def allows(self, call):
        is_withdrawn = was_withdrawn(call, self.model.site)
        return self.reaches(call.model) and (is_withdrawn or says(call, "Python process"))

    def allows_with(self, other, call):
        """While the model restarts on one worker and the other is dead, nobody can serve it."""
        is_last = isinstance(other, KillWorker) and other.site is self.model.site
        return is_last and self.reaches(call.model) and says(call, "has no healthy worker")

    def ends_sequences_of(self, model):
        return self.reaches(model)


@fault
class KillWorker(Fault):
    """One of a cluster's workers gets SIGKILL. Only streams and sequences may notice."""

    @classmethod
    def fits(cls, scenario):
        return scenario.sites[0].is_cluster

    def __init__(self, scenario):
        super().__init__(scenario)
        self.site = scenario.sites[0]

    def reaches(self, model):
        return any(part.site is self.site for part in model.parts())

    async def strike(self, run):
        async with run.deployment.lock, holding_a_call(run, self.site.models):
            member = run.deployment.holders[self.site][1]
            member.is_ended = True
            member.close()

    async def recover(self, run):
        deployment = run.deployment
        holders = deployment.holders[self.site]
        gateway = deployment.entry(self.site)
        await until(lambda: not re.search(r"cluster_workers\S* 2", gateway.metrics()), "its loss")
        deployment.may_serve_files_on_disk(self.site.models)
        holders[1] = await deployment.launch(
            holders[1].name, holders[1].repository, holders[1].flags
        )

    def allows(self, call):
        # A generation moves to the other worker, and a stream of tensors cannot.
        is_stream = call.model.is_decoupled and not call.question.can_stream
        may_notice = is_stream or call.model.is_stateful
        return self.reaches(call.model) and may_notice and says(call, "worker")

    def ends_sequences_of(self, model):
        return self.reaches(model)


class Stop(Fault):
    """A server gets SIGTERM, and must finish the calls and sequences that it has begun.

    Every scenario ends with this.
    """

    def __init__(self, scenario):
        super().__init__(scenario)
        self.site = scenario.dice.choice(scenario.sites)
        roles = ["worker", "gateway"] if self.site.is_cluster else ["server"]
        self.is_worker = scenario.dice.pick("stop signal to", roles) == "worker"
        # The ids of the calls that are known to have been accepted.
        self.accepted = set()

    def reaches(self, model):
        return any(part.site is self.site for part in model.parts())

    async def strike(self, run):
        deployment = run.deployment
        holder = deployment.holders[self.site][0]
        self.member = holder if self.is_worker else deployment.entry(self.site)
        async with holding_a_call(run, self.site.models):
            self.member.is_ended = True
            self.member.process.terminate()
            await asyncio.sleep(0.05)

    async def recover(self, run):
        await self.end_abandoned_sequences(run)
        process = self.member.process
        is_hurried = False
        if self.may_have_orphans(run):
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, 2)
            is_hurried = process.poll() is None
            process.terminate()
        await until(lambda: process.poll() is not None, "the server to stop")
        if (status := process.returncode) and not (is_hurried and status == 1):
            raise Violation("a stop that failed", f"{self.member.name} exited with {status}")
        self.accepted = run.deployment.ids_that_ran()

    def may_have_orphans(self, run):
        """Returns whether a sequence has failed at a remote model or at a Python model that calls
        another.

        Neither can tell the model behind it, so the sequence stays open there until its idle limit.
        """
        calls = [call for each in run.scenario.rounds for call in each.calls()]
        failed = {call.model for call in calls if call.step and call.error}
        parts = {part for model in failed if self.reaches(model) for part in model.parts()}
        return any(
            part.is_stateful and part.steps and (part.is_remote or part.is_python) for part in parts
        )

    async def end_abandoned_sequences(self, run):
        """A caller who lost its connection has left a sequence open, which holds the server."""
        calls = [call for each in run.scenario.rounds for call in each.calls() if call.step]
        latest = {
            (call.model, call.key, call.step.sequence_id): call for call in calls if call.sent
        }
        for call in latest.values():
            if self.reaches(call.model) and not (call.step.is_end and call.is_answered):
                step = Step(call.step.sequence_id, is_start=False, is_end=True)
                question = call.step.start.question
                end = Call(
                    "end", call.key, call.model, call.version, question, own_stream, "", step
                )
                with contextlib.suppress(CallError):
                    await own_stream(run.deployment.connection(call.model.site), end)

    def allows(self, call):
        if not self.reaches(call.model) or (self.is_worker and not call.model.is_stateful):
            return False
        if call.step and call.step.start.is_answered and not self.gets_plain_calls(call.model):
            return False
        if call.model.site is self.site:
            has_begun = call.responses or call.id in self.accepted
            return not has_begun and says(call, "shutting down|no connection")
        return says(call, r"shutting down|127\.0\.0\.1:\d+")

    def gets_plain_calls(self, model):
        """Returns whether a model on another site sends this site calls outside any sequence."""
        remote = [part for part in model.parts() if part.is_remote and part.site is not self.site]
        return any(not part.is_stateful for part in remote)

    def __str__(self):
        return f"Stop of {'a worker' if self.is_worker else 'the entry'} of {self.site.name}"
