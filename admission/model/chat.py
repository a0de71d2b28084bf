"""A model's chat template, rendered in Jinja's sandbox with the helpers that templates expect."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from admission.model.checkpoint import read_json
from admission.process.errors import SetupError

# Shows where the last message ends, so that the prompt can stop there and the model go on.
END_MARK = "END_OF_THE_LAST_MESSAGE"


class RenderError(Exception):
    """The template rejects a chat. The message never holds the caller's text."""


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], for_tools: str | None = None
    ) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": _now, **special_tokens}
        self._source = source
        self._usual = sandbox.from_string(source)
        self._for_tools = sandbox.from_string(for_tools) if for_tools else self._usual
        self.knows_developer = '"developer"' in source or "'developer'" in source
        # Whether a message's content goes in as a list of parts, or as their joined text.
        self.takes_parts = self._reads_parts()

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any] = {}) -> str:
        template = self._for_tools if variables.get("tools") else self._usual
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
        try:
            if not variables.get("continue_final_message"):
                return _valid(template.render(given, messages=messages))
            text = template.render(given, messages=[*messages[:-1], _with_end_mark(messages[-1])])
            return _valid(text[: text.rindex(END_MARK)])
        except Exception as error:  # A template is a program, and can fail in any way.
            # Only words that stand in the template are sure not to be the caller's.
            said = str(error)
            own_words = said and said in self._source
            raise RenderError(said[:120] if own_words else type(error).__name__) from error

    def _reads_parts(self) -> bool:
        parts = [{"type": "text", "text": text} for text in ("first part", "second part")]
        try:
            text = self.render([{"role": "user", "content": parts}])
        except RenderError:
            return False
        return "second part" in text and not re.search("""['"]type['"]""", text)


def _with_end_mark(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + END_MARK}
    last = content[-1] | {"text": content[-1]["text"] + END_MARK}
    return message | {"content": [*content[:-1], last]}


def _valid(text: str) -> str:
    """Raises for half of a surrogate pair, which JSON within a call's arguments can hold."""
    return text if text.isascii() else text.encode().decode()


def load_template(folder: Path) -> ChatTemplate | None:
    config = _tokenizer_config(folder)
    file = folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8-sig") if file.is_file() else config.get("chat_template")
    named = (
        {entry["name"]: entry["template"] for entry in source} if isinstance(source, list) else {}
    )
    source = named.get("default") if named else source
    if not source:
        return None
    try:
        return ChatTemplate(source, special_tokens(folder), named.get("tool_use"))
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"line {error.lineno} of its chat template: {error.message}") from error


def special_tokens(folder: Path) -> dict[str, str]:
    return {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in _tokenizer_config(folder).items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    return (
        read_json(folder / "special_tokens_map.json")
        | read_json(folder / "chat_template.json")
        | read_json(folder / "tokenizer_config.json")
    )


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
