"""The test's connections to one server. All keys share them, as behind a proxy."""

import asyncio
import contextlib

import aiohttp
import grpc
from tritonclient.grpc import service_pb2_grpc

from .call import CallError, ConnectionLost, Violation

# A retry by the client would hide a lost request, or repeat a step.
CHANNEL = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]


def credentials(key):
    return {"authorization": f"Bearer {key}"} if key else {}


class Connection:
    def __init__(self, server, report):
        self.report = report
        self.channel = grpc.aio.insecure_channel(server.address["gRPC"], CHANNEL)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        self.session = aiohttp.ClientSession(
            f"http://{server.address['HTTP']}", connector=aiohttp.TCPConnector(limit=0)
        )
        self.streams = {}

    @contextlib.asynccontextmanager
    async def post(self, key, path, headers=(), **content):
        """Posts a request, and returns the response if its status is 200."""
        headers = credentials(key) | dict(headers)
        try:
            async with self.session.post(path, headers=headers, **content) as response:
                if response.status != 200:
                    raise CallError(f"{response.status} {await response.text()}")
                yield response
        except aiohttp.ClientError as error:
            raise ConnectionLost(f"no connection: {error!r}") from None

    async def unary(self, key, method, request):
        try:
            return await getattr(self.stub, method)(request, metadata=[*credentials(key).items()])
        except grpc.aio.AioRpcError as error:
            raise translate(error) from None

    def shared_stream(self, key):
        if key not in self.streams:
            self.streams[key] = Stream(self, key)
        return self.streams[key]

    async def end_streams(self):
        while self.streams:
            await self.streams.popitem()[1].end()

    async def close(self):
        for stream in self.streams.values():
            stream.cancel()
        await self.session.close()
        await self.channel.close()


def translate(error):
    text = f"{error.code().name} {error.details()}"
    # The server's own errors name the model, or say that it is stopping.
    if error.code().name in ("UNAVAILABLE", "CANCELLED") and "model" not in text:
        return ConnectionLost(f"no connection: {text}")
    return CallError(text)


class Stream:
    """A ModelStreamInfer call, on which requests go out in the order in which they were made."""

    def __init__(self, connection, key):
        self.report = connection.report
        self.outbox = asyncio.Queue()
        self.inboxes = {}
        self.failure = None
        metadata = [*credentials(key).items()]
        self.rpc = connection.stub.ModelStreamInfer(metadata=metadata)
        self.writer = asyncio.create_task(self.write())
        self.reader = asyncio.create_task(self.read())

    async def write(self):
        # If the call has failed, the reader reports why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while request := await self.outbox.get():
                await self.rpc.write(request)
            await self.rpc.done_writing()

    async def read(self):
        try:
            async for message in self.rpc:
                response = message.infer_response
                if response.id not in self.inboxes:
                    self.report(Violation("a response after its request's end", str(message)))
                    continue
                self.inboxes[response.id].put_nowait(message)
                if response.parameters["triton_final_response"].bool_param:
                    del self.inboxes[response.id]
            self.failure = ConnectionLost("the stream ended without an answer or an error")
        except grpc.aio.AioRpcError as error:
            self.failure = ConnectionLost(f"no connection: {error.code().name} {error.details()}")
        for inbox in self.inboxes.values():
            inbox.put_nowait(None)

    async def responses(self, request):
        if self.failure:
            raise self.failure
        inbox = self.inboxes[request.id] = asyncio.Queue()
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        self.outbox.put_nowait(request)
        while message := await inbox.get():
            if message.error_message:
                raise CallError(message.error_message)
            yield message.infer_response
            if message.infer_response.parameters["triton_final_response"].bool_param:
                return
        raise self.failure

    async def end(self):
        """Reads the stream to its end, so that a surplus response is noticed."""
        self.outbox.put_nowait(None)
        await self.reader
        self.cancel()

    def cancel(self):
        self.rpc.cancel()
        self.reader.cancel()
        self.writer.cancel()
