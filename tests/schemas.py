"""Random JSON schemas, of every kind of keyword that grammars enforce, whose values are all short."""

from random import Random

_NAMES = ["id", "name", "a b", 'say "hi"', "größe", "x/y", "<|im_end|>", "items", "0", ""]
_PATTERNS = ["^[a-c]{2,4}$", r"^\d{3}-\d{2}$", "^(yes|no)!?$", "^[α-ω]{1,3}$", r"^a\.b$"]  # noqa: RUF001
_CONSTANTS = [None, True, 7, -1.5, "x", "two\nlines", "日本", [1, "a"], {"k": [None]}]


def random_schema(seed: int) -> dict:
    rng = Random(seed)
    return {"$defs": {"leaf": _leaf(rng)}} | _schema(rng, depth=2)


def _schema(rng: Random, depth: int) -> dict:
    if depth == 0:
        return rng.choice([_leaf(rng), _leaf(rng), {"$ref": "#/$defs/leaf"}])
    inner = [_schema(rng, rng.randrange(depth)) for _ in range(3)]
    names, least = rng.sample(_NAMES, 3), rng.randrange(3)
    closed = {"type": "object", "properties": dict(zip(names, inner, strict=True)), "additionalProperties": False}
    tagged = [
        {"type": "object", "properties": {"kind": {"const": name}, "of": each}}
        for name, each in zip(names, inner, strict=True)
    ]
    return rng.choice(
        [
            closed | {"required": names},
            closed | {"required": names[:least]},
            {"type": "array", "items": inner[0], "minItems": least, "maxItems": least + 2},
            {"type": "array", "prefixItems": inner, "items": False, "minItems": least},
            {"anyOf": inner},
            {"oneOf": [each | {"required": ["kind"], "additionalProperties": False} for each in tagged]},
            {"allOf": [closed, {"required": names[1:]}]},
        ]
    )


def _leaf(rng: Random) -> dict:
    low = rng.randrange(-200, 200)
    return rng.choice(
        [
            {"type": "integer", "minimum": low, "maximum": low + rng.randrange(500)},
            {"type": "integer", "exclusiveMinimum": low, "exclusiveMaximum": low + 30, "multipleOf": 7},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2, "multipleOf": 0.25},
            {"type": "string", "minLength": (least := rng.randrange(4)), "maxLength": least + rng.randrange(6)},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": rng.choice(["ipv4", "uuid"])},
            {"type": ["boolean", "null"]},
            {"enum": rng.sample(_CONSTANTS, 3)},
            {"const": rng.choice(_CONSTANTS)},
        ]
    )
