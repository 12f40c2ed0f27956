"""Makes a client's JSON schema ready for llguidance. Whatever follows the result also follows the original."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
MAX_REFERENCE_LEVELS = 1500  # llguidance follows references by recursion, and a long chain overflows the stack
MAX_PATTERNS = 10_000  # characters; the memory that a pattern takes can grow with the square of its length


class SchemaError(ValueError):
    """A schema cannot be followed: it is wrong, unsupported or too complex."""


def prepared(schema: Schema, options: dict[str, Any]) -> str:
    """As JSON, with llguidance's `options` in place of any that the client gave."""
    _check_size(schema)
    schema = json.loads(json.dumps(schema))
    nodes = list(_subschemas(schema))
    for node in nodes:
        if node.get("format") not in FORMATS:  # only a note, by the standard
            node.pop("format", None)
        if "anyOf" not in node and _are_distinct_constants(node.get("oneOf")):
            node["anyOf"] = node.pop("oneOf")
    if not any(map(_merges, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node.setdefault("additionalProperties", False)  # or a small model invents keys without end
    return json.dumps(schema | {"x-guidance": options})


def _check_size(schema: Schema) -> None:
    levels, patterns = 0, set()
    for depth, node in _objects(schema):
        levels += depth * isinstance(node.get("$ref"), str)
        patterns |= {pattern} if isinstance(pattern := node.get("pattern"), str) else set()
        patterns |= set(named) if isinstance(named := node.get("patternProperties"), dict) else set()
    if levels > MAX_REFERENCE_LEVELS:
        raise SchemaError(f"the schema has too many references: their depths add up to over {MAX_REFERENCE_LEVELS:,}")
    if sum(map(len, patterns)) > MAX_PATTERNS:
        raise SchemaError(f"the schema's patterns are over the limit of {MAX_PATTERNS:,} characters")


def _are_distinct_constants(options: Any) -> bool:
    if not isinstance(options, list):
        return False
    values: list[Any] = [option.get("const", []) if isinstance(option, dict) else [] for option in options]
    return len({value for value in values if not isinstance(value, dict | list)}) == len(values)


def _merges(node: Schema) -> bool:
    """Then one part's list of keys is not the whole."""
    keys = node.keys()
    return bool(keys & {"allOf", "oneOf"} or (keys & {"anyOf", "$ref"} and keys & {"properties", "required"}))


def _lists_its_keys(node: Schema) -> bool:
    match node.get("properties"), node.get("required", []):
        case dict(listed), list(required) if not node.keys() & {"minProperties", "patternProperties"}:
            return all(isinstance(key, str) and key in listed for key in required)
    return False


def _objects(value: Any, depth: int = 1) -> Iterator[tuple[int, Schema]]:
    """All of them, since a reference may point anywhere."""
    if isinstance(value, dict):
        yield depth, value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item, depth + 1)


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _subschemas(schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _subschemas(list(named.values()))
