"""Config auto-completion turns batching on only for a graph whose rows are provably independent."""

from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import WAIT_SECONDS, graph, write_model
from huggingface_hub import hf_hub_download
from onnx_models import resnet

GRAPHS = 100
WEIGHTS = {
    "W": (4, 4),
    "Table": (9, 4),
    "Scale": (4,),
    "Token": (1, 1, 4),
    "Gates": (1, 16, 4),
    "Filters": (2, 4, 1),
}
LISTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "any": [-1],
    "far": [2**62],
    "three": [3],
    "four": [4],
}

# X is float[n, 4, 4] and Z is float[m, 4, 4].
INDEPENDENT = {
    "mlp": "h = MatMul(X, W) a = Relu(h) Y = Softmax(a)",
    "two_inputs": "Y = Add(X, Z)",
    "norm": "Y = LayerNormalization(X, Scale)",
    "attention": """t = Transpose<perm = [0, 2, 1]>(Z) s = MatMul(X, t) p = Softmax(s)
        Y = MatMul(p, Z)""",
    "einsum": 'Y = Einsum<equation = "bij,bkj->bik">(X, Z)',
    "pooled": "Y = ReduceMean<axes = [1]>(X)",
    "convolution": "c = Conv(X, Filters) p = GlobalAveragePool(c) Y = Flatten(p)",
    "folded": """s = Shape(X) to = Concat<axis = 0>(any, four) r = Reshape(X, to) h = Gemm(r, W)
        Y = Reshape(h, s)""",
    "class_token": """s = Shape(X) n = Gather(s, zero) to = Concat<axis = 0>(n, one, one)
        c = Expand(Token, to) Y = Concat<axis = 1>(c, X)""",
    "batch_first_lstm": """t = Transpose<perm = [1, 0, 2]>(X)
        all, last = LSTM<hidden_size = 4>(t, Gates, Gates) Y = Transpose<perm = [1, 0, 2]>(last)""",
    "lookup": "i = ArgMax<axis = 2, keepdims = 0>(X) Y = Gather(Table, i)",
}
DEPENDENT = {
    "time_first_lstm": "all = LSTM<hidden_size = 4>(X, Gates, Gates) Y = Squeeze(all, one)",
    "dynamic_quantization": "q, s, z = DynamicQuantizeLinear(X) Y = DequantizeLinear(q, s, z)",
    "centred": "mean = ReduceMean<axes = [0]>(X) Y = Sub(X, mean)",
    "scaled_by_all": "top = ReduceMax(X) Y = Div(X, top)",
    "softmax_of_rows": "Y = Softmax<axis = 0>(X)",
    "negative_axis": "Y = LpNormalization<axis = -3>(X)",
    "norm_of_all": "Y = LayerNormalization<axis = 0>(X, Scale)",
    "running_sum": "axis = Squeeze(zero) Y = CumSum(X, axis)",
    "transposed": "t = Transpose(X) s = Softmax(t) Y = Transpose(s)",
    "pairs": "a = Flatten(X) b = Flatten(Z) Y = Gemm<transB = 1>(a, b)",
    "einsum_of_pairs": 'Y = Einsum<equation = "aij,bjk->aik">(X, Z)',
    "reversed": "back = Neg(far) Y = Slice(X, any, back, zero, any)",
    "first_row": "first = Gather(X, zero) Y = Add(X, first)",
    "stacked": "Y = Concat<axis = 0>(X, Z)",
    "counts_rows": "s = Shape(X) n = Gather(s, zero) f = Cast<to = 1>(n) Y = Div(X, f)",
    "counts_elements": "n = Size(X) f = Cast<to = 1>(n) Y = Div(X, f)",
    "positions": """s = Shape(X) n = Gather(s, zero) end = Squeeze(n) from = Squeeze(zero)
        by = Squeeze(one) r = Range(from, end, by) Y = Gather(Table, r)""",
    "interleaved": """s = Shape(X) to = Concat<axis = 0>(four, any) r = Reshape(X, to)
        m = Softmax<axis = 0>(r) Y = Reshape(m, s)""",
    "training": """Y, mean, variance = BatchNormalization<training_mode = 1>(X, Scale, Scale, Scale,
        Scale)""",
    "flat_indices": "p, i = MaxPool<kernel_shape = [2]>(X) Y = Cast<to = 1>(i)",
    "branch": """yes = Cast<to = 9>(one) Y = If(yes) <
        then_branch = a () => (float[] p) { p = Softmax<axis = 0>(X) },
        else_branch = b () => (float[] q) { q = Identity(X) }>""",
}


def model(body):
    parsed = onnx.load_from_string(graph(f"(float[n,4,4] X, float[m,4,4] Z) => () {{ {body} }}"))
    random = np.random.default_rng(0)
    values = {name: np.float32(random.random(shape)) for name, shape in WEIGHTS.items()}
    values |= {name: np.int64(list_) for name, list_ in LISTS.items()}
    used = {name for node in parsed.graph.node for name in node.input}
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in values.items() if name in used
    )
    parsed.graph.output.add(name="Y")
    rank = run(parsed.SerializeToString(), rows(1)).ndim
    declared = onnx.helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, [None] * rank)
    parsed.graph.output[0].CopyFrom(declared)
    return parsed.SerializeToString()


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    return {name: np.float32(random.standard_normal((count, 4, 4))) for name in "XZ"}


def run(content, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(content, options).run(None, inputs)[0]


def is_harmless(content):
    """Returns whether each row of a batch gets the answer that it gets alone."""
    batch = rows(4)
    alone = [run(content, {key: array[[row]] for key, array in batch.items()}) for row in range(4)]
    together, alone = run(content, batch), np.concatenate(alone)
    return together.shape == alone.shape and np.allclose(together, alone, atol=1e-4)


def populate(repository):
    for name, body in (INDEPENDENT | DEPENDENT).items():
        write_model(repository, name, model(body))


def is_joined(server, name):
    config = server.http.get_model_config(name)
    # Whether or not batching is turned on, a request may have up to 4 rows.
    assert config["max_batch_size"] == 4
    return "dynamic_batching" in config


@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_requests_are_joined_only_if_no_row_changes_another(server, name):
    content = model((INDEPENDENT | DEPENDENT)[name])
    assert is_joined(server, name) == is_harmless(content) == (name in INDEPENDENT)


@pytest.mark.parametrize("name", ["time_first_lstm", "dynamic_quantization"])
def test_callers_of_an_unproven_graph_get_what_they_would_alone(server, name):
    content, requests = model(DEPENDENT[name]), [rows(2, seed) for seed in range(40)]
    futures = [server.grpc.submit(name, request) for request in requests]
    for request, future in zip(requests, futures, strict=True):
        answer = future.result(WAIT_SECONDS).as_numpy("Y")
        np.testing.assert_allclose(answer, run(content, request), atol=1e-5)
    assert server.statistics(name)["execution_count"] == len(requests)


STEPS = [
    "{y} = Softmax<axis = {axis}>({a})",
    "{y} = LpNormalization<axis = {axis}>({a})",
    "{y} = ReduceMax<axes = [{axis}], keepdims = {flag}>({a})",
    "{y} = Transpose<perm = {perm}>({a})",
    "{y} = Transpose({a})",
    "{y} = Flatten<axis = {axis}>({a})",
    "{y} = Add({a}, {b})",
    "{y} = MatMul({a}, {b})",
    "{y} = Concat<axis = {axis}>({a}, {b})",
    "{y} = Gather<axis = {axis}>({a}, {size})",
    "{y} = Unsqueeze({a}, {size})",
    "{y} = Slice({a}, any, far, {size})",
    "{y}s = Shape({b}) {y} = Reshape({a}, {y}s)",
    "{y}s = Shape({b}) {y} = Expand({a}, {y}s)",
    "{y}s = Concat<axis = 0>(any, {size}) {y} = Reshape({a}, {y}s)",
    "{y}s = Concat<axis = 0>({size}, any, two) {y} = Reshape({a}, {y}s)",
    """{y}s = Shape({b}) {y}n = Gather({y}s, {size}) {y}t = Concat<axis = 0>({y}n, any, two)
        {y} = Reshape({a}, {y}t)""",
]


def random_graph(random):
    """Draws a graph of up to six steps that runs both for one row and for two."""
    body, names = "", ["Z", "X"]
    while len(names) < 2 + random.randint(2, 6):
        step = random.choice(STEPS).format(
            y=f"v{len(names)}",
            a=names[-1],
            b=random.choice(names),
            axis=random.randint(-3, 2),
            flag=random.randint(0, 1),
            perm=random.sample(range(3), 3),
            size=random.choice(["zero", "one", "two", "four"]),
        )
        try:
            content = model(f"{body} {step} Y = Identity(v{len(names)})")
            run(content, rows(2))
        except Exception:  # ONNX Runtime's errors have no other base class.
            continue
        body, names = f"{body} {step}", [*names, f"v{len(names)}"]
    return content


def test_no_random_graph_is_joined_if_that_changes_an_answer(start, repository):
    random, server = Random(0), start("--model-control-mode=explicit")
    joined = 0
    for at in range(GRAPHS):
        content = random_graph(random)
        write_model(repository, f"m{at}", content)
        server.grpc.load_model(f"m{at}")
        if "dynamic_batching" in server.http.get_model_config(f"m{at}"):
            assert is_harmless(content), onnx.printer.to_text(onnx.load_from_string(content))
            joined += 1
        server.grpc.unload_model(f"m{at}")
    assert joined > GRAPHS / 10


def test_only_the_outputs_that_are_served_need_a_proof(start, repository):
    text = """(float[n, 2] X) => (float[n, 2] Y, float[n, 2] Mixed) {
        Y = Neg(X) Mixed = Softmax<axis = 0>(X) }"""
    write_model(repository, "both", text)
    write_model(repository, "one", text, 'output { name: "Y" }')
    write_model(repository, "asked", text, "dynamic_batching { }")
    server = start()
    assert [is_joined(server, name) for name in ("both", "one", "asked")] == [False, True, True]


def test_real_networks_are_proven(start, repository):
    (repository / "minilm/1").mkdir(parents=True)
    minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (repository / "minilm/1/model.onnx").symlink_to(minilm)
    write_model(repository, "resnet", resnet())
    server = start()
    assert is_joined(server, "minilm")
    assert is_joined(server, "resnet")
