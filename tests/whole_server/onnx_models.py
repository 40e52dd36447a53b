"""Stateless ONNX models, with configs that range from absent to complete."""

import numpy as np
from harness import graph

from .tensor_model import WIDTH, TensorModel, draw_batching, listed

# Each makes M from X, in ONNX's syntax and in NumPy. No two inputs give the same result.
INDEPENDENT_ROWS = {
    "Relu": ("M = Relu(X)", lambda x: x),
    "Add": ("M = Add(X, X)", lambda x: 2 * x),
}
DEPENDENT_ROWS = {
    "CumSum": ("M = CumSum(X, zero)", lambda x: x.cumsum(0)),
    "ReduceMax": ("T = ReduceMax<axes = [0]>(X)  M = Add(X, T)", lambda x: x + x.max(0)),
    "Gather": ("T = Gather(X, zero)  M = Add(X, T)", lambda x: x + x[0]),
    "Transpose": (
        "T = Transpose(X)  U = CumSum<reverse = 1>(T, one)  M = Transpose(U)",
        lambda x: x[::-1].cumsum(0)[::-1],
    ),
    "Shape": (
        "S = Shape<end = 1>(X)  T = Cast<to = 1>(S)  M = Add(X, T)",
        lambda x: x + len(x),
    ),
}
# This adds nothing to M, and takes a time that depends on X. Self-tuning then gives the model more
# instances, and later requests can overtake earlier ones.
SLOW = """
    top = ReduceMax<keepdims = 0>(X)  whole = Cast<to = 7>(top)  odd = Mod(whole, two)
    extra = Mul(odd, side)  size = Add(extra, side)
    wide = ConstantOfShape<value = float[1] {0}>(size)  square = MatMul(wide, wide)
    nothing = ReduceMax<keepdims = 0>(square)  N = Add(M, nothing)
"""
CONSTANTS = "int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[2] side = {220, 220}"


def constant(name, values):
    return f"float[{len(values)}] {name} = {{{', '.join(f'{value}.0' for value in values)}}}"


class Onnx(TensorModel):
    def __init__(self, dice, site):
        super().__init__(dice, site)
        is_independent = dice.pick("rows", ["independent", "dependent"]) == "independent"
        graphs = INDEPENDENT_ROWS if is_independent else DEPENDENT_ROWS
        self.nodes, self.function = graphs[dice.pick("graph", graphs)]
        self.is_slow = dice.flip("slow enough for self-tuning")
        rows = "independent" if is_independent else "dependent"
        degree = dice.pick(f"config for {rows} rows", ["no", "a partial", "a whole"])
        self.kind = f"ONNX with {rows} rows and {degree} config"
        if degree == "no":
            return
        if degree == "a partial":
            partial = ['backend: "onnxruntime"', 'input { name: "X" }', 'output { name: "Y" }']
            self.config = dice.choice(partial) + "\n"
        else:
            max_batch_size = dice.pick("max_batch_size", [0, 8])
            self.config = listed(max_batch_size)
            # Only a config that asks for it may join rows that depend on each other.
            if max_batch_size and is_independent:
                self.config += draw_batching(dice)
        if count := dice.pick("ONNX instances", [None, 2]):
            self.config += f"instance_group {{ count: {count} }}\n"
        self.draw_versions(dice)
        self.draw_cache(dice)

    def file(self, deployment, version, edition):
        stamp = constant("stamp", self.stamp(version, edition))
        ending = f"{SLOW} Y = Add(N, stamp)" if self.is_slow else "Y = Add(M, stamp)"
        signature = f"(float[n, {WIDTH}] X) => (float[n, {WIDTH}] Y)"
        return "model.onnx", graph(f"{signature} <{CONSTANTS}, {stamp}> {{{self.nodes} {ending}}}")

    def compute(self, xs, version, editions):
        return [self.function(xs[-1]) + np.float32(self.stamp(version, editions[self]))]
