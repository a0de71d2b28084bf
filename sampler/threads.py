"""How many threads the sampler computes with on a CPU.

A step has hundreds of barriers, at each of which its threads spin until the last arrives. If one
of them shares its core with another process, a step takes twenty times as long. Spinning less
would slow every step, so the sampler gives the core up for as long as it is taken.
"""

import os
import time
from collections.abc import Callable

import psutil

from admission.process.machine import allowed_cores, usable_cpus

# The kernel counts CPU time in hundredths of a second, so a shorter look would be noise.
LOOK_SECONDS = 0.25


class Threads:
    def __init__(self, most: int, apply: Callable[[int], None]) -> None:
        self._most, self._apply = most, apply
        self.reset()

    def reset(self) -> None:
        """Call it after a rest. What others did with the cores meanwhile says nothing of now."""
        self._last = self._times()
        self._apply(self._most)

    def fit(self) -> None:
        """Call it between steps."""
        if time.monotonic() - self._last[0] < LOOK_SECONDS:
            return
        now = self._times()
        passed, own, idle = (new - old for new, old in zip(now, self._last, strict=True))
        self._last = now
        self._apply(max(1, min(self._most, round((own + idle) / passed))))

    @staticmethod
    def _times() -> tuple[float, float, float]:
        """The clock, our own CPU time, and the idle time of the cores that we may run on."""
        cores = psutil.cpu_times(percpu=True)
        idle = sum(cores[core].idle for core in allowed_cores() if core < len(cores))
        return time.monotonic(), time.process_time(), idle


def most_threads() -> int:
    """An operator's own number wins."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else usable_cpus()
