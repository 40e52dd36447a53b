"""A request that could crash the process inside an ONNX engine fails alone instead."""

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import ONE_INSTANCE, UNBATCHED, eventually, graph, write_model
from tritonclient.utils import InferenceServerException

LOWEST = np.iinfo(np.int64).min
HEADER = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "ai.onnx.ml": 3, "own": 1]>
    main """
PAIR = "(int64[n, m] A, int64[k] B) => (int64[n, m] Y)"


def ones(*shape):
    return np.ones(shape, np.float32)


def model(text, **weights):
    parsed = onnx.parser.parse_model(HEADER + text)
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in weights.items()
    )
    return parsed.SerializeToString()


def division(text, kind=np.int64):
    """Returns an integer division. Its good request never divides the lowest integer by -1."""
    dividend = kind([[np.iinfo(kind).min, 7]])
    good, bad = {"A": dividend, "B": kind([2, -1])}, {"A": dividend, "B": kind([-1])}
    return model(text), good, bad, "Div cannot divide the lowest integer by -1"


def emptied(text, good_shape, bad_shape, **weights):
    good, bad = {"X": ones(*good_shape)}, {"X": ones(*bad_shape)}
    return model(text, **weights), good, bad, "cannot take the empty tensor"


def recurrent(operator, gates, bad_shape):
    text = f"""(float[s, b, 2] X) => (float[s, 1, b, 3] Y) {{
        Y = {operator}<hidden_size = 3>(X, W, R)
    }}"""
    return emptied(text, (2, 1, 2), bad_shape, W=ones(1, 3 * gates, 2), R=ones(1, 3 * gates, 3))


CASES = {
    "div64": division(PAIR + "{ Y = Div(A, B) }"),
    "div32": division(PAIR.replace("64", "32") + "{ Y = Div(A, B) }", np.int32),
    "div_of_computed": division(PAIR + "{ c = Neg(B) d = Neg(c) Y = Div(A, d) }"),
    "div_in_a_branch": division(
        PAIR
        + """<bool yes = {1}> { Y = If(yes) <
            then_branch = a () => (int64[n, m] q) { q = Div(A, B) },
            else_branch = b () => (int64[n, m] r) { r = Identity(A) }
        > }"""
    ),
    "div_in_a_loop": division(
        PAIR
        + """<int64 once = {1}> { Y = Loop(once, "", A) <
            body = turn (int64 i, bool on, int64[n, m] v) => (bool more, int64[n, m] w) {
                more = Identity(on)
                w = Div(v, B)
            }
        > }"""
    ),
    "div_in_a_function": division(
        PAIR
        + """{ Y = own.Ratio(A, B) }
        <domain: "own", opset_import: ["": 17]> Ratio (a, b) => (q) { q = Div(a, b) }"""
    ),
    "div_by_a_constant": (
        model("(int64[n] A) => (int64[n] Y) <int64 k = {-1}> { Y = Div(A, k) }"),
        {"A": np.int64([LOWEST + 1])},
        {"A": np.int64([LOWEST])},
        "lowest integer",
    ),
    "div_by_zero": (
        model(PAIR + "{ Y = Div(A, B) }"),
        {"A": np.ones((0, 1), np.int64), "B": np.int64([3])},
        {"A": np.int64([[1]]), "B": np.int64([0])},
        "Div cannot divide an integer by zero",
    ),
    "mod": (
        model(PAIR + "{ Y = Mod(A, B) }"),
        {"A": np.int64([[LOWEST]]), "B": np.int64([-1])},
        {"A": np.int64([[1]]), "B": np.int64([0])},
        "Mod cannot divide an integer by zero",
    ),
    "lstm": recurrent("LSTM", 4, (2, 0, 2)),
    "gru_batch": recurrent("GRU", 3, (2, 0, 2)),
    "gru_steps": recurrent("GRU", 3, (0, 1, 2)),
    "instance_norm": emptied(
        """(float[n, 2, w] X) => (float[n, 2, v] Y) {
            inner = Slice(X, start, end, axis)
            Y = InstanceNormalization(inner, S, S)
        }""",
        (0, 2, 5),
        (1, 2, 1),
        S=ones(2),
        start=np.int64([1]),
        end=np.int64([9]),
        axis=np.int64([2]),
    ),
    "conv_transpose": emptied(
        "(float[n, 1, d, h, w] X) => (float[n, 2, a, b, c] Y) { Y = ConvTranspose(X, W) }",
        (1, 1, 2, 2, 2),
        (1, 1, 0, 2, 2),
        W=ones(1, 2, 3, 3, 3),
    ),
    "conv_weights": emptied(
        "(float[f, 2, k] X) => (float[1, f, w] Y) { Y = Conv(image, X) }",
        (2, 2, 3),
        (2, 2, 0),
        image=ones(1, 2, 6),
    ),
    "unique": emptied(
        "(float[n, m] X) => (float[u, m] Y) { Y = Unique<axis = -2>(X) }", (3, 2), (3, 0)
    ),
    "stft_window": emptied(
        "(float[w] X) => (float[1, f, b, 2] Y) { Y = STFT(signal, step, X) }",
        (4,),
        (0,),
        signal=ones(1, 16, 1),
        step=np.array(2),
    ),
    "stft_length": (
        model(
            """(int64[1] X) => (float[1, f, b, 2] Y) {
                length = Squeeze(X)
                Y = STFT(signal, step, "", length)
            }""",
            signal=ones(1, 16, 1),
            step=np.array(2),
        ),
        {"X": np.int64([4])},
        {"X": np.int64([0])},
        "STFT takes a length of 1 or more",
    ),
    "quantized_attention": emptied(
        """(float[n, s, 8] X) => (float[n, s, 8] Y) {
            q = Cast<to = 2>(X)
            Y = com.microsoft.QAttention<num_heads = 2>(q, W, B, S, S)
        }""",
        (2, 3, 8),
        (0, 3, 8),
        W=np.ones((8, 24), np.uint8),
        B=ones(24),
        S=ones(),
    ),
    "features": emptied(
        """(float[n, 2] X) => (float[n, 2] Y) {
            Y = ai.onnx.ml.FeatureVectorizer<inputdimensions = [2]>(X)
        }""",
        (3, 2),
        (0, 2),
    ),
    "fused_layer_norm": (
        model(
            """(float[n, s, 2] A, float[n, s, 2] B) => (float[n, s, 2] Y) {
                sum = Add(A, B)
                Y = LayerNormalization(sum, S, S)
            }""",
            S=ones(2),
        ),
        {"A": ones(0, 3, 2), "B": ones(0, 3, 2)},
        {"A": ones(2, 3, 2), "B": ones(0, 3, 2)},
        "input 'B' has an empty batch",
    ),
    "fused_layer_norm_spelled_out": (
        model(
            """(float[n, s, 2] A, float[n, s, 2] B) => (float[n, s, 2] Y)
            <float two = {2}, float tiny = {0.00001}> {
                sum = Add(A, B)
                mean = ReduceMean<axes = [-1]>(sum)
                centred = Sub(sum, mean)
                squares = Pow(centred, two)
                variance = ReduceMean<axes = [-1]>(squares)
                padded = Add(variance, tiny)
                deviation = Sqrt(padded)
                normal = Div(centred, deviation)
                scaled = Mul(normal, S)
                Y = Add(scaled, S)
            }""",
            S=ones(2),
        ),
        {"A": ones(2, 3, 2), "B": ones(2, 3, 2)},
        {"A": ones(2, 3, 2), "B": ones(0, 3, 2)},
        "input 'B' has an empty batch",
    ),
    "inverse": (
        model("(float[n, r, c] X) => (float[n, r, c] Y) { Y = com.microsoft.Inverse(X) }"),
        {"X": ones(2, 1, 1)},
        {"X": ones(2, 3, 0)},
        "Inverse takes square matrices",
    ),
}


def populate(repository):
    for name, (content, *_) in CASES.items():
        write_model(repository, name, content, UNBATCHED)
    batching = (
        "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 600000000 }"
    )
    text = "(int64[n, 1] A, int64[n, 1] B) => (int64[n, 1] Y) { Y = Div(A, B) }"
    write_model(repository, "batched", text, f"max_batch_size: 3 {batching} {ONE_INSTANCE}")


@pytest.mark.parametrize("name", CASES)
def test_a_fatal_input_is_refused_and_a_valid_one_keeps_its_answer(server, name):
    content, good, bad, message = CASES[name]
    [expected] = onnxruntime.InferenceSession(content).run(None, good)
    # The third request of one shape takes another path through the server.
    for _ in range(3):
        np.testing.assert_array_equal(server.grpc.infer(name, good).as_numpy("Y"), expected)
    with pytest.raises(InferenceServerException, match=message) as refusal:
        server.grpc.infer(name, bad)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
    np.testing.assert_array_equal(server.grpc.infer(name, good).as_numpy("Y"), expected)


def test_an_empty_batch_is_valid_where_no_sum_is_normalised(start, repository):
    endings = {
        "norm": "Y = LayerNormalization(c, S)",
        "biased": "d = Add(c, S) Y = LayerNormalization(d, S)",
        "mean": "d = Add(c, c) Y = ReduceMean(d)",
    }
    for name, ending in endings.items():
        text = f"""(float[n, 4] A, float[n, 4] B) => (float[?, ?] Y) {{
            c = Concat<axis = 0>(A, B) {ending}
        }}"""
        write_model(repository, name, model(text, S=ones(4)), UNBATCHED)
    server = start()
    inputs = {"A": ones(0, 4), "B": ones(2, 4)}
    shapes = [server.grpc.infer(name, inputs).as_numpy("Y").shape for name in endings]
    assert shapes == [(2, 4), (2, 4), (1, 1)]


def test_the_requests_in_a_batch_with_a_fatal_one_get_their_answers(server):
    first, fatal, last = (
        server.grpc.submit("batched", {"A": np.int64([[a]]), "B": np.int64([[b]])})
        for a, b in [(6, 3), (LOWEST, -1), (9, -1)]
    )
    assert [future.result().as_numpy("Y").item() for future in (first, last)] == [2, -9]
    assert "lowest integer" in str(fatal.exception())


def test_a_dividend_that_changes_after_its_check_cannot_end_the_process(server):
    dividend = np.zeros((1, 1 << 16), np.int64)
    region = server.region(dividend.nbytes)
    inputs = [region.input(server.grpc, "A", dividend), *server.grpc.tensors({"B": np.int64([-1])})]
    last = np.frombuffer(region.memory.buf, np.int64)[-1:]
    try:
        for _ in range(50):
            answer = server.grpc.submit("div64", inputs)
            while not answer.done():
                last ^= LOWEST
            assert not answer.exception() or "lowest integer" in str(answer.exception())
    finally:
        del last


def test_a_guarded_graph_keeps_its_external_data(start, repository):
    text = "(int64[n] X) => (int64[n] Y) { Y = Div(T, X) }"
    folder = write_model(repository, "m", b"", UNBATCHED)
    guarded = onnx.load_from_string(model(text, T=np.full(500, LOWEST)))
    onnx.save(guarded, folder / "1/model.onnx", save_as_external_data=True, location="weights")
    server = start()
    assert server.grpc.y("m", np.int64([2]))[-1] == LOWEST // 2
    with pytest.raises(InferenceServerException, match="lowest integer"):
        server.grpc.y("m", np.int64([-1]))


def test_rten_refuses_fatal_divisions_and_runs_a_deep_graph(start, repository, without_onnxruntime):
    for operator in ("Div", "Mod"):
        text = f"(int32[1] A, int32[1] B) => (int32[1] Y) {{ Y = {operator}(A, B) }}"
        write_model(repository, operator, text, UNBATCHED)
    text = """(int32[1] A, int32[1] B) => (int32[1] Y) <int64[1] one = {1}> {
        a = Squeeze(A) b = Squeeze(B) q = Div(a, b) Y = Reshape(q, one)
    }"""
    write_model(repository, "scalars", text, UNBATCHED)
    chain = " ".join(f"t{at + 1} = Neg(t{at})" for at in range(20_000))
    deep = graph(f"(float[1] t0) => (float[1] Y) {{ {chain} Y = Neg(t20000) }}")
    write_model(repository, "deep", deep, UNBATCHED)
    server = start(env=without_onnxruntime)
    for name in ("Div", "Mod", "scalars"):
        for a, b, message in [(-(2**31), -1, "32 bits"), (1, 0, "zero")]:
            with pytest.raises(InferenceServerException, match=message) as refusal:
                server.grpc.infer(name, {"A": np.int32([a]), "B": np.int32([b])})
            assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert server.grpc.infer("deep", {"t0": ones(1)}).as_numpy("Y") == -1
    assert "panicked" not in server.log()


def test_small_work_on_rten_does_not_wait_for_another_models(
    start, repository, without_onnxruntime
):
    steps = " ".join(f"t{at + 1} = MatMul(t{at}, t0)" for at in range(900))
    large = f"(float[2048, 2048] t0) => (float[2048, 2048] Y) {{ {steps} Y = Neg(t900) }}"
    write_model(repository, "large", large, UNBATCHED)
    write_model(repository, "small", "(float[1] X) => (float[1] Y) { Y = Neg(X) }", UNBATCHED)
    server = start("--threads=1", env=without_onnxruntime)
    busy = server.grpc.submit("large", {"t0": np.zeros((2048, 2048), np.float32)})
    eventually(lambda: server.resources()["megabytes"] > 64)
    before = server.cpu_ticks()
    eventually(lambda: server.cpu_ticks() > before + 20)
    assert server.grpc.y("small", ones(1), client_timeout=30) == -1
    assert not busy.done()
