"""What serving costs a real model: MiniLM over gRPC beside ONNX Runtime called in process.

Both sides run the same file, with as many threads as there are cores: first on the same batches,
and then on texts of mixed length, which the server takes one by one and with no config.
"""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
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
MIXED_TEXTS, MIXED_IN_FLIGHT, PADDED_ROWS = 64, 16, 8

Batch = dict[str, NDArray[np.int64]]
Runner = Callable[[], Any]


def make_batch(lengths: list[int]) -> Batch:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    words = 1000 + 97 * np.arange(max(lengths))
    return {"input_ids": mask * words, "attention_mask": mask, "token_type_ids": 0 * mask}


def encode(model: str, batch: Batch) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in batch.items():
        request.inputs.add(name=name, datatype="INT64", shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return bytes(request.SerializeToString())


def run_served(infer: Any, requests: list[bytes], in_flight: int) -> Any:
    """The client shares the cores with the model, so it does as little as it can."""
    calls: deque[Any] = deque()
    for request in requests:
        if len(calls) == in_flight:
            calls.popleft().result()
        calls.append(infer.future(request))
    last = [call.result() for call in calls][-1]
    return np.frombuffer(
        service_pb2.ModelInferResponse.FromString(last).raw_output_contents[0], "f"
    )


def run_bare(session: Any, batches: list[Batch]) -> Any:
    for batch in batches:
        (output,) = session.run(None, batch)
    return output[-1].ravel()


def compare(report: Report, title: str, texts: int, runners: list[Runner], rounds: int) -> None:
    ours, theirs = (run() for run in runners)
    # The last text, without its padding.
    np.testing.assert_allclose(ours[-len(theirs) :], theirs[: len(ours)], atol=1e-4)
    sides = list(zip(["Despina", "ONNX Runtime"], runners, strict=True))
    for _ in range(rounds):
        for name, run in sides:
            # Time for the other side's threads to stop spinning.
            time.sleep(0.1)
            started = time.perf_counter()
            run()
            report.add(f"{title}: texts per second", name, texts / (time.perf_counter() - started))
        sides.reverse()


def compare_all(report: Report, infer: Any, session: Any, rounds: int) -> None:
    # Each doubling of the length is as likely as any other.
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(9), np.log(239), MIXED_TEXTS)).astype(
        int
    )
    requests = [encode("bare", make_batch([length])) for length in lengths]
    batches = [make_batch(list(some)) for some in lengths.reshape(-1, PADDED_ROWS)]
    runners: list[Runner] = [
        partial(run_served, infer, requests, MIXED_IN_FLIGHT),
        partial(run_bare, session, batches),
    ]
    compare(report, "9 to 238 tokens, no config", MIXED_TEXTS, runners, rounds)
    for rows, length in SHAPES:
        batches = [make_batch([length] * rows)] * (TOKENS_A_ROUND // (rows * length))
        requests = [encode("fixed", batch) for batch in batches]
        runners = [
            partial(run_served, infer, requests, IN_FLIGHT),
            partial(run_bare, session, batches),
        ]
        compare(
            report, f"Batches of {rows} x {length} tokens", len(batches) * rows, runners, rounds
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=11)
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
        for model in (Path(folder, "models", name) for name in ("bare", "fixed")):
            (model / "1").mkdir(parents=True)
            (model / "1/model.onnx").symlink_to(file)
        (model / "config.pbtxt").write_text(CONFIG + "instance_group { count: 1 }")
        with running(f"{options.despina} --threads {threads}", model.parent) as server:
            any_size = [("grpc.max_receive_message_length", -1)]
            with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}", any_size) as channel:
                infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
                compare_all(report, infer, session, options.rounds)
    report.print()


if __name__ == "__main__":
    main()
