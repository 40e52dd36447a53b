"""Models with state. An answer lists the first number of the sequence's latest steps, newest first.

So a step that is lost, repeated, out of order or another caller's shows in the next answer.
"""

import numpy as np
from harness import graph

from .onnx_models import constant
from .python_models import program
from .tensor_model import WIDTH, TensorModel, listed

# No sequence is ever idle for too long, or waits for the slot of one that was abandoned. Either
# would make the outcome depend on the machine's speed.
IDLE = "max_sequence_idle_microseconds: 3600000000"
SLOTS = 256
STRATEGIES = {"direct": "direct {}", "oldest": f"oldest {{ max_candidate_sequences: {SLOTS} }}"}
IMPLICIT_STATE = f"""state {{
  input_name: "PAST" output_name: "NEXT" data_type: TYPE_FP32 dims: {WIDTH - 1}
  initial_state {{ name: "zeros" data_type: TYPE_FP32 dims: {WIDTH - 1} zero_data: true }} }}"""
READY = """control_input {
  name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] } }"""
GRAPH = f"""(float[n, {WIDTH}] X, float[n, {WIDTH - 1}] PAST)
    => (float[n, {WIDTH}] Y, float[n, {WIDTH - 1}] NEXT)
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}},
     int64[1] end = {{{WIDTH}}}, %s> {{
    newest = Slice(X, zero, one, one)  kept = Slice(PAST, zero, last, one)
    NEXT = Concat<axis = 1>(newest, kept)
    stamps = Slice(X, last, end, one)  both = Concat<axis = 1>(NEXT, stamps)  Y = Add(both, stamp)
}}"""


class Stateful(TensorModel):
    is_stateful = True

    def draw_config(self, dice, state):
        strategy = STRATEGIES[dice.pick(f"strategy for {self.kind}", STRATEGIES)]
        self.config += listed(SLOTS) + f"sequence_batching {{ {IDLE} {strategy}\n{state} }}\n"

    def compute(self, xs, version, editions):
        y = np.zeros((1, WIDTH), np.float32)
        memory = [x[0, 0] for x in reversed(xs)][: WIDTH - 1]
        y[0, : len(memory)] = memory
        y[0, -1] = xs[-1][0, -1]
        return [y + np.float32(self.stamp(version, editions[self]))]


class OnnxSequence(Stateful):
    kind = "ONNX with implicit state"

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.draw_config(dice, IMPLICIT_STATE)
        self.draw_versions(dice)

    def file(self, deployment, version, edition):
        return "model.onnx", graph(GRAPH % constant("stamp", self.stamp(version, edition)))


class PythonSequence(Stateful):
    is_python = True

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.behaviour = dice.pick("Python's state", ["implicit_state", "own_state"])
        self.kind = f"Python with {self.behaviour.replace('_', ' ')}"
        self.config = 'backend: "python"\n'
        self.draw_config(dice, READY if self.behaviour == "own_state" else IMPLICIT_STATE)

    def file(self, deployment, version, edition):
        return program(self, deployment, version, edition, self.behaviour)
