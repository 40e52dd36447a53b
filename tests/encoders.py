"""Small encoders for the tests, with seeded weights and sentence-transformers' files."""

import json

import numpy as np
from llms import BOS, EOS, byte_tokenizer
from safetensors.numpy import save_file
from tokenizers import processors

HIDDEN, WIDE, HEADS, LAYERS, CONTEXT = 40, 72, 2, 2, 200
TEXTS = ["", "a", "Größe 🦀 and <eot> padding", "The harbour's ferries run at 06:45. " * 5]
QUERY = "When do the ferries run? " * 3

# Each is a model_type, how its config differs, and its modules. With none, it is a cross-encoder.
ENCODERS = {
    "bert": ("bert", {}, [["cls"], "Dense", "Normalize"]),
    "bert-relu": ("bert", {"hidden_act": "relu"}, [["max", "mean_sqrt_len_tokens"]]),
    "roberta": ("roberta", {"hidden_act": "gelu_new"}, [["weightedmean", "lasttoken"]]),
    "mpnet": ("mpnet", {"pad_token_id": 1}, [["mean"], "Normalize"]),
    "bert-cross": ("bert", {"architectures": ["BertForSequenceClassification"]}, []),
    "xlm-cross": (
        "xlm-roberta",
        {
            "architectures": ["XLMRobertaForSequenceClassification"],
            "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"},
        },
        [],
    ),
}
REAL = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm-cross": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def seeded(config, is_cross):
    rng, kind, weights = np.random.RandomState(3), config["model_type"], {}
    prefix = {"bert": "bert.", "xlm-roberta": "roberta."}[kind] if is_cross else ""

    def dense(name, outputs, inputs):
        weights[f"{name}.weight"] = rng.normal(0, 1.5 / inputs**0.5, (outputs, inputs))
        weights[f"{name}.bias"] = rng.normal(0, 0.2, outputs)

    def norm(name):
        weights[f"{name}.LayerNorm.weight"] = rng.normal(1, 0.2, HIDDEN)
        weights[f"{name}.LayerNorm.bias"] = rng.normal(0, 0.2, HIDDEN)

    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"]}
    tables |= {} if kind == "mpnet" else {"token_type": config["type_vocab_size"]}
    for name, rows in tables.items():
        weights[f"{prefix}embeddings.{name}_embeddings.weight"] = rng.normal(0, 1, (rows, HIDDEN))
    norm(f"{prefix}embeddings")
    projections = ["self.query", "self.key", "self.value", "output.dense"]
    if kind == "mpnet":
        projections = [f"attn.{letter}" for letter in "qkvo"]
        weights["encoder.relative_attention_bias.weight"] = rng.normal(0, 1, (32, HEADS))
    for at in (f"{prefix}encoder.layer.{number}" for number in range(LAYERS)):
        for name in projections:
            dense(f"{at}.attention.{name}", HIDDEN, HIDDEN)
        norm(f"{at}.attention" if kind == "mpnet" else f"{at}.attention.output")
        dense(f"{at}.intermediate.dense", WIDE, HIDDEN)
        dense(f"{at}.output.dense", HIDDEN, WIDE)
        norm(f"{at}.output")
    is_roberta_head = is_cross and kind != "bert"
    dense("classifier.dense" if is_roberta_head else f"{prefix}pooler.dense", HIDDEN, HIDDEN)
    if is_cross:
        dense("classifier.out_proj" if is_roberta_head else "classifier", 1, HIDDEN)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def write_encoder(folder, name, **changes):
    kind, own, modules = ENCODERS[name]
    config = {"model_type": kind, "vocab_size": 270, "hidden_size": HIDDEN, "pad_token_id": 258}
    config |= {"intermediate_size": WIDE, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
    config |= {"max_position_embeddings": 512, "type_vocab_size": 2 if kind == "bert" else 1}
    config |= {"layer_norm_eps": 1e-5, "id2label": {"0": "match"}} | own
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    files = {
        "config.json": config | changes,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": "<eot>",
            "model_max_length": CONTEXT,
            "model_input_names": names,
        },
    }
    listed = [("Transformer", "")]
    for at, module in enumerate(modules, 1):
        listed.append(("Pooling" if at == 1 else module, f"{at}_module"))
        (folder / f"{at}_module").mkdir(parents=True)
        if at == 1:
            files["1_module/config.json"] = {"embedding_dimension": HIDDEN, "pooling_mode": module}
        elif module == "Dense":
            files[f"{at}_module/config.json"] = {"in_features": HIDDEN, "out_features": 24}
            weight = np.random.RandomState(4).normal(0, 0.2, (24, HIDDEN)).astype(np.float32)
            weights = {"linear.weight": weight, "linear.bias": weight[:, 0].copy()}
            save_file(weights, folder / f"{at}_module/model.safetensors")
    if modules:
        files["modules.json"] = [
            {"name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (kind, path) in enumerate(listed)
        ]
        files["sentence_bert_config.json"] = {"max_seq_length": CONTEXT}
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (folder / path).write_text(json.dumps(content))
    save_file(seeded(config, not modules), folder / "model.safetensors")
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
