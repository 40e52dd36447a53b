"""Seeded random JSON schemas, each of which some short document fits."""

import random

WORDS = ["a", "name", "größe", 'say "hi"', "🦀", "a/b", "line\nend", "\\"]
PATTERNS = ["^[A-Z]{2}-[0-9]{1,3}$", "^(ab|c){1,3}$", r"^\d\.\d$"]


def scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["null", "boolean"]},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 200)},
            {"type": "integer", "minimum": low, "maximum": low + 20, "multipleOf": 5},
            {"type": "number", "minimum": low, "exclusiveMaximum": low + 1.5},
            {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 8)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(["date", "ipv4"])},
            {"enum": rng.sample([*WORDS, 1, 2.5, None, [1], {"k": True}], 3)},
            {"const": rng.choice(WORDS)},
        ]
    )


def node(rng, depth, may_refer=True):
    def child():
        return node(rng, depth - 1, may_refer)

    kind = rng.choice(["object", "object", "array", "tuple", "anyOf", "ref"]) if depth else None
    if kind == "object":
        names = rng.sample(WORDS, rng.randint(0, 3))
        required = [name for name in names if rng.random() < 0.7]
        members = {"properties": {name: child() for name in names}, "required": required}
        return {"type": "object", **members, "additionalProperties": False}
    if kind == "array":
        return {"type": "array", "items": child(), "minItems": rng.randint(0, 2), "maxItems": 2}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [child(), child()], "items": False, "minItems": 1}
    if kind == "anyOf":
        return {"anyOf": [child(), child()]}
    return {"$ref": "#/$defs/shared"} if kind == "ref" and may_refer else scalar(rng)


def schema(seed):
    rng = random.Random(seed)
    return node(rng, rng.randint(1, 3)) | {"$defs": {"shared": node(rng, 1, False)}}
