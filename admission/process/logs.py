"""Log lines on standard error. If nobody reads them, they are dropped and nothing waits."""

import json
import logging
import os
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

FORMATS = ("text", "json")
LINES_KEPT = 1000
FLUSH_SECONDS = 1.0
STANDARD_ERROR = 2


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        # A record whose message is JSON already brings its fields along.
        fields = getattr(record, "fields", None) or {"message": super().format(record)}
        return json.dumps(line | fields)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(LINES_KEPT)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            # The queue is full or the record can't be formatted. Neither may fail the caller.
            self.dropped += 1

    def flush(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(FLUSH_SECONDS)

    def write_forever(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            # Not sys.stderr: a thread that is stuck with its lock would stop the exit.
            self.dropped += bool(write_lines(STANDARD_ERROR, line))


def write_lines(file: int, text: bytes) -> int:
    """Returns how many lines were lost. It raises nothing, and leaves no half line in a file."""
    written = 0
    with suppress(Exception):
        while written < len(text):
            written += os.write(file, text[written:])
    whole = text.rfind(b"\n", 0, written) + 1
    with suppress(Exception):
        # Where the sizes differ, somebody else has written to the file or truncated it since.
        if whole < written and os.lseek(file, 0, os.SEEK_CUR) == os.fstat(file).st_size:
            os.ftruncate(file, os.lseek(file, whole - written, os.SEEK_CUR))
    return text.count(b"\n", whole)


HANDLER = _Handler()


def start_logging(package: str, form: str) -> None:
    """The package's own notes, and any library's warnings."""
    if form == "json":
        HANDLER.setFormatter(_JsonFormatter())
        sys.excepthook = _log_uncaught
        threading.excepthook = lambda fault: _log_uncaught(*fault[:3])
        os.environ["GRPC_VERBOSITY"] = "NONE"
    if form == "json" or not os.isatty(STANDARD_ERROR):
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    logging.getLogger().addHandler(HANDLER)
    logging.getLogger(package).setLevel(logging.INFO)
    logging.captureWarnings(True)
    threading.Thread(target=HANDLER.write_forever, daemon=True).start()


def _log_uncaught(*fault: Any) -> None:
    logging.getLogger().critical("Uncaught error.", exc_info=fault[1])


def adopt_loggers(*names: str) -> None:
    """Once they are imported, for libraries that write to standard error by themselves."""
    for logger in map(logging.getLogger, names):
        logger.handlers, logger.propagate = [], True
