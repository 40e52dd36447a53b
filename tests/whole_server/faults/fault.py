"""What every fault has, and the list from which faults are drawn."""

import re

FAULTS = []


def fault(cls):
    FAULTS.append(cls)
    return cls


def says(call, pattern):
    return re.search(pattern, call.error) is not None


def was_withdrawn(call, site):
    """Whether a worker has withdrawn the model under a sequence, which can go to no other."""
    return site.is_cluster and call.model.is_stateful and says(call, "no longer serves")


class Fault:
    """A subclass draws its victim in `__init__`, and overrides what it needs of the rest."""

    # The calls that the fault itself makes.
    tasks = ()
    # The model that it strikes, if it strikes one.
    model = None
    takes_single_calls = False
    # Whether a call that it singles out can never have an answer.
    is_refused = False

    def __init__(self, scenario):
        # The share of the round's calls that end before it strikes.
        self.delay = scenario.dice.uniform(0.1, 0.5)

    @classmethod
    def fits(cls, scenario):
        return True

    def prepare(self, deployment):
        """Acts before the servers start."""

    def reaches(self, model):
        return self.model is None or self.model in model.parts()

    def single_out(self, task, dice):
        """May set `fault` on some of a task's calls, which are then made by `make`."""

    async def make(self, run, call, request):
        """Awaits the coroutine that makes a call that it has singled out."""
        await request

    async def strike(self, run):
        """Acts while the round's traffic runs."""

    async def recover(self, run):
        """Puts things right once that traffic has ended."""

    def allows(self, call):
        """Whether the call may have the error that it has."""
        return False

    def allows_with(self, other, call):
        """Whether the call may have its error because both faults have struck."""
        return False

    def ends_sequences_of(self, model):
        return False

    def __str__(self):
        return type(self).__name__ + (f" of {self.model.name}" if self.model else "")
