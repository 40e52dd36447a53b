"""Clients of the v2 protocol that register CUDA memory, over HTTP and over gRPC."""

import base64
import http.client
import importlib
import json

import numpy as np


class RefusedError(Exception):
    pass


class Http:
    """An input is an array, alone or with its place: a region, a size and an offset."""

    def __init__(self, address):
        self.address, self.link = address, http.client.HTTPConnection(address, timeout=120)

    def call(self, path, body=None, tail=b""):
        head = json.dumps(body or {}).encode()
        headers = {"Inference-Header-Content-Length": len(head)} if tail else {}
        self.link.request("GET" if body is None else "POST", f"/v2/{path}", head + tail, headers)
        response = self.link.getresponse()
        answer = response.read()
        if response.status != 200:
            raise RefusedError(answer.decode())
        length = int(response.getheader("Inference-Header-Content-Length", len(answer)))
        return json.loads(answer[:length] or "{}"), memoryview(answer)[length:]

    def register(self, name, handle, device, size):
        body = {"raw_handle": {"b64": base64.b64encode(handle).decode()}, "device_id": device}
        self.call(f"cudasharedmemory/region/{name}/register", body | {"byte_size": size})

    def unregister(self, name):
        self.call(f"cudasharedmemory/region/{name}/unregister", {})

    def infer(self, model, inputs, outputs):
        """Gives the one output that has no place, if there is one."""
        body, tail = {"inputs": [], "outputs": []}, b""
        for name, value in inputs.items():
            array, place = value if isinstance(value, tuple) else (value, None)
            tail += b"" if place else array.tobytes()
            parameters = placed(place) or {"binary_data_size": array.nbytes}
            tensor = {"name": name, "datatype": "FP32", "shape": array.shape}
            body["inputs"].append(tensor | {"parameters": parameters})
        for name, place in outputs.items():
            parameters = placed(place) or {"binary_data": True}
            body["outputs"].append({"name": name, "parameters": parameters})
        return np.frombuffer(self.call(f"models/{model}/infer", body, tail)[1], np.float32)


def placed(place):
    keys = (f"shared_memory_{key}" for key in ("region", "byte_size", "offset"))
    return place and dict(zip(keys, place, strict=True))


class Grpc:
    def __init__(self, address):
        self.address, self.module = address, importlib.import_module("tritonclient.grpc")
        self.client = self.module.InferenceServerClient(address)
        self.unregister = self.client.unregister_cuda_shared_memory

    def register(self, name, handle, device, size):
        try:
            self.client.register_cuda_shared_memory(name, base64.b64encode(handle), device, size)
        except self.module.InferenceServerException as error:
            raise RefusedError(str(error)) from None

    def infer(self, model, inputs, outputs):
        tensors, wanted = [], [self.module.InferRequestedOutput(name) for name in outputs]
        for name, value in inputs.items():
            array, place = value if isinstance(value, tuple) else (value, None)
            tensor = self.module.InferInput(name, array.shape, "FP32")
            tensors.append(
                tensor.set_shared_memory(*place) if place else tensor.set_data_from_numpy(array)
            )
        for output, place in zip(wanted, outputs.values(), strict=True):
            if place:
                output.set_shared_memory(*place)
        response = self.client.infer(model, tensors, outputs=wanted).get_response()
        return np.frombuffer(b"".join(response.raw_output_contents), np.float32)
