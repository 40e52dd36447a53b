"""Random uses of each operator that the built-in engine's allowlist names."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx
from harness import ROOT
from onnx import helper, numpy_helper

TABLE = ROOT / "server/backends/onnx/src/embedded/operators.txt"
TYPES = {
    "f32": np.float32,
    "i64": np.int64,
    "i32": np.int32,
    "i8": np.int8,
    "u8": np.uint8,
    "bool": np.bool_,
}
NOT_FINITE = [np.nan, np.nan, np.inf, -np.inf]
EXTREMES = [0.0, -0.0, 3e38, -3e38, 1e-30, 1e4, -1e4, 100, -100]
# What these make of huge terms depends on the order of their sum, which each engine may choose.
SUMS = """AveragePool Conv ConvTranspose Gemm GlobalAveragePool InstanceNormalization MatMul Mean
    ReduceMean ReduceProd ReduceSum Sum""".split()  # noqa: SIM905


@dataclass
class Entry:
    """What the table allows of one operator."""

    operator: str
    opsets: range
    inputs: list
    attributes: dict

    @property
    def versions(self):
        """The first and the last opset, and each between in which ONNX changed the operator."""
        since = {onnx.defs.get_schema(self.operator, it).since_version for it in self.opsets}
        return sorted({self.opsets[0], self.opsets[-1]} | since & set(self.opsets))

    def features(self):
        """All that the table claims, in the form of `Case.features`."""
        types = {(at, kind) for at, (kinds, _) in enumerate(self.inputs) for kind in kinds}
        values = {(name, it) for name, allowed in self.attributes.items() for it in allowed or [""]}
        return types | values | {("opset", version) for version in self.versions}


def entries():
    for line in TABLE.read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        operators, opsets, inputs, _, attributes, _ = (it.split() for it in line.split("|"))
        first, last = map(int, opsets[0].split("-"))
        names = [it.rstrip("?*").replace("any", ",".join(TYPES)) for it in inputs]
        kinds = [[kind for kind in it.split(",") if kind != "none"] for it in names]
        inputs = [(these, it.endswith("?")) for these, it in zip(kinds, inputs, strict=True)]
        pairs = (it.partition("=") for it in attributes)
        attributes = {name: values.split(",") if values else [] for name, _, values in pairs}
        for operator in operators:
            yield Entry(operator, range(first, last + 1), inputs, attributes)


class Case:
    """One node. An `awkward` one may have empty tensors, NaN, infinities and huge numbers."""

    def __init__(self, entry, random, awkward):
        self.entry, self.random, self.awkward = entry, random, awkward
        self.opset = self.pick(entry.versions)
        self.schema = onnx.defs.get_schema(entry.operator, self.opset)
        self.kinds = [self.pick(kinds or ["i32"]) for kinds, _ in entry.inputs]
        self.attributes, self.output_count, self.constants = {}, 1, set()
        for name, allowed in entry.attributes.items():
            if allowed and (self.chance(0.7) or name == "to"):
                self.set(**{name: self.parse(name, self.pick(allowed))})
        self.inputs = DRAW[entry.operator](self)
        while self.inputs and self.inputs[-1] is None:
            self.inputs.pop()

    def features(self):
        found = {("opset", self.opset)}
        found |= {(at, self.kinds[at]) for at in range(len(self.kinds)) if self.has(at)}
        for name, value in self.attributes.items():
            listed = self.entry.attributes[name]
            found |= {(name, str(it)) for it in np.ravel(value)} if listed else {(name, "")}
        return found

    def has(self, at):
        return at < len(self.inputs) and self.inputs[at] is not None

    def model(self):
        """The model, and its request. Each input is sent, or a constant, or cut out of a larger
        tensor, because an engine has other code for what it may overwrite, and for strided data."""
        nodes, weights, feeds, names = [], {}, {}, []
        for at, value in enumerate(self.inputs):
            name = "" if value is None else f"x{at}"
            names.append(name)
            if value is None:
                continue
            if at in self.constants or self.chance(0.6 if at else 0.15):
                weights[name] = value
            elif value.ndim and self.opset >= 10 and self.chance(0.3):
                feeds[f"wide{at}"] = np.pad(value, [(1, 1)] * value.ndim)
                weights |= {
                    f"starts{at}": np.int64([1] * value.ndim),
                    f"ends{at}": np.int64([-1] * value.ndim),
                }
                nodes.append(helper.make_node("Slice", [f"wide{at}", *list(weights)[-2:]], [name]))
            else:
                feeds[name] = value
        outputs = [f"y{at}" for at in range(self.output_count)]
        node = helper.make_node(self.entry.operator, names, outputs)
        for name, value in self.attributes.items():
            kind = int(self.schema.attributes[name].type)
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        feeds = feeds or {"unused": np.zeros(1, np.float32)}
        inputs = [declare(name, value.dtype, [None] * value.ndim) for name, value in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in outputs]
        constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
        graph = helper.make_graph([*nodes, node], "case", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds

    def __str__(self):
        return f"{self.entry.operator}-{self.opset} {self.attributes} of {self.inputs!r}"

    def parse(self, name, text):
        if name not in self.schema.attributes:
            return None
        kind = self.schema.attributes[name].type.name
        return {"STRING": str, "FLOAT": float}.get(kind, int)(text)

    def set(self, **attributes):
        """Those that the operator has in this opset."""
        known = self.schema.attributes.keys() & self.entry.attributes.keys()
        self.attributes |= {name: value for name, value in attributes.items() if name in known}

    def maybe(self, **attributes):
        self.set(**{name: value for name, value in attributes.items() if self.chance(0.7)})

    def either(self, name, value, at):
        """A list that older opsets take as an attribute, and newer ones as an input."""
        if value is not None and name in self.schema.attributes:
            return self.set(**{name: [int(it) for it in value]})
        return None if value is None else np.array(value, self.type(at))

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def integer(self, lowest, highest):
        return int(self.random.integers(lowest, highest + 1))

    def number(self):
        return float(self.random.uniform(0.1, 2))

    def size(self):
        return 0 if self.awkward and self.chance(0.1) else self.pick([1, 1, 2, 3, 4, 5])

    def shape(self, lowest=0, highest=4):
        shape = [self.size() for _ in range(self.integer(lowest, highest))]
        if shape and self.chance(0.2):
            # Longer than a vector register.
            shape[-1] = self.integer(17, 70)
        return shape

    def axis(self, rank):
        return self.integer(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, fewest=1):
        chosen = self.random.permutation(rank)[: self.integer(min(fewest, rank), rank)]
        return [int(it) - rank * (self.opset >= 11 and self.chance(0.5)) for it in chosen]

    def narrowed(self, shape):
        """A shape that can be broadcast to `shape`."""
        kept = shape[self.integer(0, len(shape)) if self.chance(0.5) else 0 :]
        ones = self.pick([0, 0.4, 1])
        return [1 if self.chance(ones) else size for size in kept]

    def type(self, at):
        kind = self.kinds[min(at, len(self.kinds) - 1)]
        return TYPES[self.kinds[0] if kind == "=" else kind]

    def tensor(self, at, shape, plain=False):
        kind = self.type(at)
        if kind is np.bool_:
            return np.array(self.random.random(shape) < 0.5)
        if kind is np.float32:
            values = self.random.standard_normal(shape) * self.pick([0.3, 1, 3])
            # Halves give ties, zeros and exact quotients.
            values = np.round(2 * values) / 2 if self.chance(0.3) else values
            finite = [0.0, 1e-30] if self.entry.operator in SUMS else EXTREMES
            extremes = [self.pick(finite), self.pick(self.pick([finite, NOT_FINITE]))]
        else:
            values = self.random.integers(-9, 10, shape) * self.pick([1, 1, 13])
            extremes = [2**31 - 1, -(2**31), 2**24 + 1, 70000]
        if self.awkward and not plain:
            is_extreme = self.random.random(shape) < self.pick([0.05, 0.3, 1])
            values = np.where(is_extreme, self.random.choice(extremes, shape), values)
        return np.array(values).astype(kind)

    def indices(self, at, shape, length):
        lowest = -length if self.opset >= 11 else 0
        return np.array(self.random.integers(lowest, max(length, 1), shape), self.type(at))


def declare(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


DRAW = {}


def draws(operators):
    return lambda function: DRAW.update(dict.fromkeys(operators.split(), function))


@draws("""Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Neg NonZero Not Reciprocal Relu Round Sigmoid Sin
    Sinh Size Softplus Softsign Sqrt Swish Tan Tanh""")
def unary(case):
    case.maybe(alpha=case.number(), beta=case.number())
    return [case.tensor(0, case.shape())]


@draws("""Add And CastLike Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or
    Pow Sub Sum Where Xor""")
def broadcast(case):
    operator, shape = case.entry.operator, case.shape(0, 5)
    count = case.integer(1, 3) if case.schema.max_input > 3 else case.schema.max_input
    if operator == "Where":
        case.kinds[2] = case.kinds[1]
    inputs = [case.tensor(at, case.narrowed(shape)) for at in range(count)]
    if operator == "Pow" and case.type(1) is not np.float32:
        inputs[1] = case.tensor(1, inputs[1].shape, plain=True)
        case.constants.add(1)
    if operator in ("Div", "Mod") and case.type(0) is not np.float32:
        # These would end the process in which ONNX Runtime runs.
        inputs[1][(inputs[1] == 0) | ((inputs[1] == -1) & (inputs[0] == -(2**31)).any())] = 7
    return inputs


@draws("Dropout")
def dropout(case):
    case.maybe(ratio=0.3)
    ratio = np.array(0.3, np.float32) if case.opset >= 12 and case.chance(0.5) else None
    return [case.tensor(0, case.shape()), ratio]


@draws("PRelu")
def prelu(case):
    shape = case.shape()
    return [case.tensor(0, shape), case.tensor(1, case.narrowed(shape))]


@draws("Clip")
def clip(case):
    if case.opset < 11:
        case.maybe(min=-case.number(), max=case.number())
        return [case.tensor(0, case.shape())]
    bounds = [case.tensor(at, []) if case.chance(0.7) else None for at in (1, 2)]
    return [case.tensor(0, case.shape()), *bounds]


@draws("CumSum")
def cumulative(case):
    shape = case.shape(1)
    return [case.tensor(0, shape), np.array(case.axis(len(shape)), case.type(1))]


@draws("Flatten LogSoftmax LpNormalization Softmax")
def along_an_axis(case):
    shape = case.shape(1)
    case.maybe(axis=case.axis(len(shape)))
    return [case.tensor(0, shape)]


@draws("BatchNormalization InstanceNormalization")
def channel_norm(case):
    # ONNX Runtime ends its process on an image without pixels.
    shape = [case.size(), case.size(), *(max(size, 1) for size in case.shape(0, 2))]
    case.maybe(epsilon=case.number(), momentum=0.5)
    weights = [case.tensor(at, shape[1:2], plain=True) for at in range(1, len(case.kinds))]
    return [case.tensor(0, shape), *weights[:3], *map(np.abs, weights[3:])]


@draws("LayerNormalization RMSNormalization")
def layer_norm(case):
    shape = case.shape(1)
    case.maybe(axis=case.axis(len(shape)), epsilon=case.number())
    normalized = shape[case.attributes.get("axis", -1) :]
    shapes = [normalized if case.chance(0.6) else case.narrowed(shape) for _ in case.kinds[1:]]
    weights = [case.tensor(1, it, plain=True) for it in shapes[: case.integer(1, 2)]]
    return [case.tensor(0, shape), *weights]


@draws("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduction(case):
    shape = case.shape()
    if math.prod(shape) == 1 and not case.awkward:
        shape = [*shape, 2]
    axes = case.axes(len(shape), fewest=0) if case.chance(0.8) else None
    data = case.tensor(0, shape)
    # A sum near 0 would magnify rounding.
    data = np.abs(data) if case.entry.operator == "ReduceLogSum" else data
    return [np.array(data), case.either("axes", axes, 1)]


@draws("TopK")
def top_k(case):
    shape = case.shape(1)
    case.maybe(axis=case.axis(len(shape)))
    count = case.integer(0, shape[case.attributes.get("axis", -1)])
    case.output_count = 2
    return [case.tensor(0, shape), np.int64([count])]


@draws("MatMul")
def matmul(case):
    stack, (rows, inner, columns) = case.shape(0, 2), case.shape(3, 3)
    left = [inner] if case.chance(0.2) else [*case.narrowed(stack), rows, inner]
    right = [inner] if case.chance(0.3) else [*case.narrowed(stack), inner, columns]
    return [case.tensor(0, left), case.tensor(1, right)]


@draws("Gemm")
def gemm(case):
    rows, inner, columns = case.shape(3, 3)
    case.maybe(alpha=case.number(), beta=case.pick([0.0, case.number()]))
    left = [inner, rows] if case.attributes.get("transA") else [rows, inner]
    right = [columns, inner] if case.attributes.get("transB") else [inner, columns]
    bias = case.tensor(2, case.narrowed([rows, columns]))
    return [case.tensor(0, left), case.tensor(1, right), bias if case.chance(0.7) else None]


def window(case):
    """Sets the attributes of a sliding window, and gives its shape and an image's."""
    rank = case.integer(1, 2)

    def each(lowest, highest):
        return [case.integer(lowest, highest) for _ in range(rank)]

    kernel, mode = each(1, 4), case.attributes.get("auto_pad", "NOTSET")
    case.attributes.pop("dilations", None)
    case.set(kernel_shape=kernel)
    if mode == "NOTSET":
        case.maybe(pads=[case.integer(0, size - 1) for size in kernel * 2], strides=each(1, 3))
    else:
        case.maybe(strides=[case.integer(1, size) for size in kernel])
        case.attributes.pop("ceil_mode", None)
    is_dilated = "Conv" in case.entry.operator and mode != "SAME_UPPER"
    case.maybe(dilations=each(1, 2 if is_dilated else 1))
    spans = zip(kernel, case.attributes.get("dilations", [1] * rank), strict=True)
    return kernel, [case.integer(0, 9) + (size - 1) * step + 1 for size, step in spans]


@draws("AveragePool MaxPool")
def pool(case):
    return [case.tensor(0, [case.size(), case.size(), *window(case)[1]])]


@draws("Conv ConvTranspose")
def convolution(case):
    kernel, image = window(case)
    case.maybe(group=case.integer(1, 3))
    groups = case.attributes.get("group", 1)
    ins, outs = case.pick([1, 1, 2, 5]), case.pick([1, 1, 2, 9])
    if case.entry.operator == "Conv":
        filters = [groups * outs, ins, *kernel]
    else:
        filters = [groups * ins, outs, *kernel]
        strides = case.attributes.get("strides", [1] * len(kernel))
        case.maybe(output_padding=[case.integer(0, stride - 1) for stride in strides])
    if case.chance(0.3):
        del case.attributes["kernel_shape"]
        case.constants.add(1)
    bias = case.tensor(2, [groups * outs], plain=True) if case.chance(0.6) else None
    data = case.tensor(0, [case.size(), groups * ins, *image])
    return [data, case.tensor(1, filters, plain=True), bias]


@draws("GlobalAveragePool GlobalMaxPool")
def global_pool(case):
    return [case.tensor(0, case.shape(3, 5))]


@draws("GRU LSTM")
def recurrent(case):
    gates = {"GRU": 3, "LSTM": 4}[case.entry.operator]
    # ONNX Runtime ends its process if one of these is 0.
    steps, batch, width, hidden = (case.integer(1, highest) for highest in (5, 5, 5, 20))
    case.set(hidden_size=hidden, linear_before_reset=1)
    ways = 2 if case.attributes.get("direction") == "bidirectional" else 1
    case.output_count = case.integer(1, gates - 1)

    def weights(*shape, probability=1):
        return case.tensor(1, [ways, *shape], plain=True) / 4 if case.chance(probability) else None

    return [
        case.tensor(0, [steps, batch, width]),
        weights(gates * hidden, width),
        weights(gates * hidden, hidden),
        weights(2 * gates * hidden, probability=0.7),
        None,
        *(weights(batch, hidden, probability=0.6) for _ in range(gates - 2)),
    ]


@draws("Resize")
def resize(case):
    shape = [case.size(), case.size(), *case.shape(1, 2)]
    is_nearest = case.attributes.get("mode", "nearest") == "nearest"
    nothing = np.float32([]) if case.opset < 13 else None
    case.constants |= {1, 2}
    if not is_nearest and case.chance(0.5):
        sizes = np.int64([*shape[:2], *(case.integer(1, 12) for _ in shape[2:])])
        return [case.tensor(0, shape), nothing, nothing, sizes]
    choices = [0.25, 0.5, 1, 2, 4] if is_nearest else [0.5, 0.6, 1, 1.1, 1.5, 2, 3]
    scales = np.float32([1, 1, *(case.pick(choices) for _ in shape[2:])])
    return [case.tensor(0, shape), nothing, scales]


@draws("DequantizeLinear QuantizeLinear")
def quantization(case):
    shape = case.shape(2)
    case.maybe(axis=case.axis(len(shape)))
    is_per_axis = case.opset >= 13 and case.chance(0.6)
    along = [shape[case.attributes.get("axis", 1)]] if is_per_axis else []
    scale = np.array(case.random.choice([0.01, 0.1, 0.2, 1, 3, 41], along), np.float32)
    has_zero_point = case.chance(0.7) and case.type(2) is not np.int32
    return [case.tensor(0, shape), scale, case.tensor(2, along) if has_zero_point else None]


def any_tensor(case, shape):
    case.kinds.append(case.pick(list(TYPES)))
    return numpy_helper.from_array(case.tensor(len(case.kinds) - 1, shape))


@draws("Constant")
def constant(case):
    values = {
        "value": any_tensor(case, case.shape()),
        "value_float": case.number(),
        "value_floats": [case.number(), -case.number()],
        "value_int": case.integer(-9, 9),
        "value_ints": [case.integer(-9, 9), 0],
    }
    name = case.pick(list(values)) if case.opset >= 12 else "value"
    case.set(**{name: values[name]})
    return []


@draws("ConstantOfShape")
def constant_of_shape(case):
    case.maybe(value=any_tensor(case, [1]))
    return [np.int64(case.shape())]


@draws("Range")
def count(case):
    start = case.tensor(0, [])
    limit = np.clip(int(start) + case.integer(-20, 20), -(2**31), 2**31 - 1)
    return [start, *(np.array(it, start.dtype) for it in (limit, case.pick([-3, -1, 1, 2, 7])))]


@draws("Shape")
def shape_of(case):
    case.maybe(start=case.integer(-6, 6), end=case.integer(-6, 6))
    return [case.tensor(0, case.shape())]


@draws("Reshape")
def reshape(case):
    shape = case.shape()
    cut = case.integer(0, len(shape))
    target = case.pick([shape[::-1], [math.prod(shape[:cut]), 1, *shape[cut:]], list(shape)])
    # With `allowzero`, ONNX forbids a -1 beside a 0.
    if target and case.chance(0.6) and not (0 in target and case.attributes.get("allowzero")):
        target[case.axis(len(target))] = case.pick([-1, -1, 0])
    return [case.tensor(0, shape), np.int64(target)]


@draws("Squeeze Unsqueeze")
def squeeze(case):
    wide = case.shape(1, 5)
    axes = case.axes(len(wide))
    chosen = {axis % len(wide) for axis in axes}
    if case.entry.operator == "Unsqueeze":
        shape = [size for at, size in enumerate(wide) if at not in chosen]
    else:
        shape = [1 if at in chosen else size for at, size in enumerate(wide)]
        axes = case.pick([axes, axes, None, []])
    return [case.tensor(0, shape), case.either("axes", axes, 1)]


@draws("Transpose")
def transpose(case):
    shape = case.shape(1, 5)
    case.maybe(perm=case.random.permutation(len(shape)).tolist())
    return [case.tensor(0, shape)]


@draws("Expand")
def expand(case):
    shape = case.shape(0, 5)
    return [case.tensor(0, case.narrowed(shape)), np.int64(case.narrowed(shape))]


@draws("Tile")
def tile(case):
    shape = case.shape(0, 3)
    return [case.tensor(0, shape), np.int64([min(case.size(), 3) for _ in shape])]


@draws("Concat")
def concat(case):
    shape = case.shape(1)
    axis = case.axis(len(shape))
    case.set(axis=axis)
    inputs = []
    for at in range(case.integer(1, 3)):
        shape[axis] = case.size()
        inputs.append(case.tensor(at, shape))
    return inputs


@draws("Split")
def split(case):
    shape, case.output_count = case.shape(1), case.integer(1, 4)
    case.maybe(axis=case.axis(len(shape)))
    axis, lengths = case.attributes.get("axis", 0), [case.size() for _ in range(case.output_count)]
    if case.chance(0.5):
        shape[axis] = sum(lengths)
        return [case.tensor(0, shape), case.either("split", lengths, 1)]
    case.set(num_outputs=case.output_count)
    shape[axis] = max(lengths[0] * case.output_count - (case.opset >= 18 and case.chance(0.5)), 0)
    return [case.tensor(0, shape)]


@draws("Slice")
def slices(case):
    shape = case.shape(1)
    case.kinds[2:] = [case.kinds[1]] * 3
    axes = case.axes(len(shape))
    limits = np.iinfo(case.type(1))

    def bounds(at):
        far = [limits.min, limits.max] if at in case.constants else [-(2**31), 2**31 - 1]
        return [case.pick(far) if case.chance(0.2) else case.integer(-7, 7) for _ in axes]

    case.constants |= {at for at in (1, 2) if case.chance(0.5)}
    steps = [case.pick([1, 1, 2, 3, -1, -2]) for _ in axes]
    return [
        case.tensor(0, shape),
        case.either("starts", bounds(1), 1),
        case.either("ends", bounds(2), 2),
        case.either("axes", axes if case.chance(0.7) else None, 3),
        np.array(steps, case.type(4)) if case.opset >= 10 and case.chance(0.7) else None,
    ]


@draws("Pad")
def pad(case):
    shape = case.shape(1)
    if case.attributes.get("mode", "constant") == "constant" or case.awkward:
        pads = [case.integer(-1 if size > 2 else 0, 3) for size in shape * 2]
    else:
        pads = [case.integer(0, size - 1) for size in shape * 2]
    if case.attributes.get("mode", "constant") != "constant":
        pads = [0 if at % len(shape) < len(shape) - 2 else it for at, it in enumerate(pads)]
        case.constants.add(1)
    case.maybe(value=case.number())
    value = case.tensor(2, []) if case.opset >= 11 and case.chance(0.6) else None
    return [case.tensor(0, shape), case.either("pads", pads, 1), value]


@draws("Gather GatherElements")
def gather(case):
    shape = case.shape(1)
    case.maybe(axis=case.axis(len(shape)))
    axis, picked = case.attributes.get("axis", 0), case.shape(0, 2)
    if case.entry.operator == "GatherElements":
        picked = [case.integer(min(size, 1), size) for size in shape]
        picked[axis] = case.size()
    return [case.tensor(0, shape), case.indices(1, picked, shape[axis])]


@draws("GatherND")
def gather_nd(case):
    shape = case.shape(1)
    case.maybe(batch_dims=case.integer(0, len(shape) - 1))
    batch = case.attributes.get("batch_dims", 0)
    picked = [*shape[:batch], *case.shape(0, 2)]
    lengths = shape[batch : case.integer(batch + 1, len(shape))]
    return [case.tensor(0, shape), np.stack([case.indices(1, picked, it) for it in lengths], -1)]


@draws("ScatterND")
def scatter_nd(case):
    shape = case.shape(1)
    depth = case.integer(1, len(shape))
    # Which of two updates to one place wins is not defined.
    places = np.int64(list(itertools.product(*map(range, shape[:depth])))).reshape(-1, depth)
    places = case.random.permutation(places)[: case.size()] - case.pick(
        [0, np.int64(shape[:depth])]
    )
    return [case.tensor(0, shape), places, case.tensor(2, [len(places), *shape[depth:]])]


@draws("Trilu")
def triangle(case):
    diagonal = np.array(case.integer(-6, 6), np.int64) if case.chance(0.7) else None
    return [case.tensor(0, case.shape(2)), diagonal]


@draws("OneHot")
def one_hot(case):
    shape, depth = case.shape(1, 3), case.integer(1, 5)
    case.maybe(axis=case.axis(len(shape) + 1))
    return [case.indices(0, shape, depth + 2), np.int64([depth]), case.tensor(2, [2])]


@draws("DepthToSpace")
def depth_to_space(case):
    block = case.integer(1, 3)
    case.set(blocksize=block)
    return [case.tensor(0, [case.size(), case.size() * block**2, *case.shape(2, 2)])]
