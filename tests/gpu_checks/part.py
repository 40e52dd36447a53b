"""What the runner tells a part, and the start of a part's process."""

import importlib
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from . import results


@dataclass
class Setup:
    binary: str
    # The part's own empty folder.
    folder: Path
    # The variables with which Despina finds the stand-in driver. With a real GPU there are none.
    stand_in: dict[str, str]
    # The time of `time.monotonic` at which the runner ends the part.
    deadline: float

    @property
    def environment(self):
        """Only Despina gets this environment, so PyTorch never meets the stand-in."""
        return os.environ | self.stand_in

    @property
    def torch_device(self):
        return "cpu" if self.stand_in else "cuda"

    def seconds_left(self):
        return self.deadline - time.monotonic()


if __name__ == "__main__":
    part, fields = sys.argv[1], json.loads(sys.argv[2])
    setup = Setup(**fields | {"folder": Path(fields["folder"])})
    if results.has(part, *sys.argv[3:]):
        importlib.import_module(f"{__package__}.{part}").run(setup)
