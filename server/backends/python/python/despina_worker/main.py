"""The main thread, which does what the server asks, one thing at a time."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import CoroutineType
from typing import Any

from . import imports, loading, pacing, side, writes
from .arena import Arena
from .config import ModelConfig
from .errors import TritonError, TritonModelException
from .readiness import Readiness
from .requests import RELEASE_RESCHEDULE, InferenceRequest, batch_tenant
from .responses import FINAL, InferenceResponse
from .side import Logger
from .wire import Link, Parcel

# With more names than this, a set is quicker to make than a list is to search.
FEW_OUTPUTS = 8


def serve(questions: int, answers: int, other: int, descriptor: int, capacity: int) -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    arena = Arena(descriptor, capacity)
    link = Link(questions, answers, arena)
    side.current = server = side.Side(Link(other, other, arena))
    worker, operation = Worker(link), ""
    while operation != "finalize":
        operation, argument, blob = link.receive()
        parcel, error, value = Parcel(arena, may_refer=True), None, None
        try:
            if operation == "execute":
                value = worker.execute(argument, blob, parcel)
            else:
                value = getattr(worker, operation)(*argument)
        except BaseException as raised:
            parcel.discard()
            error = report(raised)._packed()
        if side.current is None:
            # A fork of the model's has returned here.
            os._exit(0)
        unneeded = []
        if arena.unneeded or parcel.referred:
            if not parcel.referred:
                arena.telling.acquire()
            unneeded = arena.take_unneeded()
            parcel.settle(unneeded)
            arena.telling.release()
        link.send((server.sent, error, value), parcel.blob, unneeded)
        # Only after the answer, which an `is_ready` that never lets go of the GIL would hold back.
        if operation == "initialize" and worker.readiness:
            worker.readiness.start()
    # As an interpreter ends, but without waiting for the model's threads.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)


def report(raised: BaseException) -> TritonError:
    """The log gets the traceback, and the caller only its last line."""
    lines = traceback.format_exception(type(raised), raised, raised.__traceback__)
    is_ours = isinstance(raised, TritonModelException)
    own = [line for line in lines if "despina_worker" not in line and "<frozen " not in line]
    if any(line.startswith("  File") for line in own):
        Logger.log_error("".join(own).rstrip())
    return TritonError(str(raised) if is_ours else f"{type(raised).__name__}: {raised}")


class Worker:
    def __init__(self, link: Link) -> None:
        self.link, self.is_decoupled, self.is_iterative = link, False, False
        self.count = 0
        self.kind: Any = None
        self.model: Any = None
        self.readiness: Readiness | None = None
        self.loop: Any = None
        self.starting_loop = threading.Lock()
        # The loop itself holds tasks only weakly.
        self.running: set[Future[Any]] = set()

    check = staticmethod(loading.check)

    def load(self, script: str, package: str, folder: str, imported: list[list[str]]) -> None:
        imports.keep_other_sources()
        writes.watch([seen for seen, _ in imported])
        loading.model_dir = folder
        self.kind = loading.load(script, package, imported)

    def complete(self, written: str) -> str | None:
        if not hasattr(self.kind, "auto_complete_config"):
            return None
        config = self.kind.auto_complete_config(ModelConfig(written))
        if not isinstance(config, ModelConfig):
            raise TritonModelException(
                "auto_complete_config must return the config that it is given"
            )
        return str(config)

    def initialize(self, args: dict[str, str], is_decoupled: bool, is_iterative: bool) -> Any:
        """Gives where a backend of ours has found a tokenizer, with the context and vocabulary."""
        self.is_decoupled, self.is_iterative, self.model = is_decoupled, is_iterative, self.kind()
        if hasattr(self.model, "initialize"):
            self.settled(self.model.initialize(args))
        pacing.standing_threads.update(threading.enumerate())
        if callable(getattr(self.model, "is_ready", None)):
            self.readiness = Readiness(self.model.is_ready, self.settled)
        return getattr(self.model, "despina_language", None)

    def finalize(self) -> None:
        if self.readiness:
            self.readiness.stopped.set()
            self.readiness = None
        model, self.model = self.model, None
        if hasattr(model, "finalize"):
            self.settled(model.finalize())

    def execute(self, packed: list[Any], blob: bytearray, parcel: Parcel) -> list[Any]:
        """Gives for each request its response, "again" to have it once more, or "open"."""
        requests = []
        tenant = [""]
        for entry in packed:
            it = InferenceRequest.__new__(InferenceRequest)
            (
                it._id,
                inputs,
                it._outputs,
                it._parameters,
                it._correlation_id,
                it._flags,
                it._timeout,
                it._trace,
                it._tenant,
                it._cache_salt,
            ) = entry
            if len(it._outputs) > FEW_OUTPUTS:
                it._outputs = frozenset(it._outputs)
            # A batch is one tenant's, apart from rows that only fill a place.
            tenant[0] = it._tenant or tenant[0]
            it._inputs, it._is_decoupled = self.link.unpack(inputs, blob), self.is_decoupled
            # The server numbers them in the same way.
            it._key = self.count = self.count + 1
            requests.append(it)
        batch_tenant.set(tenant)
        try:
            responses = self.model.execute(list(requests))
            if type(responses) is CoroutineType and self.is_decoupled:
                self.overlap(responses, requests, tenant[0])
                responses = None
            elif type(responses) is CoroutineType:
                responses = self.settled(responses)
            if responses is None:
                responses = [None] * len(requests)
            elif self.is_decoupled:
                raise TritonModelException("a decoupled model's execute must return None")
            elif not isinstance(responses, (list, tuple)) or len(responses) != len(requests):
                given = f"{len(responses)}" if isinstance(responses, list) else f"{type(responses)}"
                raise TritonModelException(
                    f"execute must return a list of {len(requests)} responses, not {given}"
                )
            verdicts = []
            for it, response in zip(requests, responses):
                verdicts.append(self.verdict(it, response, parcel))
        except BaseException:
            # The server fails them.
            for request in requests:
                request.get_response_sender()._is_closed = True
            raise
        finally:
            tenant.clear()
        if parcel.referred:
            # Those blocks become unneeded as this returns, and only our answer may say so.
            self.link.arena.telling.acquire()
        return verdicts

    def verdict(self, request: InferenceRequest, response: Any, parcel: Parcel) -> Any:
        sender = request._sender
        if request._release_flags == RELEASE_RESCHEDULE:
            if response is not None or not self.is_iterative:
                raise TritonModelException(
                    "to reschedule a request, set iterative_sequence, and return None for it"
                )
            # It comes again with a new one.
            request.get_response_sender()._is_closed = True
            return "again"
        if response is None:
            # If the model keeps neither the request nor this, its finaliser ends the request.
            request.get_response_sender()
            return "open"
        if not isinstance(response, InferenceResponse):
            raise TritonModelException(
                f"execute must return InferenceResponses, not {type(response)}"
            )
        if sender:
            sender._is_closed = True
        return {"response": response._packed(parcel, request._outputs)}

    def overlap(
        self, execution: Coroutine[Any, Any, Any], requests: list[InferenceRequest], owner: str
    ) -> None:
        """Lets the next batch begin while this one waits."""

        async def guarded() -> None:
            tenant = [owner]
            batch_tenant.set(tenant)
            try:
                await execution
            except BaseException as raised:
                failure = InferenceResponse(error=report(raised))
                for sender in (request.get_response_sender() for request in requests):
                    if not sender._is_closed:
                        sender.send(failure, FINAL)
            finally:
                tenant.clear()

        future = self.schedule(guarded)
        self.running.add(future)
        future.add_done_callback(self.running.discard)

    def settled(self, value: Any) -> Any:
        """What a method gave, or if it was async, what that came to."""

        async def guarded() -> tuple[Any, BaseException | None]:
            try:
                return await value, None
            # SystemExit would end the loop.
            except BaseException as raised:
                return None, raised

        if type(value) is not CoroutineType:
            return value
        result, raised = self.schedule(guarded).result()
        if raised is not None:
            raise raised
        return result

    def schedule(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Future[Any]:
        # Importing this takes as long as the rest of the start.
        import asyncio

        with self.starting_loop:
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                threading.Thread(target=self.loop.run_forever, name="despina", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work(), self.loop)
