"""Python models that call another model of their site, as Triton's BLS does."""

import numpy as np

from .python_models import program
from .sequence_models import IDLE, SLOTS, STRATEGIES
from .tensor_model import TensorModel, listed


class Caller(TensorModel):
    """A model that passes on its request, with any sequence id, and stamps the answer."""

    is_python = True

    @classmethod
    def targets(cls, site):
        models = [model for model in site.models if isinstance(model, TensorModel)]
        return [model for model in models if not model.is_decoupled]

    @classmethod
    def fits(cls, site):
        return bool(cls.targets(site))

    def __init__(self, dice, site):
        super().__init__(dice, site)
        kinds = {}
        for model in self.targets(site):
            kinds.setdefault("a sequence" if model.is_stateful else "a plain model", []).append(
                model
            )
        kind = dice.pick("Python calls", kinds)
        self.kind = f"Python that calls {kind}"
        self.target = dice.choice(kinds[kind])
        self.steps = (self.target,)
        self.is_stateful = self.target.is_stateful
        self.config = 'backend: "python"\n' + listed(SLOTS * self.is_stateful)
        if self.is_stateful:
            self.config += f"sequence_batching {{ {IDLE} {STRATEGIES['oldest']} }}\n"

    def file(self, deployment, version, edition):
        return program(self, deployment, version, edition, "delegate", target=self.target.name)

    def compute(self, xs, version, editions):
        stamp = np.float32(self.stamp(version, editions[self]))
        return [y + stamp for y in self.target.compute(xs, None, editions)]
