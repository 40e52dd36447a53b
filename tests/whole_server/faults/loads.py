"""Faults of files and of loading."""

import asyncio

from ..call import Violation
from ..deployment import FILLERS
from .fault import Fault, fault, was_withdrawn
from .processes import KillPython


@fault
class Reload(Fault):
    """A model's files get a new edition, and a load call follows."""

    def __init__(self, scenario):
        super().__init__(scenario)
        self.model = scenario.dice.choice([each for each in scenario.models if each.has_editions])

    def change_files(self, deployment):
        editions = deployment.editions[self.model]
        editions.on_disk += 1
        if self.model.site.is_on_demand:
            editions.newest = editions.on_disk
        self.model.write_edition(deployment, editions.on_disk)

    async def load(self, deployment):
        editions = deployment.editions[self.model]
        editions.newest = editions.on_disk
        await self.call_load(deployment)
        editions.oldest = editions.on_disk

    async def call_load(self, deployment):
        for member in deployment.holders[self.model.site]:
            if not member.is_ended and (error := await deployment.load(member, self.model)):
                raise Violation("a load that failed", f"{self.model.name}: {error}")

    async def strike(self, run):
        async with run.deployment.lock:
            self.change_files(run.deployment)
            await self.load(run.deployment)

    def allows(self, call):
        return self.reaches(call.model) and was_withdrawn(call, self.model.site)

    def ends_sequences_of(self, model):
        return self.reaches(model)


@fault
class ChangedFiles(Reload):
    """A model's files change, and nothing is loaded until the round is over.

    Its Python worker, if it has one, is killed meanwhile, and the next must run the loaded code.
    """

    def __init__(self, scenario):
        super().__init__(scenario)
        self.kill = KillPython(scenario, self.model) if self.model.is_python else Fault(scenario)

    async def strike(self, run):
        async with run.deployment.lock:
            self.change_files(run.deployment)
        await self.kill.strike(run)

    async def recover(self, run):
        await self.kill.recover(run)
        await self.load(run.deployment)

    def allows(self, call):
        return self.kill.allows(call)

    def allows_with(self, other, call):
        return self.kill.allows_with(other, call)

    def ends_sequences_of(self, model):
        return self.kill.ends_sequences_of(model)


@fault
class ConfigEdit(Reload):
    """A config changes in a way that concerns no answer, so no call and no sequence may notice."""

    def __init__(self, scenario):
        Fault.__init__(self, scenario)
        stateful = [
            each for each in scenario.models if each.is_stateful and each.site is scenario.sites[0]
        ]
        self.model = scenario.dice.choice(stateful)
        edits = {"a comment": "# An edit.\n"}
        if not self.model.steps:
            edits["more instances"] = "instance_group { count: 2 }\n"
        self.line = edits[scenario.dice.pick("config edit", edits)]

    async def strike(self, run):
        deployment = run.deployment
        async with deployment.lock:
            editions = [
                deployment.editions[part] for part in self.model.parts() if part.has_editions
            ]
            # The load would also find the files that another fault has changed.
            if any(each.on_disk != each.oldest for each in editions):
                return
            draft = deployment.folder / "draft"
            path = self.model.folder(deployment) / "config.pbtxt"
            draft.write_text(path.read_text() + self.line)
            draft.replace(path)
            await self.call_load(deployment)

    def allows(self, call):
        return False

    def ends_sequences_of(self, model):
        return False


@fault
class BrokenReload(Fault):
    """A load call finds a broken file. It must fail, and change nothing."""

    @classmethod
    def victims(cls, scenario):
        return [
            each for each in scenario.models if each.has_editions and not each.site.is_on_demand
        ]

    @classmethod
    def fits(cls, scenario):
        return bool(cls.victims(scenario))

    def __init__(self, scenario):
        super().__init__(scenario)
        self.model = scenario.dice.choice(self.victims(scenario))

    async def strike(self, run):
        deployment = run.deployment
        async with deployment.lock:
            self.model.write_edition(deployment, None)
            for member in deployment.holders[self.model.site]:
                if not member.is_ended and not await deployment.load(member, self.model):
                    run.report(Violation("a load of a broken file that succeeded", self.model.name))
            self.model.write_edition(deployment, deployment.editions[self.model].on_disk)


@fault
class Eviction(Fault):
    """Two large models take turns on an on-demand site, and push out every model that is idle."""

    @classmethod
    def fits(cls, scenario):
        return scenario.sites[0].is_on_demand

    async def strike(self, run):
        connection = run.deployment.connection(run.scenario.sites[0])
        # A filler is asked twice, so that the other models have been idle for longer than it has.
        for name in [name for name in FILLERS * 2 for _ in range(2)]:
            body = {"model": name, "prompt": "a", "max_tokens": 1}
            async with connection.post(run.scenario.keys[0], "/v1/completions", json=body):
                await asyncio.sleep(0.02)
