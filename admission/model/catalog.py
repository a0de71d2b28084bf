"""The models that requests may name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from admission.model.model import Model


@dataclass(frozen=True)
class Catalog:
    default: Model | None = None
    named: Mapping[str, Model] = field(default_factory=dict)
    # The names under which its engine serves the default.
    aliases: tuple[str, ...] = ()

    def find(self, name: str) -> Model | None:
        """SGLang reads `base:adapter`, and an adapter has its base's tokenizer and context."""
        for base in (name, name.rpartition(":")[0] or name, name.partition(":")[0]):
            if base in self.named:
                return self.named[base]
            if self.default and base in ("", self.default.name, *self.aliases):
                return self.default
        return None

    def any(self) -> Model | None:
        """One that has a tokenizer to lend."""
        return next((m for m in (self.default, *self.named.values()) if m and m.tokenizer), None)
