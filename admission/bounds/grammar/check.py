"""The bounds `grammar` and `grammar_seconds`."""

import json
from collections.abc import Iterable
from typing import Any

from admission.bounds import json_text
from admission.bounds.findings import Checks, Reading, violation
from admission.bounds.grammar import regex, satisfy, schema
from admission.bounds.grammar.errors import Unusable
from admission.bounds.grammar.shape import Shape
from admission.bounds.limits import Limits
from admission.request import Grammar
from admission.v1 import verdict_pb2 as pb


def check_grammars(grammars: Iterable[Grammar], limits: Limits) -> Checks[None]:
    shape, fields = Shape(), []
    for grammar in grammars:
        fields.append(grammar.field)
        try:
            yield from _add(grammar, shape, limits)
        except Unusable as error:
            message = f"{grammar.field} {error}."
            yield violation(pb.REASON_INVALID_VALUE, pb.BOUND_GRAMMAR, grammar.field, message)
    if fields:
        seconds, largest = shape.seconds()
        says = (
            "{field} would take about {observed} seconds to compile, but at most {limit} are "
            f"allowed. Most of that is for its {largest}."
        )
        field = fields[0] if len(fields) == 1 else fields[-1].partition("[")[0]
        yield Reading(pb.BOUND_GRAMMAR_SECONDS, field, round(seconds, 2), says)


def _add(grammar: Grammar, shape: Shape, limits: Limits) -> Checks[None]:
    value: Any = grammar.value
    if grammar.kind in ("schema", "tags") and isinstance(value, str):
        if not (yield from json_text.check_structure(grammar.field, value.encode(), limits)):
            return
        try:
            value = json.loads(value)
        except ValueError as error:
            raise Unusable("is not JSON") from error
    match grammar.kind, value:
        case "schema", dict() | bool():
            schema.add(value, shape)
            satisfy.check(value)
        case "tags", dict():
            schema.add_tags(value, shape)
        case "regex", str():
            regex.check(value)
            shape.add_pattern(value)
        case "choice", list() if value:
            shape.add_values(value)
        case "rules", str():
            shape.add_rules(value)
        case kind, _:
            wanted = {"regex": "a string", "rules": "a string", "choice": "a list with an entry"}
            raise Unusable(f"must be {wanted.get(kind, 'an object')}")
