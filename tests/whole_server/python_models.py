"""Python models without state. Their code is `python_program.py`."""

from pathlib import Path

import numpy as np
from pythons import DECOUPLED

from .tensor_model import TensorModel, draw_batching, listed

PROGRAM = Path(__file__).with_name("python_program.py").read_text()


def program(model, deployment, version, edition, behaviour, **more):
    settings = {
        "name": model.name,
        "behaviour": behaviour,
        "stamp": model.stamp(version, edition),
        "signals": str(deployment.signals),
        **more,
    }
    return "model.py", f"{PROGRAM}\nSETTINGS.update({settings!r})\n".encode()


class Python(TensorModel):
    kind = "Python"
    is_python = True

    def __init__(self, dice, site):
        super().__init__(dice, site)
        is_batched = dice.flip("Python with batches")
        self.config = 'backend: "python"\n' + listed(8 * is_batched)
        self.config += draw_batching(dice) if is_batched else ""
        if dice.flip("two Python instances"):
            self.config += "instance_group { count: 2 }\n"
        else:
            self.draw_versions(dice)
        self.draw_cache(dice)

    def file(self, deployment, version, edition):
        return program(self, deployment, version, edition, "add")

    def compute(self, xs, version, editions):
        return [xs[-1] + np.float32(self.stamp(version, editions[self]))]


class Decoupled(TensorModel):
    """A model that sends up to three responses, as many as the request's first number says."""

    kind = "decoupled Python"
    is_python = True
    is_decoupled = True
    weight = 3

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.config = 'backend: "python"\n' + listed(0) + DECOUPLED

    def file(self, deployment, version, edition):
        return program(self, deployment, version, edition, "repeat")

    def compute(self, xs, version, editions):
        y = xs[-1] + np.float32(self.stamp(version, editions[self]))
        return [y + at for at in range(int(xs[-1][0, 0]) % 101 % 4)]
