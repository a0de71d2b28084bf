"""The models that requests may name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from admission.model.model import Model


@dataclass(frozen=True)
class Catalog:
    default: Model | None = None
    named: Mapping[str, Model] = field(default_factory=dict)
    # Each name that an engine lists, such as an adapter's, with the key of `named` whose tokenizer
    # and engine it has. That is "" for the default.
    listed: Mapping[str, str] = field(default_factory=dict)

    def find(self, name: str) -> Model | None:
        for base in _bases(name):
            if (key := base if base in self.named else self.listed.get(base)) in self.named:
                return self.named[key or ""]
            if self.default and (key == "" or base in ("", self.default.name)):
                return self.default
        return None

    def lists(self, name: str) -> bool:
        """An engine serves it, though we may have no tokenizer for it."""
        if not name:
            return "" in self.listed.values()
        return any(base in self.listed for base in _bases(name))

    def any(self) -> Model | None:
        """One that has a tokenizer to lend."""
        return next((m for m in (self.default, *self.named.values()) if m and m.tokenizer), None)


def _bases(name: str) -> tuple[str, ...]:
    """SGLang reads `base:adapter`, and an adapter has its base's tokenizer and context."""
    return name, name.rpartition(":")[0] or name, name.partition(":")[0]
