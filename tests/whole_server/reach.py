"""Reports what seeds cover: the features that they draw, and what then really happens."""

import collections

from .scenario import Scenario

# What the servers write in their logs when they do something by themselves.
LOG_LINES = {
    "evictions": "to stay within",
    "self-tunings": "narrow instances",
}


def missing_features(seeds):
    """Returns the options that are offered to these seeds and never chosen."""
    dice = [Scenario(seed).dice for seed in seeds]
    offered = set().union(*(each.offered for each in dice))
    return sorted(offered.difference(*(each.chosen for each in dice)))


def covering_seeds(candidates):
    """Returns a few candidates that between them choose every option that any candidate does."""
    chosen = {seed: Scenario(seed).dice.chosen for seed in candidates}
    missing = set().union(*chosen.values())
    seeds = []
    while missing:
        seeds.append(max(chosen, key=lambda seed: len(chosen[seed] & missing)))
        missing -= chosen[seeds[-1]]
    return sorted(seeds)


def effects(run):
    """Counts the calls and the faults' effects. The counts depend on timing, so none is checked."""
    counts = collections.Counter()
    for each in run.scenario.rounds:
        for call in each.calls():
            counts["calls"] += call.ended is not None
            counts["answers"] += call.is_answered
            for fault in each.faults if call.error else []:
                counts[f"errors from {type(fault).__name__}"] += bool(fault.allows(call))
    for name, line in LOG_LINES.items():
        counts[name] = sum(member.log().count(line) for member in run.deployment.members)
    return +counts
