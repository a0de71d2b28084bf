"""The request log and the log on standard error, when disks fill up and operators free them."""

import errno
import json
import logging
import math
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from admission.accounts.bill import Bill, Ending
from admission.accounts.caller import Caller
from admission.process import logs
from admission.telemetry import request_log
from admission.telemetry.request_log import RequestLog
from tests.support.pipelines import Bench
from tests.support.processes import eventually


@pytest.fixture
async def lease(smol):
    return Bench(smol, guard=True).pipeline._new_lease(Caller("Check", ""))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(request_log, "WRITE_SECONDS", 0.01)
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs/requests.jsonl"


@pytest.fixture
def disk(monkeypatch):
    class Disk:
        free, error = math.inf, OSError(errno.ENOSPC, "No space left on device")

    def write(file, data, real=os.write):
        if not Disk.free:
            raise Disk.error
        Disk.free -= (size := min(len(data), Disk.free))
        return real(file, data[:size])

    monkeypatch.setattr(logs, "os", SimpleNamespace(**vars(os) | {"write": write}))
    return Disk


def endings(path):
    return [json.loads(line)["ending"] for line in path.read_text().splitlines()]


def wait_for(path, ending):
    eventually(lambda: path.exists() and ending in path.read_text(), 10)


def remake_folder(path):
    shutil.rmtree(path.parent)
    path.parent.mkdir()


@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize(
    ("free", "kept"),
    [
        pytest.param(lambda path: None, ["before"], id="other files deleted"),
        pytest.param(Path.unlink, [], id="deleted"),
        pytest.param(lambda path: os.truncate(path, 0), [], id="truncated"),
        pytest.param(lambda path: os.truncate(path, 50), [], id="truncated within a line"),
        pytest.param(lambda path: path.rename(f"{path}.1"), [], id="moved"),
        pytest.param(remake_folder, [], id="folder made again"),
    ],
)
def test_the_request_log_goes_on_after_a_full_disk(path, disk, lease, rotates, free, kept):
    log = RequestLog(path, rotates)
    log.write(lease, "before")
    wait_for(path, "before")
    disk.free = 100
    log.write(lease, "lost")
    eventually(lambda: log.dropped == 1, 10)
    assert endings(path) == ["before"]
    assert str(path) not in [each.path for each in psutil.Process().open_files()]
    free(path)
    disk.free = math.inf
    log.write(lease, "after")
    wait_for(path, "after")
    log.close()
    assert endings(path) == [*kept, "after"]


@pytest.mark.parametrize("whole", ["", '{"ending": "earlier"}\n'])
@pytest.mark.parametrize("half", ['{"time": "20', "\0" * 10_000], ids=["text", "zeros"])
def test_half_a_line_from_an_earlier_guard_is_cut_off(path, whole, half):
    path.write_text(whole + half)
    RequestLog(path).close()
    eventually(lambda: path.read_text() == whole, 10)


def test_no_error_stops_the_request_log_or_reaches_a_request(path, disk, lease):
    log = RequestLog(path)
    log.write(None, "no lease")
    log.write(lease, object())
    log.write(lease, "no JSON", Bill(Ending.FINISHED, first_token_seconds=math.nan))
    eventually(lambda: log.dropped == 2, 10)
    disk.free, disk.error = 0, MemoryError()
    log.write(lease, "no memory")
    eventually(lambda: log.dropped == 3, 10)
    disk.free = math.inf
    shutil.rmtree(path.parent)
    log.write(lease, "no folder")
    eventually(lambda: log.dropped == 4, 10)
    path.parent.mkdir()
    log.write(lease, "after")
    wait_for(path, "after")
    log.close()
    assert endings(path) == ["after"]


def test_two_guards_rotate_one_file_and_lose_no_line(path, lease, monkeypatch):
    monkeypatch.setattr(request_log, "FILE_BYTES", 3000)
    for _ in range(3):
        both = [RequestLog(path, rotates=True) for _ in range(2)]
        for log in both * 4:
            log.write(lease, "finished")
        for log in both:
            log._closing = True
            log._writer.join()
    assert Path(f"{path}.2").exists()
    assert sum(len(endings(each)) for each in path.parent.iterdir()) == 24


def test_a_named_pipe_stays_open_between_lines(path, lease):
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        (log := RequestLog(path)).write(lease, "finished")
        assert json.loads(eventually(reader.read, 10))["ending"] == "finished"
        log.close()
        # A pipe without a writer would give b"".
        assert reader.read() is None


def test_standard_error_gets_whole_lines_after_a_full_disk(path, disk):
    with path.open("wb", buffering=0) as file:
        line, disk.free = b'{"ending": "finished"}\n', 30
        assert logs.write_lines(file.fileno(), line * 3) == 2
        disk.free = math.inf
        assert logs.write_lines(file.fileno(), line) == 0
    assert endings(path) == ["finished"] * 2


def test_a_record_that_cannot_be_formatted_is_dropped_and_counted():
    handler = logs._Handler()
    handler.handle(logging.makeLogRecord({"msg": "%d", "args": ("no number",)}))
    assert handler.dropped == 1
