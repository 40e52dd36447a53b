"""Builds ensembles from a site's tensor models, which may be other ensembles or remote models."""

from harness import graph, write_model
from pythons import DECOUPLED

from .tensor_model import WIDTH, TensorModel, listed

# More parts could make numbers too large for FP32 to hold exactly.
MAX_PARTS = 7
ROWS = f"float[n, {WIDTH}]"
SUM = f"({ROWS} A, {ROWS} B) => ({ROWS} Y) {{ Y = Add(A, B) }}"


def can_follow(first, second):
    """Returns whether one model can be the step after another.

    A sequence needs exactly one call for each of its steps, and one stream is enough.
    """
    return not (
        first.shares_a_part_with(second)
        or len(first.parts() + second.parts()) > MAX_PARTS
        or (first.is_decoupled and (second.is_decoupled or second.is_stateful))
        or (first.is_stateful and second.is_stateful)
    )


def pairs(site):
    models = [model for model in site.models if isinstance(model, TensorModel)]
    return [(first, second) for first in models for second in models if can_follow(first, second)]


def step(name, version, inputs, output):
    maps = [f'input_map {{ key: "{own}" value: "{wire}" }}' for own, wire in inputs.items()]
    maps.append(f'output_map {{ key: "Y" value: "{output}" }}')
    return f'  step {{ model_name: "{name}" model_version: {version or -1} {" ".join(maps)} }}\n'


class Ensemble(TensorModel):
    """An ensemble of two steps in a chain, or side by side with a third that adds them."""

    has_editions = False

    @classmethod
    def fits(cls, site):
        return bool(pairs(site))

    def __init__(self, dice, site):
        super().__init__(dice, site)
        choices = {}
        for pair in pairs(site):
            traits = {
                "an ensemble": any(isinstance(model, Ensemble) for model in pair),
                "a remote model": any(model.is_remote for model in pair),
                "a decoupled model": any(model.is_decoupled for model in pair),
                "a sequence first": pair[0].is_stateful,
                "a sequence last": pair[1].is_stateful,
            }
            for trait in [name for name, holds in traits.items() if holds] or ["plain models"]:
                choices.setdefault(trait, []).append(pair)
        self.steps = dice.choice(choices[dice.pick("ensemble of", choices)])
        self.step_versions = [dice.choice([None, *model.versions]) for model in self.steps]
        self.is_chain = dice.pick("ensemble's shape", ["chain", "chain", "diamond"]) == "chain"
        self.is_stateful = any(model.is_stateful for model in self.steps)
        self.is_decoupled = any(model.is_decoupled for model in self.steps)
        self.weight = max(model.weight for model in self.steps)
        self.kind = "ensemble with a sequence" if self.is_stateful else "ensemble"
        self.config = f'platform: "ensemble"\n{listed(0)}{DECOUPLED * self.is_decoupled}'
        self.config += f"ensemble_scheduling {{\n{self.schedule()}}}\n"
        # No server hears that a remote model's answers have changed, so its cache would be stale.
        is_local = not any(part.is_remote for part in self.parts())
        if is_local and not self.is_stateful and not self.is_decoupled:
            self.draw_cache(dice)

    def schedule(self):
        first, second = zip([model.name for model in self.steps], self.step_versions, strict=True)
        if self.is_chain:
            return step(*first, {"X": "X"}, "T") + step(*second, {"X": "T"}, "Y")
        branches = step(*first, {"X": "X"}, "T") + step(*second, {"X": "X"}, "U")
        return branches + step(f"{self.name}_sum", None, {"A": "T", "B": "U"}, "Y")

    def write(self, deployment):
        super().write(deployment)
        if not self.is_chain:
            write_model(deployment.repository(self.site), f"{self.name}_sum", graph(SUM))

    def compute(self, xs, version, editions):
        def run(at, xs):
            return self.steps[at].compute(xs, self.step_versions[at], editions)

        if not self.is_chain:
            return [first + second for first in run(0, xs) for second in run(1, xs)]
        earlier = [run(0, [x])[0] for x in xs[:-1]] if self.steps[1].is_stateful else []
        return [y for between in run(0, xs) for y in run(1, [*earlier, between])]
