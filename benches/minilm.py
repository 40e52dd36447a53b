"""What serving costs a real model: MiniLM over gRPC beside ONNX Runtime called in process.

Both sides run the same file on the same batches, with as many threads as there are cores.
"""

import argparse
import os
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from report import Report
from servers import HOST, running
from tritonclient.grpc import service_pb2

# Without dynamic batching, so that the server runs exactly the batches that it is sent.
CONFIG = """
max_batch_size: 32
input { name: "input_ids" }
output { name: "last_hidden_state" }
"""
SHAPES = [(1, 128), (8, 128), (32, 32)]
# Many short rounds, so that a pair sees the same machine.
TOKENS_A_ROUND = 6144
# One request runs while the next one travels.
IN_FLIGHT = 2

Batch = dict[str, NDArray[np.int64]]


def make_batches(shape: tuple[int, int]) -> list[Batch]:
    random = np.random.default_rng(0)
    return [
        {
            "input_ids": random.integers(1000, 30000, shape, np.int64),
            "attention_mask": np.ones(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        for _ in range(TOKENS_A_ROUND // (shape[0] * shape[1]))
    ]


def encode(batch: Batch) -> bytes:
    request = service_pb2.ModelInferRequest(model_name="minilm")
    for name, array in batch.items():
        request.inputs.add(name=name, datatype="INT64", shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return bytes(request.SerializeToString())


def run_served(infer: Any, requests: list[bytes]) -> bytes:
    """The client shares the cores with the model, so it does as little as it can."""
    calls: deque[Any] = deque()
    for request in requests:
        if len(calls) == IN_FLIGHT:
            calls.popleft().result()
        calls.append(infer.future(request))
    last = [call.result() for call in calls][-1]
    return bytes(service_pb2.ModelInferResponse.FromString(last).raw_output_contents[0])


def run_bare(session: Any, batches: list[Batch]) -> bytes:
    for batch in batches:
        (output,) = session.run(None, batch)
    return bytes(output.tobytes())


def compare(report: Report, infer: Any, session: Any, shape: tuple[int, int], rounds: int) -> None:
    batches = make_batches(shape)
    runners = [
        ("Despina", partial(run_served, infer, [encode(batch) for batch in batches])),
        ("ONNX Runtime", partial(run_bare, session, batches)),
    ]
    ours, theirs = (np.frombuffer(run(), np.float32) for _, run in runners)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    for _ in range(rounds):
        for name, run in runners:
            # Time for the other side's threads to stop spinning.
            time.sleep(0.1)
            started = time.perf_counter()
            run()
            rate = len(batches) * shape[0] / (time.perf_counter() - started)
            report.add(f"Batches of {shape[0]} x {shape[1]} tokens: texts a second", name, rate)
        runners.reverse()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=35)
    options = parser.parse_args()

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    threads = len(os.sched_getaffinity(0))
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, session_options)
    # The server gets the library from this same wheel.
    wheel = Path(onnxruntime.__file__).parent
    os.environ["ORT_DYLIB_PATH"] = str(next(wheel.glob("capi/libonnxruntime.*")))

    report = Report("Despina", "ONNX Runtime")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "models/minilm")
        (model / "1").mkdir(parents=True)
        (model / "1/model.onnx").symlink_to(file)
        (model / "config.pbtxt").write_text(CONFIG + "instance_group { count: 1 }")
        with running(f"{options.despina} --threads {threads}", model.parent) as server:
            any_size = [("grpc.max_receive_message_length", -1)]
            with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}", any_size) as channel:
                infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
                for shape in SHAPES:
                    compare(report, infer, session, shape, options.rounds)
    report.print()


if __name__ == "__main__":
    main()
