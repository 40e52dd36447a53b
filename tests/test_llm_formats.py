"""Quantised formats against the gguf package's dequantisation, split GGUF files, and memory."""

import functools
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
from limits import status_kilobytes
from llms import SMALL, prompt_logprobs, seeded, write_folder, write_gguf

Type = gguf.GGMLQuantizationType
CODEBOOKS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
TYPES = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", *CODEBOOKS]
LLAMA = SMALL | {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4}
LLAMA |= {"head_dim": 64}
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 768}
# The rows hold an odd number of blocks of 32.
ODD = LLAMA | {"hidden_size": 96, "intermediate_size": 288}
# The sizes are no multiples of a block of 128, or even of 32.
RAGGED = LLAMA | {"hidden_size": 200, "intermediate_size": 300}
TABLE, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"
FP4_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def set_scales(name, blocks, scales):
    """Writes each block's F16 scale where its type keeps it."""

    def halves(values):
        return values.astype(np.float16).reshape(-1, 1).view(np.uint8)

    if name == "IQ1_M":
        nibbles = halves(scales).view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    elif name == "Q2_K":
        # This minimum centres the weights on zero.
        blocks[:, 80:] = np.hstack([halves(scales), halves(1.5 * scales)])
    else:
        blocks[:, slice(108, 110) if name == "Q3_K" else slice(0, 2)] = halves(scales)


def stored(name, weight, rng):
    """Where the gguf package cannot quantise, gives random blocks with the spread of `weight`."""
    kind = Type[name]
    if name == "MXFP4":
        return kind, gguf.quantize(weight, kind)
    size, byte_size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.randint(0, 256, (weight.size // size, byte_size), np.uint8)
    set_scales(name, blocks, np.ones(len(blocks)))
    scale = weight.std() / gguf.dequantize(blocks, kind).std()
    signs = rng.choice([-1, 1], len(blocks))
    set_scales(name, blocks, scale * signs * rng.uniform(0.7, 1.3, len(blocks)))
    return kind, blocks.reshape(len(weight), -1)


def matrices(weights):
    return {key: weight for key, weight in weights.items() if weight.ndim == 2}


def load_errors(start):
    index = start("--exit-on-error=false").http.get_model_repository_index()
    return {entry["name"]: entry.get("reason", "") for entry in index}


@pytest.mark.parametrize("name", [*TYPES, "mixed", "IQ4_NL-odd", "MXFP4-odd"])
def test_a_gguf_type_is_read_as_the_gguf_package_reads_it(start, tmp_path, name):
    name, _, is_odd = name.partition("-")
    config = ODD if is_odd else WIDE
    rng, weights = np.random.RandomState(2), seeded(config)
    packed = {
        key: stored(TYPES[at] if name == "mixed" else name, weight, rng)
        for at, (key, weight) in enumerate(matrices(weights).items())
    }
    floats = weights | {key: gguf.dequantize(data, kind) for key, (kind, data) in packed.items()}
    models = {"floats": floats, "table": floats | {TABLE: packed[TABLE]}, "all": floats | packed}
    files = [write_gguf(tmp_path / f"{key}.gguf", config, value) for key, value in models.items()]
    server = start(*files, repository=None)
    expected = prompt_logprobs(server, "floats")
    # An embedding is only dequantised, so it must be exact. A product quantises its input too.
    np.testing.assert_array_equal(prompt_logprobs(server, "table"), expected)
    assert abs(prompt_logprobs(server, "all") - expected).mean() < 0.03 * expected.std()


def test_mxfp4_in_safetensors_gives_the_bits_of_the_same_weights_in_gguf(start, tmp_path):
    rng, weights = np.random.RandomState(3), seeded(ODD)
    published = {key: weight for key, weight in weights.items() if weight.ndim == 1}
    packed = {}
    for key, weight in matrices(weights).items():
        shape = (len(weight), weight.shape[1] // 32)
        blocks = rng.randint(0, 256, (*shape, 16), np.uint8)
        scales = rng.randint(120, 124, shape, np.uint8)
        published |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        values = FP4_VALUES[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*shape, 32)
        values = np.ldexp(values, scales[..., None].astype(int) - 127).reshape(weight.shape)
        packed[key] = Type.MXFP4, gguf.quantize(values, Type.MXFP4)
        np.testing.assert_array_equal(gguf.dequantize(packed[key][1], Type.MXFP4), values)
    config = ODD | {"quantization_config": {"quant_method": "mxfp4"}}
    folder = write_folder(tmp_path / "folder", config, published, shards=2)
    # This architecture's query and key rows have the same order in both kinds of file.
    file = write_gguf(tmp_path / "file.gguf", ODD | {"model_type": "qwen2"}, weights | packed)
    server = start(folder, file, repository=None)
    assert "llama MXFP4" in server.log()
    ours, expected = (prompt_logprobs(server, name) for name in ("folder", "file.gguf"))
    np.testing.assert_array_equal(ours, expected)


def to_fp8(weight, block_size):
    """Returns the 8-bit floats, their grid of scales, and the weights that those stand for."""
    height, width = block_size
    starts = [np.arange(0, size, step) for size, step in zip(weight.shape, block_size, strict=True)]
    largest = np.maximum.reduceat(np.maximum.reduceat(abs(weight), starts[0]), starts[1], axis=1)
    scales = (largest / 400).astype(ml_dtypes.bfloat16).astype(np.float32)
    spread = scales[np.arange(len(weight)) // height][:, np.arange(weight.shape[1]) // width]
    floats = (weight / spread).astype(ml_dtypes.float8_e4m3fn)
    return floats, scales, floats.astype(np.float32) * spread


WHOLE = 10_000
# Each has the size of a block, the config's settings, and what to store beside a weight.
FP8_LAYOUTS = {
    "blocks": (
        (128, 128),
        {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        lambda grid: {"weight_scale_inv": grid},
    ),
    "narrow-blocks": (
        (48, 16),
        {"weight_block_size": [48, 16]},
        lambda grid: {"weight_scale_inv": grid},
    ),
    "tensor": (
        (WHOLE, WHOLE),
        {"activation_scheme": "static", "weight_block_size": None},
        lambda grid: {
            "weight_scale_inv": grid.reshape(()).astype(ml_dtypes.bfloat16),
            "activation_scale": np.ones((), np.float32),
        },
    ),
    "rows": ((1, WHOLE), {}, lambda grid: {"weight_scale": grid}),
}


@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_fp8_gives_the_bits_of_its_dequantised_weights(start, tmp_path, layout):
    block_size, settings, beside = FP8_LAYOUTS[layout]
    floats = seeded(RAGGED)
    published = dict(floats)
    for key, weight in matrices(floats).items():
        # One projection stays as it is, in a product with two that are quantised.
        if "k_proj" not in key:
            published[key], grid, floats[key] = to_fp8(weight, block_size)
            published |= {key.removesuffix("weight") + end: x for end, x in beside(grid).items()}
    config = RAGGED | {"quantization_config": {"quant_method": "fp8"} | settings}
    folders = [
        write_folder(tmp_path / "fp8", config, published, shards=2),
        write_folder(tmp_path / "floats", RAGGED, floats),
    ]
    for flags in [[], ["--quantize=q4_0"]]:
        server = start(*folders, *flags, repository=None)
        ours, expected = (prompt_logprobs(server, name) for name in ("fp8", "floats"))
        np.testing.assert_array_equal(ours, expected)


def test_other_formats_and_unfit_scales_are_refused_by_name(start, repository):
    weights = seeded(WIDE)
    floats, grid, _ = to_fp8(weights[UP], (128, 128))
    scale = f"{UP}_scale_inv"
    fp8, mxfp4 = {"quant_method": "fp8"}, {"quant_method": "mxfp4"}
    blocks = {UP: None, f"{UP}_blocks": np.zeros((768, 8, 16), np.uint8)}
    folders = {
        "'gptq'": ({"quant_method": "gptq"}, {}),
        "'compressed-tensors'": ({"quant_method": "compressed-tensors"}, {}),
        "must be e4m3": (fp8 | {"fmt": "e5m2"}, {}),
        "'weight_block_size' of [0, 128]": (fp8 | {"weight_block_size": [0, 128]}, {}),
        "is 'F8_E4M3'": (None, {UP: floats, scale: grid}),
        "is 'F8_E5M2'": (fp8, {UP: floats.astype(ml_dtypes.float8_e5m2), scale: grid}),
        f"lack the scales '{scale}'": (fp8, {UP: floats}),
        "scales are 'F32' of shape [5, 2]": (fp8, {UP: floats, scale: grid[:5]}),
        "scales are 'I32'": (fp8, {UP: floats, scale: grid.astype(np.int32)}),
        f"hold '{scale}'": (fp8, {scale: grid}),
        f"lack the scales '{UP}_scales'": (mxfp4, blocks),
        "of shape [768, 7]": (mxfp4, blocks | {f"{UP}_scales": np.zeros((768, 7), np.uint8)}),
    }
    for number, (settings, changes) in enumerate(folders.values()):
        own = {key: value for key, value in (weights | changes).items() if value is not None}
        write_folder(repository / f"m{number}/1", WIDE | {"quantization_config": settings}, own)
    lacking = [Type.TQ1_0, Type.TQ2_0, Type.NVFP4, Type.Q1_0, Type.Q8_K]
    for kind in lacking:
        size, byte_size = gguf.GGML_QUANT_SIZES[kind]
        data = np.zeros((768, 256 // size * byte_size), np.uint8)
        (repository / kind.name / "1").mkdir(parents=True)
        write_gguf(repository / kind.name / "1/m.gguf", WIDE, weights | {UP: (kind, data)})
    errors = load_errors(start)
    for number, words in enumerate(folders):
        assert words in errors[f"m{number}"]
    for kind in lacking:
        assert f"is {kind.name}; the types that work are F32" in errors[kind.name]


@pytest.fixture
def write_parts(monkeypatch):
    """Writes a model as the gguf package splits it, and returns the paths of the parts."""

    def write(folder, config, **options):
        folder.mkdir(parents=True)
        with monkeypatch.context() as patch:
            patch.setattr(gguf, "GGUFWriter", functools.partial(gguf.GGUFWriter, **options))
            write_gguf(folder / "m.gguf", config, seeded(config))
        return sorted(folder.iterdir())

    return write


def test_a_file_in_parts_is_the_same_model(start, tmp_path, write_parts):
    (whole,) = write_parts(tmp_path / "whole", ODD)
    parts = write_parts(tmp_path / "parts", ODD, split_max_tensors=5)
    # The first of these parts has only the metadata.
    bare = write_parts(tmp_path / "bare", ODD, split_max_tensors=5, small_first_shard=True)
    assert (len(parts), len(bare)) == (3, 4)
    server = start(f"whole={whole}", f"parts={parts[0]}", f"bare={bare[0]}", repository=None)
    for name in ("parts", "bare"):
        assert (prompt_logprobs(server, name) == prompt_logprobs(server, "whole")).all()


def test_a_missing_or_foreign_part_is_named(start, tmp_path, write_parts):
    names = ["missing", "foreign", "swapped", "cut", "renamed", "later"]
    parts = {name: write_parts(tmp_path / name, ODD, split_max_tensors=5) for name in names}
    deeper = write_parts(tmp_path / "deeper", ODD | {"num_hidden_layers": 2}, split_max_tensors=7)
    parts["missing"][2].unlink()
    shutil.copy(deeper[1], parts["foreign"][1])
    shutil.copy(parts["swapped"][2], parts["swapped"][1])
    parts["cut"][1].write_bytes(parts["cut"][1].read_bytes()[:-100])
    paths = {name: own[0] for name, own in parts.items()}
    paths["renamed"] = paths["renamed"].rename(tmp_path / "renamed/m.gguf")
    paths["later"] = parts["later"][1]
    sources = [f"{name}={path}" for name, path in paths.items()]
    errors = load_errors(functools.partial(start, *sources, repository=None))
    assert "m-00003-of-00003.gguf: part 3 of 3 is missing" in errors["missing"]
    assert "m-00002-of-00003.gguf: it is not part 2 of 3 of the same model" in errors["foreign"]
    assert "m-00002-of-00003.gguf: it is not part 2 of 3 of the same model" in errors["swapped"]
    assert "m-00002-of-00003.gguf: it is cut off" in errors["cut"]
    assert "its name, which ends in -00001-of-00003.gguf" in errors["renamed"]
    assert "it is part 2 of 3; give the first part" in errors["later"]


def write_large(folder, name, layers):
    """Writes a model whose feed-forward weights are zeros in one format, and returns its path."""
    small = LLAMA | {"hidden_size": 1024, "intermediate_size": 32, "head_dim": 8}
    small |= {"num_hidden_layers": layers}
    wide = 16384 if name == "IQ1_S" else 4096
    config, weights = small | {"intermediate_size": wide}, seeded(small)
    for key in [key for key in weights if ".mlp." in key]:
        rows, columns = (1024, wide) if "down" in key else (wide, 1024)
        if name == "FP8":
            weights[key] = np.zeros((rows, columns), ml_dtypes.float8_e4m3fn)
            weights[f"{key}_scale_inv"] = np.ones((rows // 128, columns // 128), np.float32)
        else:
            size, byte_size = gguf.GGML_QUANT_SIZES[Type[name]]
            weights[key] = Type[name], np.zeros((rows, columns // size * byte_size), np.uint8)
    if name == "FP8":
        config |= {"quantization_config": {"quant_method": "fp8"}}
        return write_folder(folder, config, weights)
    folder.mkdir()
    return write_gguf(folder / "m.gguf", config, weights)


@pytest.mark.parametrize("name", ["IQ1_S", "Q3_K", "MXFP4", "FP8"])
def test_loading_takes_little_more_memory_than_the_file_has(start, tmp_path, name):
    """Two sizes of model are compared, so that the server's own memory cancels out."""
    peaks, sizes = [], []
    for layers in (2, 14):
        folder = tmp_path / f"layers-{layers}"
        server = start(write_large(folder, name, layers), repository=None)
        peaks.append(status_kilobytes(server.process.pid, "VmHWM") << 10)
        sizes.append(sum(file.stat().st_size for file in folder.iterdir()))
        shutil.rmtree(folder)
    assert 0.8 < (peaks[1] - peaks[0]) / (sizes[1] - sizes[0]) < 1.2
