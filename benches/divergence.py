"""How far each format moves a model's predictions from F32's, in Despina and in llama.cpp."""

import argparse
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

# A file's type, what we quantise it to (the peer takes a file), and the type of keys and values.
CASES = {
    "F16": ("F16", "none", "f16"),
    "F16, with 8-bit keys and values": ("F16", "none", "q8_0"),
    "Q8_0": ("Q8_0", "none", "f16"),
    "Q4_K_M": ("Q4_K_M", "none", "f16"),
    "Q4_0": ("Q4_0", "none", "f16"),
    "`--quantize q4_0`": ("F16", "q4_0", "f16"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", help="a GGUF file's path, with {} for its type")
    parser.add_argument("--llama-perplexity", required=True, metavar="COMMAND")
    parser.add_argument("--ours", default="target/release/examples/divergence", metavar="COMMAND")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "base")
        text.write_text(" ".join(" ".join(topics[it] for it in ("types", "execmodel")).split()))

        def peer(kind: str, flags: str) -> str:
            line = f"{options.llama_perplexity} -m {options.files.format(kind)} -f {text} -c 512"
            line += f" --chunks 8 -fa on --kl-divergence-base {base} {flags}"
            return subprocess.check_output(shlex.split(line), stderr=subprocess.STDOUT, text=True)

        peer("F32", "")
        cases = [("F32", "none", "f16"), *CASES.values()]
        variants = [f"{options.files.format(kind)},{to},{kv}" for kind, to, kv in cases]
        ours = subprocess.check_output([options.ours, base, *variants]).split()
        print("| Mean KL divergence | Despina | llama.cpp |\n|---|---:|---:|")
        for (title, (kind, to, kv)), own in zip(CASES.items(), ours, strict=True):
            log = peer(kind if to == "none" else to.upper(), f"--kl-divergence -ctk {kv} -ctv {kv}")
            (theirs,) = re.findall(r"Mean +KLD: +(\S+)", log)
            print(f"| {title} | {float(own):.6f} | {abs(float(theirs)):.6f} |")


if __name__ == "__main__":
    main()
