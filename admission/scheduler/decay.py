"""A sum that forgets, for recent rates."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class DecayingSum:
    half_life_seconds: float
    _value: float = 0
    _at: float = 0

    def at(self, now: float) -> float:
        return float(self._value * 0.5 ** (max(0, now - self._at) / self.half_life_seconds))

    def per_second(self, now: float) -> float:
        return self.at(now) * math.log(2) / self.half_life_seconds

    def add(self, amount: float, now: float) -> None:
        self._value, self._at = max(0, self.at(now) + amount), now
