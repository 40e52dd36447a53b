"""Plays fresh seeds against the binary that DESPINA names, and sums up the failures by kind."""

import argparse
import collections
import itertools
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import conftest  # noqa: F401 (it points the servers at this environment)

from whole_server.reach import covering_seeds, effects
from whole_server.report import by_kind, describe
from whole_server.seed import play

CANDIDATES = range(1, 400)


def parse_options():
    parser = argparse.ArgumentParser(prog="tests/whole_server", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="how long to begin new seeds")
    parser.add_argument("--first", type=int, help="the first seed, by default a random one")
    parser.add_argument("--seed", type=int, nargs="+", help="play only these seeds")
    parser.add_argument(
        "--choose", action="store_true", help="print a few seeds that draw every feature, for CI"
    )
    return parser.parse_args()


def seeds(options):
    if options.seed:
        return options.seed
    deadline = time.monotonic() + 60 * options.minutes
    fresh = itertools.count(options.first or random.randrange(1000, 1_000_000_000))
    return itertools.takewhile(lambda _: time.monotonic() < deadline, fresh)


def play_all(seeds):
    """Plays the seeds, and returns whether there was at least one and all of them passed."""
    totals = collections.Counter()
    kinds = collections.defaultdict(list)
    for seed in seeds:
        folder = Path(tempfile.mkdtemp(prefix=f"whole-server-{seed}-"))
        run, failures = play(seed, folder)
        counts = effects(run)
        totals.update(counts, seeds=1, failed=int(bool(failures)))
        if failures:
            print(describe(run, failures))
        else:
            shutil.rmtree(folder)
        for kind in by_kind(failures):
            kinds[kind].append(seed)
        answered = f"{counts['answers']} of {counts['calls']} calls answered"
        print(f"Seed {seed}: {answered}, {len(failures)} failures, {run.now():.0f} s", flush=True)
    played = totals.pop("seeds", 0)
    print(f"\n{totals.pop('failed', 0)} of {played} seeds failed")
    for kind, found in sorted(kinds.items()):
        print(f"{len(found):7} {kind}: seeds {', '.join(map(str, found[:8]))}")
    print("In all:", *(f"{count:7} {name}" for name, count in sorted(totals.items())), sep="\n")
    return played > 0 and not kinds


if __name__ == "__main__":
    options = parse_options()
    if options.choose:
        print(covering_seeds(CANDIDATES))
    elif not play_all(seeds(options)):
        sys.exit(1)
