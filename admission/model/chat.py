"""A model's chat template, rendered in Jinja's sandbox with the helpers that templates expect."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from admission.checkpoint import read_json
from admission.errors import SetupError


class RenderError(Exception):
    """The template rejects a chat. The message never holds the caller's text."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": _now, "tools": None}
        self._source = source
        self._template = sandbox.from_string(source, globals={**helpers, **special_tokens})

    def render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can fail in any way.
            # Only words that stand in the template are sure not to be the caller's.
            said = str(error)
            own_words = said and said in self._source
            raise RenderError(said[:120] if own_words else type(error).__name__) from error


def load_template(folder: Path) -> ChatTemplate | None:
    config = (
        read_json(folder / "special_tokens_map.json")
        | read_json(folder / "chat_template.json")
        | read_json(folder / "tokenizer_config.json")
    )
    file = folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8-sig") if file.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not source:
        return None
    special_tokens = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in config.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    try:
        return ChatTemplate(source, special_tokens)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"line {error.lineno} of its chat template: {error.message}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
