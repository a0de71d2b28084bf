"""A walk over a JSON Schema that visits each part once, however often it is referred to."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from admission.bounds.grammar.shape import Shape

Schema = dict[str, Any]

# Keywords whose value is a schema, a list of them, or a mapping to them.
ONE = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
MANY = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
NAMED = ("properties", "patternProperties")


def add(root: Any, shape: Shape) -> None:
    features = shape.features
    for node in reachable(root):
        features["subschemas"] += 1
        shape.add_lengths(node.get("minLength"), node.get("maxLength"))
        for pattern in (node.get("pattern"), *mapping(node, "patternProperties")):
            if isinstance(pattern, str):
                shape.add_pattern(pattern)
        if isinstance(format_ := node.get("format"), str):
            shape.add_once("string formats", format_, 1)
        shape.add_values(listed(node, "enum") or ([node["const"]] if "const" in node else ()))
        properties = mapping(node, "properties")
        features["text"] += sum(map(len, properties))
        features["optional properties"] += len(properties.keys() - required(node)) ** 3


def add_tags(tags: Any, shape: Shape) -> None:
    """A structural tag holds schemas, patterns and rules at any depth."""
    waiting = [tags]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            shape.features["subschemas"] += 1
            for key, value in node.items():
                if key in ("schema", "json_schema"):
                    add(value, shape)
                elif key in ("pattern", "grammar") and isinstance(value, str):
                    shape.add_rules(value)
                else:
                    waiting.append(value)
        elif isinstance(node, str):
            shape.add_values([node])


def reachable(root: Any) -> Iterator[Schema]:
    """Definitions that nothing refers to are never compiled, and are left out."""
    waiting, seen = [root], set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for key, value in node.items():
            if key == "$ref":
                waiting.append(resolve(value, root))
            elif key in MANY and isinstance(value, list):
                waiting += value
            elif key in NAMED and isinstance(value, dict):
                waiting += value.values()
            elif key in ONE:
                waiting.append(value)


def resolve(reference: Any, root: Any) -> Any:
    """None for a reference that is no pointer into this schema. Nothing is fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in filter(None, unquote(reference).split("/")[1:]):
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and step.isdecimal() and len(step) < 9:
            node = node[int(step)] if int(step) < len(node) else None
        else:
            return None
    return node


def mapping(node: Schema, key: str) -> Schema:
    return value if isinstance(value := node.get(key), dict) else {}


def listed(node: Schema, key: str) -> list[Any]:
    return value if isinstance(value := node.get(key), list) else []


def required(node: Schema) -> set[str]:
    return {name for name in listed(node, "required") if isinstance(name, str)}
