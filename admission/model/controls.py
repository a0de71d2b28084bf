"""Keeping a control token that a caller typed, such as `<|im_end|>`, as plain text.

Before a chat is rendered, a secret mark goes inside each typed control token. Those
that are whole after rendering are the template's own. The text between them loses
its marks and is encoded literally.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

# Plain letters and digits, so that a template's `trim` and `tojson` leave it alone.
MARK = secrets.token_hex(6)
NEVER = "(?!)"


class ControlTokens:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = {token: id_ for token, id_ in ids.items() if len(token) > 1}
        self._whole = re.compile(f"({any_of(self._ids)})")
        openers = [f"{re.escape(first)}(?={any_of(rest)})" for first, rest in _branches(self._ids)]
        self._opener = re.compile("|".join(openers) or NEVER)

    def disarm(self, value: Any) -> Any:
        """A JSON value with every control token in its strings marked."""
        if isinstance(value, str):
            return self._opener.sub(lambda opener: opener[0] + MARK, value)
        if isinstance(value, list):
            return list(map(self.disarm, value))
        if isinstance(value, dict):
            return dict(zip(map(self.disarm, value), map(self.disarm, value.values()), strict=True))
        return value

    def any_disarmed(self, rendered: str) -> bool:
        return MARK in rendered

    def split(self, rendered: str) -> Iterator[str | int]:
        """The ids of the template's control tokens, and the caller's text between them."""
        for position, piece in enumerate(self._whole.split(rendered)):
            if position % 2:
                yield self._ids[piece]
            elif piece:
                yield piece.replace(MARK, "")


def _branches(words: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in groupby(sorted(filter(None, words)), key=lambda word: word[0]):
        yield first, [word[1:] for word in group]


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, shaped as a trie because models have thousands."""
    words = list(words)
    options = [re.escape(first) + any_of(rest) for first, rest in _branches(words)]
    if "" in words:
        options.append("")
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options) or NEVER})"
