"""One seed, from drawing it to the verdict."""

import asyncio

from .judge import judge
from .run import Run
from .scenario import Scenario


def play(seed, folder):
    """The run and its failures."""
    run = Run(Scenario(seed), folder)
    asyncio.run(run.play())
    return run, judge(run)
