"""Runs every comparison, and writes its table, the targets and their plot into the manual."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import seeded
import targets
from huggingface_hub import snapshot_download

MANUAL, PLOT = Path("docs/performance.md"), Path("docs/targets.svg")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLM = "llm.py --llama-server {llama_server} --load {load}"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FAMILY = "llm_families.py --llama-server {llama_server} --load {load}"
TRITON = "--triton {triton} --perf-analyzer {perf_analyzer} --rounds 3"
# By the name of its place in the manual. One that is not a Python script is a built example.
PARTS = {
    "limits": "limits.py",
    "q8": LLM + " {135m-Q8_0} --speculate",
    "f16": LLM + " {135m-F16} --speculate --vllm {vllm}",
    "long": LLM + " {135m-Q8_0} --workloads long",
    "1b-q8": LLM + " {1b-Q8_0} --workloads single",
    "1b-q4k": LLM + " {1b-Q4_K_M} --workloads single batch",
    "1b-q4": LLM + " {1b-Q4_0} --workloads single",
    "granite": FAMILY + " {granite-Q8_0}",
    "gemma3": FAMILY + " {gemma3-Q8_0}",
    "qwen35": FAMILY + " {qwen35-Q8_0}",
    "speculation": "speculation.py {135m-Q8_0}",
    "cores": "cores.py {135m-Q8_0} --rounds 3",
    "divergence": "divergence.py {135m} --llama-perplexity {llama_perplexity}",
    "constrained": "constrained.py --rounds 5",
    "embeddings": "embeddings.py --rounds 3",
    "minilm": "minilm.py",
    "overhead": f"overhead.py {TRITON} --rounds 5",
    "counts": "counts.py --perf-analyzer {perf_analyzer}",
    "python": f"python.py {TRITON} --python {{triton_python}}",
    "transfer": f"transfer.py {TRITON}",
    "scaling": "scaling.py {135m-Q8_0} --perf-analyzer {perf_analyzer}",
    "overload": "overload.py",
    "routing": "cluster.py routing --rounds 5",
    "splitting": "cluster.py splitting",
    "replay": "replay {trace}",
}
PEERS = {
    "llama_server": "llama.cpp's",
    "llama_quantize": "llama.cpp's",
    "llama_perplexity": "llama.cpp's",
    "llama_convert": "llama.cpp's convert_hf_to_gguf.py",
    "make_gguf": "takes a Hugging Face folder and a path, and writes a GGUF file in F16 there",
    "load": "as for llm.py",
    "vllm": f"serves {SMALL} in 16 bits",
    "triton": "with the Python backend, and one in C named 'identity' that copies its input to Y",
    "triton_python": "the interpreter of that Python backend",
    "perf_analyzer": "Triton's",
    "trace": "Mooncake's conversation trace, which is a file",
}


class Inputs(dict[str, str]):
    """What the parts' command lines take, quoted. A model is made when it is first wanted."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def __missing__(self, name: str) -> str:
        if name == "135m":
            for kind in ("F32", "Q8_0", "Q4_K_M", "Q4_0"):
                self.model(name, kind)
            return shlex.quote(f"{self.options.models}/{name}-{{}}.gguf")
        return shlex.quote(self.peer(name) if name in PEERS else str(self.model(*name.split("-"))))

    def peer(self, name: str) -> str:
        if not (command := getattr(self.options, name)):
            raise SystemExit(f"that part needs --{name.replace('_', '-')}")
        return str(command)

    def model(self, size: str, kind: str) -> Path:
        file = Path(self.options.models, f"{size}-{kind}.gguf")
        if file.exists():
            return file
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        if size in ("gemma3", "qwen35"):
            seeded.write_gguf(partial, size, download(SMALL))
            return partial.rename(file)
        arguments: list[str | Path]
        if size == "granite":
            arguments = ["llama_convert", download(GRANITE), "--outtype=q8_0", "--outfile", partial]
        elif kind == "F16":
            folder = download(SMALL)
            if size == "1b":
                seeded.write(file.with_name(size), folder)
            arguments = ["make_gguf", folder if size == "135m" else file.with_name(size), partial]
        else:
            arguments = ["llama_quantize", self.model(size, "F16"), partial, kind]
        subprocess.run(
            [*shlex.split(self.peer(str(arguments[0]))), *map(str, arguments[1:])], check=True
        )
        return partial.rename(file)


def download(hub_id: str) -> Path:
    return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors"]))


def place(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def fill(page: Path, name: str, content: str) -> None:
    text, count = place(name).subn(lambda _: f"{content.strip()}\n", page.read_text(), count=1)
    assert count == 1, f"{page} has no place for {name}"
    page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}")
    for name, meaning in PEERS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="COMMAND", help=meaning)
    parser.add_argument("--torch-python", default=sys.executable, help="has sentence-transformers")
    parser.add_argument("--models", default="target/models", help="where GGUF files are kept")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")

    subprocess.run(["cargo", "build", "--release", "--bins", "--examples"], check=True)
    lines = {name: shlex.split(PARTS[name].format_map(Inputs(options))) for name in options.parts}
    failed = []
    for name, (script, *arguments) in lines.items():
        python = options.torch_python if name == "embeddings" else sys.executable
        program = (
            [python, f"benches/{script}"]
            if ".py" in script
            else [f"target/release/examples/{script}"]
        )
        done = subprocess.run([*program, *arguments], stdout=subprocess.PIPE, text=True)
        print(f"## {name}\n{done.stdout}", flush=True)
        if done.returncode == 0:
            fill(MANUAL, name, done.stdout)
        else:
            failed.append(name)
    rows = targets.read(lambda name: place(name).findall(MANUAL.read_text())[0])
    fill(MANUAL, "targets", targets.table(rows))
    PLOT.write_text(targets.plot(rows))
    if failed:
        raise SystemExit(f"these parts failed, and keep their old tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
