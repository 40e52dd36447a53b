"""Output tokens per second with speculation and without, where it pays and where it cannot."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from constrained import SCHEMA
from report import Report
from servers import Server
from streams import chat_server, complete

PASTED = (
    "The harbour ferry leaves at dawn when the wether allows. Passengers with bicycles board "
    "first, since space below deck is limited. In winter the timetable is shorter, and the last "
    "boat returns before dusk. Tickets can be bought on the quay or from the crew, but refunds "
    "require a reciept. Dogs travel free if they stay on a lead, and children under five sit with "
    "an adult. The crossing takes forty minutes in calm water and nearly an hour against the tide. "
    "A small cafe on the upper deck sells tea, soup and sandwiches until the island is in view."
)
EDIT = f"Repeat this text word for word, with its spelling corrected.\n\n{PASTED}"
STORY = "Write a story about a lighthouse."
# Each has its streams, its prompt and its options.
CASES: dict[str, tuple[int, str, dict[str, Any]]] = {
    "Editing a pasted text": (1, EDIT, {}),
    "The same edit, 16 at once": (16, EDIT, {}),
    "JSON under a schema": (1, "List the crew of a ferry.", {"guided_json": SCHEMA}),
    "A story at temperature 1": (1, STORY, {"temperature": 1}),
    "A story, 16 at once": (16, STORY, {"temperature": 1}),
}


def run(server: Server, case: str, salt: int) -> tuple[float, list[str]]:
    streams, prompt, options = CASES[case]
    fields = options | {"messages": [{"role": "user", "content": prompt}], "ignore_eos": False}
    fields["cache_salt"], began = f"{case} {salt}", time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        answers = list(
            pool.map(lambda at: complete(server, 128, seed=at, **fields), range(streams))
        )
    return sum(it.tokens for it in answers) / (time.perf_counter() - began), [
        it.text for it in answers
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--despina", default="target/release/despina serve", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    report = Report("With speculation", "Without")
    with (
        chat_server(options.despina, options.model) as on,
        chat_server(options.despina, options.model, "--num-speculative-tokens=0") as off,
    ):
        sides = [(report.ours, on), ("Without", off)]
        for turn in range(options.rounds):
            for case in CASES:
                results = {name: run(server, case, turn) for name, server in sides}
                assert results[report.ours][1] == results["Without"][1], "the answers differ"
                for name, (rate, _) in results.items():
                    report.add(f"{case}: tokens per second", name, rate)
            sides.reverse()
    report.print()


if __name__ == "__main__":
    main()
