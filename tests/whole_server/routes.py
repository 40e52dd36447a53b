"""The ways to make a call. Each is a function that adds the responses to the call's record."""

import contextlib
import json

import numpy as np
from harness import Region
from tritonclient import utils
from tritonclient.grpc import service_pb2

from .call import CallError, ConnectionLost, Violation
from .connection import Stream

ROUTES = []


def route(carries, is_openai=False):
    """Adds a route for the calls for which `carries(model, question)` holds."""

    def add(function):
        function.carries = carries
        function.is_openai = is_openai
        ROUTES.append(function)
        return function

    return add


def has_tensors(model, question):
    return question.inputs is not None


def has_one_response(model, question):
    return has_tensors(model, question) and not model.is_decoupled


def path(call, verb):
    version = f"/versions/{call.version}" if call.version else ""
    return f"/v2/models/{call.model.name}{version}/{verb}"


def describe(call, name):
    array = call.question.inputs[name]
    shape = call.question.claimed_shape or array.shape
    return {"name": name, "datatype": utils.np_to_triton_dtype(array.dtype), "shape": shape}


def encode(array):
    return utils.serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()


def decode(datatype, shape, raw):
    if datatype == "BYTES":
        values = [text.decode() for text in utils.deserialize_bytes_tensor(raw)]
        return np.array(values, object).reshape(shape)
    return np.frombuffer(raw, utils.triton_to_np_dtype(datatype)).reshape(shape)


def record(call, response_id, version, outputs):
    if response_id != call.id:
        raise Violation("another request's response", f"it has the id {response_id!r}")
    if outputs:
        call.reported_versions.add(int(version))
        call.responses.append(outputs)


def json_request(call, inputs, **output_parameters):
    output = {"name": call.question.output, "parameters": output_parameters}
    return {"id": call.id, "parameters": call.parameters(), "inputs": inputs, "outputs": [output]}


@route(has_one_response)
async def http_json(connection, call):
    arrays = call.question.inputs.items()
    inputs = [describe(call, name) | {"data": array.ravel().tolist()} for name, array in arrays]
    body = json_request(call, inputs)
    async with connection.post(call.key, path(call, "infer"), json=body) as response:
        answer = await response.json()
    outputs = {
        output["name"]: np.float32(output["data"]).reshape(output["shape"])
        for output in answer["outputs"]
    }
    record(call, answer["id"], answer["model_version"], outputs)


@route(has_one_response)
async def http_binary(connection, call):
    arrays = call.question.inputs.items()
    inputs = [
        describe(call, name) | {"parameters": {"binary_data_size": len(encode(array))}}
        for name, array in arrays
    ]
    head = json.dumps(json_request(call, inputs, binary_data=True)).encode()
    body = head + b"".join(encode(array) for _, array in arrays)
    length = "Inference-Header-Content-Length"
    headers = {length: str(len(head))}
    async with connection.post(call.key, path(call, "infer"), headers, data=body) as response:
        content = await response.read()
        size = int(response.headers[length])
    answer = json.loads(content[:size])
    [output] = answer["outputs"]
    array = decode(output["datatype"], output["shape"], content[size:])
    record(call, answer["id"], answer["model_version"], {output["name"]: array})


def flat_request(call):
    inputs = {name: array.ravel().tolist() for name, array in call.question.inputs.items()}
    return {"id": call.id, "parameters": call.parameters()} | inputs


def record_flat(call, answer):
    if "error" in answer:
        raise CallError(answer["error"])
    name = call.question.output
    outputs = {name: np.array(answer[name], object)} if name in answer else {}
    record(call, answer["id"], answer["model_version"], outputs)


async def events(response):
    async for line in response.content:
        if line.startswith(b"data: "):
            yield line[6:].strip()


@route(lambda model, question: question.is_flat and not model.is_decoupled)
async def generate(connection, call):
    body = flat_request(call)
    async with connection.post(call.key, path(call, "generate"), json=body) as response:
        record_flat(call, await response.json())


@route(lambda model, question: question.is_flat)
async def generate_stream(connection, call):
    body = flat_request(call)
    async with connection.post(call.key, path(call, "generate_stream"), json=body) as response:
        async for event in events(response):
            record_flat(call, json.loads(event))


def grpc_request(call):
    request = service_pb2.ModelInferRequest(
        id=call.id, model_name=call.model.name, model_version=str(call.version or "")
    )
    for name, array in call.question.inputs.items():
        request.inputs.add(**describe(call, name))
        request.raw_input_contents.append(encode(array))
    request.outputs.add(name=call.question.output)
    for name, value in call.parameters().items():
        kind = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(value)]
        setattr(request.parameters[name], kind, value)
    return request


def record_grpc(call, response, contents):
    outputs = {
        output.name: decode(output.datatype, output.shape, raw)
        for output, raw in zip(response.outputs, contents, strict=True)
    }
    record(call, response.id, response.model_version, outputs)


@route(has_one_response)
async def grpc_unary(connection, call):
    response = await connection.unary(call.key, "ModelInfer", grpc_request(call))
    record_grpc(call, response, response.raw_output_contents)


@route(has_tensors)
async def shared_stream(connection, call):
    async for response in connection.shared_stream(call.key).responses(grpc_request(call)):
        record_grpc(call, response, response.raw_output_contents)


@route(has_tensors)
async def own_stream(connection, call):
    stream = Stream(connection, call.key)
    try:
        async for response in stream.responses(grpc_request(call)):
            record_grpc(call, response, response.raw_output_contents)
        await stream.end()
    finally:
        stream.cancel()


@contextlib.asynccontextmanager
async def registered(connection, call, size):
    with contextlib.ExitStack() as stack:
        region = Region(size)
        stack.callback(region.remove)
        request = service_pb2.SystemSharedMemoryRegisterRequest(
            name=call.region, key=region.key, byte_size=size
        )
        try:
            await connection.unary(call.key, "SystemSharedMemoryRegister", request)
        except CallError as error:
            raise ConnectionLost(f"no region: {error}") from None
        try:
            yield region
        finally:
            request = service_pb2.SystemSharedMemoryUnregisterRequest(name=call.region)
            with contextlib.suppress(ConnectionLost):
                await connection.unary(call.key, "SystemSharedMemoryUnregister", request)


@route(lambda model, question: question.output_bytes and not model.is_decoupled)
async def shared_memory(connection, call):
    request = grpc_request(call)
    content = request.raw_input_contents.pop()
    size = call.question.output_bytes
    places = [(request.inputs[0], 0, len(content)), (request.outputs[0], len(content), size)]
    for tensor, offset, byte_size in places:
        tensor.parameters["shared_memory_region"].string_param = call.region
        tensor.parameters["shared_memory_offset"].int64_param = offset
        tensor.parameters["shared_memory_byte_size"].int64_param = byte_size
    async with registered(connection, call, len(content) + size) as region:
        region.memory.buf[: len(content)] = content
        response = await connection.unary(call.key, "ModelInfer", request)
        record_grpc(call, response, [bytes(region.memory.buf[len(content) :])])


@route(lambda model, question: question.body and question.is_on_openai, is_openai=True)
async def openai(connection, call):
    body = call.question.body | {"model": call.model.name}
    async with connection.post(call.key, call.question.path, json=body) as response:
        call.responses.append(await response.json())


@route(lambda model, question: question.can_stream, is_openai=True)
async def openai_stream(connection, call):
    body = call.question.body | {"model": call.model.name, "stream": True}
    body["stream_options"] = {"include_usage": True}
    async with connection.post(call.key, call.question.path, json=body) as response:
        lines = [event async for event in events(response)]
    if lines.count(b"[DONE]") != 1 or lines[-1] != b"[DONE]":
        raise Violation("a stream without exactly one end", str(lines))
    for event in map(json.loads, lines[:-1]):
        if "error" in event:
            raise CallError(str(event["error"]))
        call.responses.append(event)
