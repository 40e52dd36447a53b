"""Checks references to tensors on a GPU."""

import numpy as np

from ..server import until
from .memory import MEGABYTE, cuda, same, values


def references(first, second):
    """An output stays on the GPU, and a second server takes it from there."""

    def double(client, x, reference=None):
        request = client.module.service_pb2.ModelInferRequest(model_name="double_gpu")
        tensor = request.inputs.add(name="X", datatype="FP32", shape=x.shape)
        if reference:
            tensor.parameters["despina_reference"].string_param = reference
        else:
            request.raw_input_contents.append(x.tobytes())
            request.parameters["despina_reference_threshold"].int64_param = 1
        return client.client._client_stub.ModelInfer(request)

    for turn in range(40):
        x, taker = values(8 * MEGABYTE), [first, second][turn % 2]
        reference = double(first, x).outputs[0].parameters["despina_reference"].string_param
        assert " gpu=" in reference, reference
        same(np.frombuffer(double(taker, x, reference).raw_output_contents[0], np.float32), 4 * x)
        if turn == 9:
            before = cuda.free_bytes()
    until(lambda: before - cuda.free_bytes() < 256 * MEGABYTE)
