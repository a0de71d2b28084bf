"""One JSON line for each request, whatever became of it. It holds no text of the request."""

import json
import os
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from time import sleep
from typing import Any

from admission.accounts.bill import Bill, Ending
from admission.accounts.lease import Lease
from admission.accounts.totals import TRILLION
from admission.process.errors import SetupError

# A disk that falls further behind than this costs lines, and never a request's time.
LINES_KEPT = 50_000
WRITE_SECONDS = 0.2
STANDARD_OUTPUT = 1
FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
# Unless the operator names a file, so many of this size are kept: about a million requests.
FILE_NAME, FILES, FILE_BYTES = "admission-requests.jsonl", 5, 100 << 20


class RequestLog:
    def __init__(self, path: Path, rotates: bool = False) -> None:
        """The path `-` is standard output."""
        self._path, self._rotates = path, rotates
        try:
            self._file = STANDARD_OUTPUT if str(path) == "-" else os.open(path, FLAGS, 0o640)
        except OSError as error:
            raise SetupError(f"Cannot open --request-log {path}: {error.strerror}.") from error
        os.set_blocking(self._file, True)
        self.dropped = 0
        self._lines: deque[dict[str, Any]] = deque()
        self._closing = False
        self._writer = threading.Thread(target=self._write_forever, daemon=True)
        self._writer.start()

    def write(
        self, lease: Lease, ending: str, bill: Bill | None = None, status: int = 0, bound: str = ""
    ) -> None:
        """A request that was refused before it was measured has a lease made for its line."""
        if len(self._lines) >= LINES_KEPT:
            self.dropped += 1
            return
        bill = bill or Bill(Ending.NEVER_RAN)
        first, each = bill.first_token_seconds, bill.token_seconds
        self._lines.append(
            {
                "time": lease.arrived_at,
                "request_id": lease.caller.request_id,
                "tenant": lease.tenant.name,
                "user": lease.user or None,
                "key_id": lease.caller.key_id or None,
                "path": lease.caller.path or None,
                "status": status or None,
                "model": lease.measured.model or None,
                "flex": lease.tenant.flex,
                "replica": lease.ticket.address or None,
                "waited_for": lease.ticket.lack or lease.waited_for,
                "queue_seconds": round(lease.queue_seconds, 3),
                "engine_seconds": round(lease.ticket.seconds_run, 3),
                "first_token_seconds": first and round(first, 3),
                "tokens_per_second": round(1 / each, 1) if each else None,
                "on_time": bill.on_time,
                "prompt_tokens": bill.prompt_tokens,
                "cached_tokens": bill.cached_tokens,
                "output_tokens": bill.output_tokens,
                "cost": bill.cost / TRILLION,
                "attempts": lease.caller.attempt,
                "ending": ending,
                "bound": bound or None,
            }
        )

    def close(self) -> None:
        self._closing = True
        self._writer.join(10 * WRITE_SECONDS)

    def _write_forever(self) -> None:
        while self._lines or not self._closing:
            sleep(0 if self._closing else WRITE_SECONDS)
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            for line in lines:
                line["time"] = datetime.fromtimestamp(line["time"], UTC).isoformat(
                    timespec="milliseconds"
                )
            text = memoryview("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            with suppress(OSError):
                while text:
                    text = text[os.write(self._file, text) :]
                if self._rotates and os.fstat(self._file).st_size > FILE_BYTES:
                    self._rotate()
            self.dropped += bytes(text).count(b"\n")

    def _rotate(self) -> None:
        """Another guard that writes to the same file may have done it already."""
        paths = [self._path, *(Path(f"{self._path}.{n}") for n in range(1, FILES))]
        if self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file)):
            for newer, older in reversed(list(pairwise(paths))):
                with suppress(FileNotFoundError):
                    newer.replace(older)
        full, self._file = self._file, os.open(self._path, FLAGS, 0o640)
        os.close(full)
