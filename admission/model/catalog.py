"""The models that requests may name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from admission.model.model import Model


@dataclass(frozen=True)
class Catalog:
    default: Model | None = None
    named: Mapping[str, Model] = field(default_factory=dict)

    def find(self, name: str) -> Model | None:
        if name in self.named:
            return self.named[name]
        if self.default and name in ("", self.default.name):
            return self.default
        return None
