from __future__ import annotations

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            mask = inputs["attention_mask"].astype(np.float32)
            total = (inputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
            embedding = total / np.linalg.norm(total, axis=1, keepdims=True).clip(1e-12)
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)]))
        return responses
