"""Picks the headline figures out of the benchmarks' tables, and sets them beside their targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass

RATE = "`{}`: tokens per second".format
# The work, its peer, the part and the measure, and the least ratio that we aim for.
TARGETS = [
    ("135M Q8_0, one stream", "llama-server", "q8", RATE("single"), 2),
    ("135M Q8_0, 16 streams", "llama-server", "q8", RATE("batch"), 2.5),
    ("135M Q8_0, a shared prompt", "llama-server", "q8", RATE("shared"), 8),
    ("135M 16-bit, one stream", "the faster peer", "f16", RATE("single"), 1.5),
    ("135M 16-bit, 16 streams", "the faster peer", "f16", RATE("batch"), 1.5),
    ("135M 16-bit, a shared prompt", "the faster peer", "f16", RATE("shared"), 1.5),
    ("1B Q4_K_M, one stream", "llama-server", "1b-q4k", RATE("single"), 1.2),
    ("1B Q4_K_M, 16 streams", "llama-server", "1b-q4k", RATE("batch"), 1.8),
    ("Granite's experts, one stream", "llama-server", "granite", RATE("single"), 1.5),
    ("Granite's experts, 16 streams", "llama-server", "granite", RATE("batch"), 2),
    ("Gemma 3's shape, one stream", "llama-server", "gemma3", RATE("single"), 1.5),
    ("Gemma 3's shape, 16 streams", "llama-server", "gemma3", RATE("batch"), 2),
    ("Qwen3.5's shape, one stream", "llama-server", "qwen35", RATE("single"), 1.5),
    ("Qwen3.5's shape, 16 streams", "llama-server", "qwen35", RATE("batch"), 2),
    ("1B Q8_0, decoding", "memory bandwidth", "1b-q8", "`single`: % of bandwidth", 0.85),
    ("Editing a pasted text", "no speculation", "speculation", "Editing", 1.5),
    ("Tiny requests per CPU second", "Triton", "overhead", "gRPC, concurrency 16: server CPU", 4),
    ("MiniLM, mixed lengths", "ONNX Runtime", "minilm", "9 to 238", 2),
]
LEFT, ROW, DOUBLING = 400, 24, 70


@dataclass
class Row:
    work: str
    peer: str
    ratio: float
    target: float


def read(tables: Callable[[str], str]) -> list[Row]:
    rows = []
    for work, peer, part, measure, target in TARGETS:
        for line in tables(part).splitlines():
            if line.startswith(f"| {measure}"):
                cells = [float(it.split()[0].replace(",", "")) for it in line.split("|")[2:-1]]
                ratio = cells[0] / 100 if "%" in measure else min(cells[2::2])
                rows.append(Row(work, peer, 1 / ratio if "CPU" in measure else ratio, target))
    return rows


def table(rows: list[Row]) -> str:
    lines = ["| Speed of | Against | Ratio | Target | |", "|---|---|---:|---:|---|"]
    for row in rows:
        verdict = "Met" if row.ratio >= row.target else "Missed"
        lines.append(f"| {row.work} | {row.peer} | {row.ratio:.2f} | {row.target} | {verdict} |")
    return "\n".join(lines)


def plot(rows: list[Row]) -> str:
    """An SVG image with a bar for each ratio, on a scale of doublings, and a mark at its target."""

    def x(ratio: float) -> int:
        return LEFT + round(DOUBLING * math.log2(2 * max(ratio, 0.5)))

    bottom, shapes = ROW * len(rows) + 10, []
    for tick in (1, 2, 4, 8, 16):
        shapes.append(f'<path d="M{x(tick)} 6V{bottom}" stroke="#ddd"/>')
        shapes.append(
            f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}&#215;</text>'
        )
    for y, row in zip(range(10, bottom, ROW), rows, strict=True):
        colour, end = "#3b7dd8" if row.ratio >= row.target else "#e09a3c", x(row.ratio)
        shapes += [
            f'<text x="8" y="{y + 13}">{row.work}, against {row.peer}</text>',
            f'<path d="M{LEFT} {y}H{end}v16H{LEFT}z" fill="{colour}"/>',
            f'<path d="M{x(row.target)} {y - 2}v20" stroke="#000" stroke-width="2"/>',
            f'<text x="{max(end, x(row.target)) + 6}" y="{y + 13}">{row.ratio:.2f}&#215;</text>',
        ]
    shapes.append(f'<text x="8" y="{bottom + 16}" fill="#666">A black mark is the target.</text>')
    size = f'width="{x(max(16, *(it.ratio for it in rows))) + 70}" height="{bottom + 26}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
