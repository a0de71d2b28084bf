"""Whether any JSON value can match a schema. It says no only where that is certain.

Each part of a schema has needs: for each of them, one of some other parts must be satisfiable.
Parts without needs are satisfiable, and that spreads upwards, once along each link. What it
never reaches, such as a tree whose every node requires a child, has no finite value.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from admission.bounds.grammar.errors import Unusable
from admission.bounds.grammar.schema import Schema, listed, mapping, reachable, required, resolve

RANGES = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    **dict.fromkeys(("integer", "number"), ("minimum", "maximum")),
}


def check(root: Any) -> None:
    nodes = list(reachable(root))
    _check_references(nodes, root)
    unmet: dict[int, set[int]] = {id(node): set() for node in nodes}
    needed_by = defaultdict(list)
    for node in nodes:
        for number, options in enumerate(_needs(node, root)):
            # `true`, and anything that we can't read as a schema, may match.
            if all(option is False or id(option) in unmet for option in options):
                unmet[id(node)].add(number)
                for option in options:
                    needed_by[id(option)].append((id(node), number))
    satisfied = [key for key, needs in unmet.items() if not needs]
    while satisfied:
        for parent, number in needed_by.pop(satisfied.pop(), ()):
            if number in unmet[parent]:
                unmet[parent].remove(number)
                satisfied += [] if unmet[parent] else [parent]
    if root is False or unmet.get(id(root)):
        raise Unusable(
            "matches no value. Something that it requires has an empty enum, a minimum above "
            "its maximum, or itself as a required part"
        )


def _needs(node: Schema, root: Any) -> Iterator[list[Any]]:
    if "$ref" in node:
        # Older drafts ignore whatever stands beside a reference.
        yield [resolve(node["$ref"], root)]
        return
    kind = node.get("type")
    ends = RANGES.get(kind) if isinstance(kind, str) else None
    least, most = (
        (_number(node, ends[0], -math.inf), _number(node, ends[1], math.inf)) if ends else (0, 0)
    )
    if node.get("enum") == [] or least > most:
        yield []
    yield from (options for key in ("anyOf", "oneOf") if (options := listed(node, key)))
    yield from ([part] for part in listed(node, "allOf"))
    if kind == "object":
        yield from ([mapping(node, "properties").get(name)] for name in required(node))
    if kind == "array" and least > 0 and "prefixItems" not in node:
        yield [node.get("items")]


def _number(node: Schema, key: str, unset: float) -> float:
    return value if isinstance(value := node.get(key), int | float) else unset


def _check_references(nodes: list[Schema], root: Any) -> None:
    """A ring of bare references hangs or crashes compilers, even where it is optional."""
    first_walk: dict[int, int] = {}
    for walk, node in enumerate(nodes):
        while isinstance(node, dict) and "$ref" in node and id(node) not in first_walk:
            first_walk[id(node)] = walk
            node = resolve(node["$ref"], root)
        if first_walk.get(id(node)) == walk:
            raise Unusable("has a $ref that leads only back to itself")
