"""OpenAI's batch files: requests in, and results out, one JSON object to a line."""

import fcntl
import json
import os
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from admission.process.errors import SetupError
from admission.request import FLEX

ID_PREFIX = "batch_req_"


class Line(NamedTuple):
    # It follows from the custom_id, so that a file that is edited between runs is still known.
    id: str
    number: int
    custom_id: Any = None
    url: str = ""
    body: bytes = b""
    model: str = ""
    # Why it can't be sent.
    problem: str = ""


def lines_of(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, numbered and in UTF-8. A wrong byte spoils only its line."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            # Files that were joined keep their byte order marks.
            if text := line.encode(errors="surrogateescape").removeprefix(BOM_UTF8).strip():
                yield number, text


def read_requests(path: Path) -> Iterator[Line]:
    seen: Counter[bytes] = Counter()
    for number, text in lines_of(path):
        line = _read(number, text)
        name = text if line.custom_id is None else json.dumps(line.custom_id).encode()
        seen[digest := blake2b(name, digest_size=12).digest()] += 1
        if (times := seen[digest]) > 1 and line.custom_id is not None:
            line = line._replace(problem="An earlier line has the same custom_id.")
        yield line._replace(id=f"{ID_PREFIX}{digest.hex()}{times - 1 or ''}")


def _read(number: int, text: bytes) -> Line:
    try:
        record = from_json(text)
    except ValueError as error:
        return Line("", number, problem=f"It is not JSON in UTF-8: {error}.")
    if not isinstance(record, dict):
        return Line("", number, problem="It must be a JSON object.")
    line, url, body = (
        Line("", number, record.get("custom_id")),
        record.get("url"),
        record.get("body"),
    )
    if line.custom_id is None:
        return line._replace(problem="It has no custom_id.")
    if str(record.get("method", "POST")).upper() != "POST":
        return line._replace(problem="Its method must be POST.")
    if not (isinstance(url, str) and url.startswith("/")):
        return line._replace(problem="Its url must be a path, such as /v1/chat/completions.")
    if not isinstance(body, dict):
        return line._replace(problem="Its body must be a JSON object.")
    whole = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    sent = json.dumps(whole | {"service_tier": FLEX}, ensure_ascii=False)
    return line._replace(url=url, body=sent.encode(), model=str(body.get("model") or ""))


class Results:
    """The output file, which is also the record of what has been done."""

    def __init__(self, path: Path) -> None:
        self.done: set[str] = set()
        self.errors = self.written = 0
        # A pipe or a device can't be read back, so all lines are sent.
        self._is_stream = path.exists() and not path.is_file()
        self._file = path.open("ab" if self._is_stream else "a+b")
        if self._is_stream:
            return
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another `admission batch` is writing to {path}.") from None
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            if not self._note(line):
                raise SetupError(f"Line {number} of {path} is no result. Choose another --output.")

    def write(self, line: Line, response: dict[str, Any] | None, code: str, message: str) -> None:
        error = {"code": code, "message": message, "line": line.number} if code else None
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self.written += 1
        self.errors += bool(code)

    def close(self) -> None:
        with self._file:
            if not self._is_stream:
                os.fsync(self._file.fileno())

    def _note(self, line: bytes) -> bool:
        try:
            result = from_json(line.removeprefix(BOM_UTF8))
            self.done.add(result["id"])
            self.errors += bool(result["error"])
        except (ValueError, LookupError, TypeError):
            begins = f'{{"id": "{ID_PREFIX}'.encode()
            if line.endswith(b"\n") or not begins.startswith(line[: len(begins)]):
                return not line.strip()
            # A run was killed while it wrote this one.
            self._file.truncate(self._file.tell() - len(line))
            return True
        if not line.endswith(b"\n"):
            self._file.write(b"\n")
        return True
