"""Which HTTP paths carry a body that we check."""

import posixpath
import re
from typing import Literal
from urllib.parse import unquote

Endpoint = Literal["chat", "completions"]


def endpoint_of(path: str) -> Endpoint | None:
    """Errs towards checking: any spelling that some server might route there counts."""
    plain = unquote(unquote(re.split("[?#]", path, maxsplit=1)[0]))
    plain = re.sub(r"[?#].*|;[^/]*|[\x00-\x20]", "", plain.replace("\\", "/"), flags=re.DOTALL)
    plain = posixpath.normpath("/" + plain).lower()
    if plain.endswith("/chat/completions"):
        return "chat"
    return "completions" if plain.endswith("/completions") else None
