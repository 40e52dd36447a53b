"""Writes a scenario's model files, and starts and controls its server processes."""

import asyncio
import contextlib
import os
import re
import subprocess
import time
import uuid
from dataclasses import dataclass
from functools import partial

import stand_in
from clusters import Nats, metric, write_llm
from harness import WAIT_SECONDS, Server

from .call import CallError, Violation
from .connection import Connection, credentials
from .remote_models import REMOTE_KEY

ADMIN_KEY = "key-of-the-administrator"
QUEUE_SIZE = 64
# Seconds after which a start or a load is taken to hang.
LOAD_WAIT_SECONDS = 4 * WAIT_SECONDS
# Two models of which an on-demand site can hold only one. Their KV memory is never touched.
FILLERS = ("filler0", "filler1")
MEMORY_BUDGET = "1500M"
FILLER_SIZE = "800M"


@dataclass
class Editions:
    """Tracks which edition of a model is in its folder, and which editions may be serving."""

    on_disk: int = 0
    oldest: int = 0
    newest: int = 0


async def until(check, what):
    """Waits until a check holds. The check may block."""
    deadline = time.monotonic() + LOAD_WAIT_SECONDS
    while not await asyncio.to_thread(check):
        if time.monotonic() > deadline:
            raise Violation("a wait without an end", f"waiting for {what}")
        await asyncio.sleep(0.01)


class Member(Server):
    """A server that the test calls from its event loop."""

    def __init__(self, name, folder, repository, flags, env, has_log_reader):
        """A log reader is a process that copies the server's stderr from a pipe to a file."""
        self.stderr_path = folder / f"{name}-{uuid.uuid4().hex}.stderr"
        self.stderr_path.touch()
        launcher = []
        if has_log_reader:
            os.mkfifo(pipe := self.stderr_path.with_suffix(".pipe"))
            launcher = ["sh", "-c", 'exec "$@" 2>"$0"', pipe]
        super().__init__(folder, repository, flags, env | {"TMPDIR": str(folder)}, launcher)
        if has_log_reader:
            with self.stderr_path.open("wb") as copy:
                self.log_reader = subprocess.Popen(["cat", pipe], stdout=copy)
            self.cleanup.callback(self.log_reader.wait)
            self.cleanup.callback(self.log_reader.kill)
        self.name = name
        self.flags = flags
        # Whether a fault has ended it on purpose.
        self.is_ended = False
        self.log_path = self.log_path.rename(folder / f"{name}-{self.process.pid}.log")

    def log(self):
        return super().log() + self.stderr_path.read_text(errors="replace")

    async def listening(self):
        await until(
            lambda: "\nMetrics " in self.log() or self.process.poll() is not None, self.name
        )
        if self.process.poll() is not None:
            raise Violation("a server that did not start", self.log()[-2000:])
        self.address = dict(re.findall(r"^(HTTP|gRPC|Metrics) +(\S+)$", self.log(), re.MULTILINE))


class Deployment:
    def __init__(self, scenario, folder, report):
        self.scenario = scenario
        self.folder = folder
        self.report = report
        self.signals = folder / "signals"
        self.signals.mkdir()
        self.editions = {model: Editions() for model in scenario.models if model.has_editions}
        self.members = []
        self.env = self.new_machine("machine")
        self.has_log_readers = False
        # For each site, the servers that hold its models, and the one that callers use.
        self.holders = {}
        self.entries = {}
        self.connections = {}
        # Faults take turns to change files and processes, so that each knows what it has done.
        self.lock = asyncio.Lock()
        self.cleanup = contextlib.AsyncExitStack()

    def new_machine(self, name):
        """Returns the environment of a machine that has the scenario's GPUs."""
        if not self.scenario.gpus:
            return {}
        (self.folder / name).mkdir()
        return stand_in.build(self.folder / name, devices=self.scenario.gpus, race_blocks=0)

    def repository(self, site):
        return self.folder / site.name

    def entry(self, site):
        return self.entries[site]

    def connection(self, site):
        return self.connections[self.entry(site)]

    def signal(self, *words):
        return self.signals / "-".join(words)

    @contextlib.contextmanager
    def holding(self, names):
        """Within the block, Python models with these names pause, as do calls with these ids."""
        for name in names:
            self.signal("hold", name).touch()
        try:
            yield
        finally:
            for name in names:
                self.signal("hold", name).unlink(missing_ok=True)

    def ids_that_ran(self):
        """Returns the ids of the calls that have reached a Python model."""
        log = self.signal("ran")
        return set(log.read_text().split()) if log.exists() else set()

    async def start(self):
        for fault in (fault for each in self.scenario.rounds for fault in each.faults):
            fault.prepare(self)
        for site in self.scenario.sites:
            for model in site.models:
                model.write(self)
            await (self.start_cluster(site) if site.is_cluster else self.start_server(site))
        await self.settle()

    async def start_server(self, site):
        if site.is_on_demand:
            for name in FILLERS:
                folder = write_llm(self.repository(site), name)
                (folder / "model.json").write_text(f'{{"kv_cache_memory_bytes": "{FILLER_SIZE}"}}')
        member = await self.launch(site.name, self.repository(site), self.holder_flags(site))
        self.holders[site] = [member]
        self.entries[site] = member

    async def start_cluster(self, site):
        nats = self.cleanup.enter_context(contextlib.closing(Nats(self.folder)))
        flags = [f"--nats-url={nats.url}", "--cluster-secret=the-secret-of-the-cluster"]
        own_flags = [*flags, *self.holder_flags(site)]
        workers = [
            self.launch(f"worker{at}", self.repository(site), [*own_flags, f"--role={role}"])
            for at, role in enumerate(self.scenario.roles)
        ]
        self.holders[site] = list(await asyncio.gather(*workers))
        flags += ["--role=gateway", f"--router={self.scenario.router}", *self.common_flags()]
        flags.append("--prefill-threshold=16")
        self.entries[site] = await self.launch("gateway", None, flags)

    def common_flags(self):
        flags = ["--threads=2", f"--max-queue-size={QUEUE_SIZE}"]
        flags.append(f"--exit-timeout-secs={WAIT_SECONDS}")
        if any(self.scenario.keys):
            flags += [f"--api-key={key}" for key in [*self.scenario.keys, REMOTE_KEY]]
            flags.append(f"--admin-key={ADMIN_KEY}")
        return flags

    def holder_flags(self, site):
        flags = [*self.common_flags(), "--cache-config=local,size=1048576"]
        # The scenario's own text models ask for their GPUs, and those that faults bring take none.
        flags.append("--engine=cpu")
        # On a lone server's GPUs, KV memory has its default size, which changes at each reload.
        if site.is_cluster or not self.scenario.gpus:
            flags.append("--kv-cache-memory-bytes=4M")
        if site.is_on_demand:
            return [
                *flags,
                "--model-control-mode=on-demand",
                f"--model-memory-budget={MEMORY_BUDGET}",
            ]
        return [*flags, "--model-control-mode=explicit", "--load-model=*"]

    async def launch(self, name, repository, flags):
        member = Member(name, self.folder, repository, flags, self.env, self.has_log_readers)
        self.cleanup.callback(member.close)
        self.members.append(member)
        await member.listening()
        self.connections[member] = Connection(member, self.report)
        self.cleanup.push_async_callback(self.connections[member].close)
        return member

    async def load(self, member, model):
        """Asks a server to load a model, and returns the error, or None."""
        path = f"/v2/repository/models/{model.name}/load"
        try:
            async with self.connections[member].post(ADMIN_KEY, path, json={}):
                return None
        except CallError as error:
            return str(error)

    def may_serve_files_on_disk(self, models):
        for model in models:
            if editions := self.editions.get(model):
                editions.newest = editions.on_disk

    async def settle(self):
        """Waits until every model is ready, and a gateway has both workers for each."""
        for site in self.scenario.sites:
            for model in [] if site.is_on_demand else site.models:
                await until(partial(self.is_ready, model), f"{model.name} to be ready")

    def is_ready(self, model):
        site = model.site
        path = f"/v2/models/{model.name}/ready"
        headers = credentials(ADMIN_KEY)
        if any(each.request("GET", path, headers=headers)[0] != 200 for each in self.holders[site]):
            return False
        return not site.is_cluster or metric(self.entry(site), "cluster_workers", model.name) == 2
