"""The models that map rows of numbers X to rows Y, so that any of them can follow any other.

The numbers are small integers, which FP32 holds exactly. No model mixes columns. Each adds a stamp
to the last column that tells its version and edition, and a sequence remembers the first column.
"""

import numpy as np
from pythons import tensors

from .call import Question
from .model import Model

WIDTH = 8
MAX_ROWS = 3


def listed(max_batch_size):
    """Returns the part of a config that declares X and Y."""
    dims = WIDTH if max_batch_size else f"-1,{WIDTH}"
    both = tensors("input", f"X:FP32:{dims}") + tensors("output", f"Y:FP32:{dims}")
    return f"max_batch_size: {max_batch_size}\n{both}"


def draw_batching(dice):
    options = {
        "at once": "",
        "after a delay": "max_queue_delay_microseconds: 2000",
        "in order": "preserve_ordering: true",
    }
    return f"dynamic_batching {{ {options[dice.pick('dynamic batching', options)]} }}\n"


class TensorModel(Model):
    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.offset = dice.randrange(1, 50)

    def compute(self, xs, version, editions):
        """Returns the Y of each response to the last of `xs`.

        The other `xs` are a sequence's earlier steps.
        """
        raise NotImplementedError

    def stamp(self, version, edition):
        last = self.offset + 1000 * (version or self.versions[-1]) + 100 * edition
        return [self.offset] * (WIDTH - 1) + [last]

    def question(self, dice):
        rows = 1 if self.is_stateful else dice.randint(1, MAX_ROWS)
        x = np.float32(dice.choices(range(1, 4000), k=rows * WIDTH)).reshape(rows, WIDTH)
        summary = f"X={x.astype(int).tolist()}"
        return Question(summary, {"X": x}, "Y", output_bytes=x.nbytes, is_flat=rows == 1)

    def read(self, call):
        # /generate gives a row without its shape.
        return [np.atleast_2d(response["Y"]).tolist() for response in call.responses]

    def expected(self, call, version, earlier, editions, reference):
        xs = [question.inputs["X"] for question in [*earlier, call.question]]
        return [y.tolist() for y in self.compute(xs[-WIDTH:], version, editions)]
