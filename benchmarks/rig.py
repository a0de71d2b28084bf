"""A guard and a floor server side by side, and the CPU time that each spends on a call."""

import ctypes
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import grpc
import psutil

from admission.bounds.table import NAMES
from admission.v1.admission_pb2 import CheckRequest, CheckResponse
from benchmarks.texts import Texts
from tests.support.models import SMOL
from tests.support.processes import Process, free_port, guard, listens
from tests.support.requests import ROOT, envelope

CHECK = "/admission.v1.AdmissionService/Check"
ROUNDS = 7

Trial = Callable[[], float]


def wire(sent: Any) -> bytes:
    return envelope(CheckRequest, sent).SerializeToString()


def cpu_seconds(pid: int) -> float:
    """With its children, since a guard's judges are part of it."""
    process = psutil.Process(pid)
    running, ended = [pid, *(each.pid for each in process.children())], process.cpu_times()
    return sum(map(_own_seconds, running)) + ended.children_user + ended.children_system


def _own_seconds(pid: int) -> float:
    """Of all the process's threads, to the nanosecond. /proc counts in hundredths."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def cpu_per_call(process: Process, call: Callable[[Any], object], inputs: Iterable[Any]) -> Trial:
    """Each round of the trial uses its own share of the inputs."""
    every = list(inputs)
    shares = (every[turn::ROUNDS] for turn in range(ROUNDS))

    def trial() -> float:
        share, before = next(shares), cpu_seconds(process.process.pid)
        for each in share:
            call(each)
        return (cpu_seconds(process.process.pid) - before) / len(share)

    return trial


class Rig(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.texts = Texts()
        self.guard = self.enter_context(guard("--model", SMOL, "--judges", 1))
        self.check = self.guard.channel.unary_unary(CHECK)
        self.floor_port = port = free_port()
        self.floor_address = f"127.0.0.1:{port}"
        floor = Process("python", "-m", "benchmarks.floor", self.floor_address, cwd=ROOT)
        self.floor_server = self.enter_context(floor)
        floor.wait_for(lambda: listens(port))
        self._channel = self.enter_context(grpc.insecure_channel(self.floor_address))

    def verdict(self, sent: bytes) -> str:
        violations = CheckResponse.FromString(self.check(sent)).refusal.violations
        return NAMES[violations[0].bound] if violations else "admitted"

    def ours(self, wires: Iterable[bytes], expected: str = "admitted") -> Trial:
        def call(sent: bytes) -> None:
            assert (verdict := self.verdict(sent)) == expected, verdict

        return cpu_per_call(self.guard, call, wires)

    def floor(self, method: str, wires: Iterable[bytes]) -> Trial:
        return cpu_per_call(self.floor_server, self._channel.unary_unary(f"/floor/{method}"), wires)

    def parsing(self, wires: list[bytes]) -> Trial:
        """The cheaper of the floor's two ways."""
        ways = [self.floor(method, wires) for method in ("parse", "parse_on_thread")]
        return lambda: min(way() for way in ways)
