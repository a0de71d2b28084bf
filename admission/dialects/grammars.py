"""Every place in a body that constrains the output."""

from collections.abc import Iterator, Mapping
from typing import Any

from admission.bounds.request import Grammar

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


def read_grammars(sent: Mapping[str, Any]) -> Iterator[Grammar]:
    for key in sent.keys() & FORMATS:
        yield from _format(key, sent[key])
    for key in sent.keys() & OWN_KEYS:
        yield Grammar(key, OWN_KEYS[key], sent[key])
    if isinstance(structured := sent.get("structured_outputs"), dict):
        for key, kind in STRUCTURED.items():
            if structured.get(key) is not None:
                yield Grammar(f"structured_outputs.{key}", kind, structured[key])
    yield from _tools(sent.get("tools", ()), sent.get("tool_choice"))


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


def _tools(tools: Any, choice: Any) -> Iterator[Grammar]:
    """A tool's parameters are compiled only where the model must call it, or must call it right."""
    if choice == "none":
        return
    chosen = choice.get("function", choice) if isinstance(choice, dict) else None
    name = chosen.get("name") if isinstance(chosen, dict) else None
    every = choice == "required" or (isinstance(choice, dict) and name is None)
    for position, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or function.get("parameters") is None:
            continue
        if function.get("name") == name if name else every or function.get("strict"):
            yield Grammar(f"tools[{position}]", "schema", function["parameters"])
