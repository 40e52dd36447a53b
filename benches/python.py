"""What a Python model costs: Despina beside Triton, on the same model.py and interpreter."""

import argparse
import tempfile
from pathlib import Path

from echo import CONFIG, add_contender_flags
from overhead import load
from report import Report
from servers import running

MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", {formula})]))
        return responses
"""
STEP = """step {{
    model_name: "step{at}" model_version: -1
    input_map {{ key: "X" value: "{source}" }} output_map {{ key: "Y" value: "{target}" }}
}}"""
# The floats, the model's output, its steps if it is an ensemble, and more for perf_analyzer.
WORKLOADS = {
    "16 floats": (16, "x", 0, ""),
    "An ensemble of three": (16, "x", 3, ""),
    "4 MB in shared memory": (1_000_000, "x", 0, "--shared-memory system"),
    "4 MB in shared memory, adding 1": (1_000_000, "x + 1", 0, "--shared-memory system"),
}


def write_repository(repository: Path, floats: int, formula: str, steps: int) -> Path:
    config = CONFIG.format(backend="python", floats=floats)
    for name in ["echo", *(f"step{at}" for at in range(steps))]:
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(config)
        (repository / name / "1/model.py").write_text(MODEL.format(formula=formula))
    if steps:
        wires = ["X", *(f"t{at}" for at in range(1, steps)), "Y"]
        chain = [STEP.format(at=at, source=wires[at], target=wires[at + 1]) for at in range(steps)]
        tensors = [line for line in config.splitlines() if line.startswith(("input", "output"))]
        lines = ['platform: "ensemble"', *tensors, "ensemble_scheduling {", *chain, "}"]
        (repository / "echo/config.pbtxt").write_text("\n".join(lines))
        (repository / "echo/1/model.py").unlink()
    return repository


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_contender_flags(parser)
    parser.add_argument("--python", required=True, help="the interpreter that Triton uses")
    options = parser.parse_args()

    report = Report("Despina", "Triton")
    sides = [
        ("Despina", f"{options.despina} --python={options.python}"),
        ("Triton", options.triton),
    ]
    for title, (floats, formula, steps, flags) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            repository = write_repository(Path(folder, "models"), floats, formula, steps)
            client = f"{options.perf_analyzer} --output-shared-memory-size {4 * floats} {flags}"
            for _ in range(options.rounds):
                for name, command in sides:
                    with running(command, repository) as server:
                        busy, alone = (load(client, server, "grpc", it) for it in (16, 1))
                    report.add(f"{title}, concurrency 16: CPU per request, µs", name, busy["cpu"])
                    report.add(f"{title}, concurrency 1: CPU per request, µs", name, alone["cpu"])
                    report.add(
                        f"{title}, concurrency 1: median latency, µs", name, alone["latency"]
                    )
                sides.reverse()
    report.print()


if __name__ == "__main__":
    main()
