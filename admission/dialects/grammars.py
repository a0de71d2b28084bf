"""Every place in a body that constrains the output."""

from collections.abc import Iterator, Mapping
from typing import Any

from admission.request import Grammar

FORMATS = ("response_format", "text.format", "output_config.format", "output_format")
# The keys of vLLM's structured_outputs, and the kind of grammar that each holds.
STRUCTURED = {
    **{"json": "schema", "regex": "regex", "choice": "choice", "grammar": "rules"},
    **{"structural_tag": "tags", "whitespace_pattern": "regex"},
}
# vLLM's older keys, then SGLang's and llama.cpp's.
OWN_KEYS = {
    **{f"guided_{key}": STRUCTURED[key] for key in ("json", "regex", "choice", "grammar")},
    **{"regex": "regex", "ebnf": "rules", "grammar": "rules", "json_schema": "schema"},
}


def read_grammars(sent: Mapping[str, Any], tools: Mapping[str, Any]) -> Iterator[Grammar]:
    """`tools` has each list of tools under its field."""
    for key in sent.keys() & FORMATS:
        yield from _format(key, sent[key])
    for key in sent.keys() & OWN_KEYS:
        yield Grammar(key, OWN_KEYS[key], sent[key])
    if isinstance(structured := sent.get("structured_outputs"), dict):
        for key, kind in STRUCTURED.items():
            if structured.get(key) is not None:
                yield Grammar(f"structured_outputs.{key}", kind, structured[key])
    for field, listed in tools.items():
        yield from _tools(field, listed, sent.get("tool_choice"))


def _format(field: str, shape: Any) -> Iterator[Grammar]:
    if not isinstance(shape, dict):
        return
    if shape.get("type") == "structural_tag":
        yield Grammar(field, "tags", shape)
    if shape.get("schema") is not None:
        yield Grammar(f"{field}.schema", "schema", shape["schema"])
    if isinstance(named := shape.get("json_schema"), dict):
        # vLLM takes the schema under either key.
        for key in (key for key in ("schema", "json_schema") if named.get(key) is not None):
            yield Grammar(f"{field}.json_schema.{key}", "schema", named[key])
    elif named is not None:
        yield Grammar(f"{field}.json_schema", "schema", named)


def _tools(field: str, tools: Any, choice: Any) -> Iterator[Grammar]:
    """A tool's parameters are compiled only where the model must call it, or must call it right."""
    if choice == "none":
        return
    names, every = [], choice == "required"
    if isinstance(choice, dict):
        # Chat has the name inside `function`, and the other APIs beside the type.
        named = (each for each in (choice, choice.get("function")) if isinstance(each, dict))
        names = [f"__{each['name']}" for each in named if "name" in each]
        every = not names or choice.get("type", "function") not in ("function", "tool", "custom")
    for position, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or function.get("parameters") is None:
            continue
        # A choice may leave out the `namespace__` that a tool's name begins with.
        if every or function.get("strict") or f"__{function.get('name')}".endswith(tuple(names)):
            yield Grammar(f"{field}[{position}]", "schema", function["parameters"])
