"""Plays one seed, from drawing its scenario to judging the record."""

import asyncio

from .judge import judge
from .run import Run
from .scenario import Scenario


def play(seed, folder):
    """Returns the seed's run and the list of its failures."""
    run = Run(Scenario(seed), folder)
    asyncio.run(run.play())
    return run, judge(run)
