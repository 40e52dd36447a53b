"""Writes the small ONNX models of the checks, without the onnx package."""

# Each model's nodes, as an operator, its inputs and its output. Every tensor is FP32 [n, m].
GRAPHS = {
    "sum": [("Add", "AB", "P"), ("Add", "PC", "S"), ("Neg", "A", "T")],
    "double": [("Add", "XX", "Y")],
    "echo": [("Identity", "X", "Y")],
}


def field(number, value):
    """One protobuf field, so that a model can be written without the onnx package."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def write_model(folder, nodes, config):
    shape = b"".join(field(1, field(2, name)) for name in "nm")
    kind = field(2, field(1, field(1, 1) + field(2, shape)))
    used, made = {n for node in nodes for n in node[1]}, {node[2] for node in nodes}
    graph = field(2, "main")
    for operator, inputs, output in nodes:
        sources = b"".join(field(1, name) for name in inputs)
        graph += field(1, sources + field(2, output) + field(4, operator))
    for number, names in [(11, used - made), (12, made - used)]:
        graph += b"".join(field(number, field(1, name) + kind) for name in sorted(names))
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.onnx").write_bytes(field(1, 8) + field(7, graph) + field(8, field(2, 17)))
    (folder / "config.pbtxt").write_text(config)
