"""The base class of every fault, and the list from which faults are drawn."""

import re

FAULTS = []


def fault(cls):
    FAULTS.append(cls)
    return cls


def says(call, pattern):
    return re.search(pattern, call.error) is not None


def was_withdrawn(call, site):
    """Returns whether a worker withdrew the model during a sequence, which cannot move."""
    return site.is_cluster and call.model.is_stateful and says(call, "no longer serves")


class Fault:
    """The base of all faults.

    A subclass draws its target in `__init__`, and overrides the hooks that it needs.
    """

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
        """May set `fault` on some of a task's calls. Those calls then go through `make`."""

    async def make(self, run, call, request):
        """Awaits the coroutine that makes a call that this fault has singled out."""
        await request

    async def strike(self, run):
        """Acts while the round's traffic runs."""

    async def recover(self, run):
        """Undoes the fault once the round's traffic has ended."""

    def allows(self, call):
        """Returns whether this fault can explain the call's error."""
        return False

    def allows_with(self, other, call):
        """Returns whether this fault and the other can together explain the call's error."""
        return False

    def ends_sequences_of(self, model):
        return False

    def __str__(self):
        return type(self).__name__ + (f" of {self.model.name}" if self.model else "")
