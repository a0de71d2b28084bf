"""The features of a grammar that cost time to compile, and what each costs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from admission.bounds.grammar.regex import UNROLLED, outline

# CPU seconds for one unit of each feature, with xgrammar 0.2.8 and a vocabulary of 49,152.
# benchmarks/grammars.py fits them.
SECONDS = {
    "subschemas": 4e-4,
    "length limits": 0.01,
    "repeats in patterns": 1.7e-3,
    "string formats": 0.025,
    # For the square of their number in one list.
    "listed values": 4.9e-9,
    # For the cube of their number in one object.
    "optional properties": 3.1e-9,
    "text": 1.9e-5,
}


class Shape:
    def __init__(self) -> None:
        self.features: Counter[str] = Counter()
        # A compiler makes one rule for equal limits and patterns, however often they occur.
        self._seen: set[object] = set()

    def seconds(self) -> tuple[float, str]:
        """The estimate, and the feature that adds the most to it."""
        terms = {name: cost * self.features[name] for name, cost in SECONDS.items()}
        return sum(terms.values()), max(terms, key=terms.__getitem__)

    def add_once(self, feature: str, key: object, amount: int) -> None:
        if (feature, key) not in self._seen:
            self._seen.add((feature, key))
            self.features[feature] += amount

    def add_lengths(self, least: Any, most: Any) -> None:
        ends = tuple(
            end if isinstance(end, int | float) and end > 0 else 0 for end in (least, most)
        )
        if any(ends):
            self.add_once("length limits", ends, int(min(max(ends), UNROLLED)))

    def add_pattern(self, pattern: str) -> None:
        self.add_once("repeats in patterns", pattern, outline(pattern).states)
        self.add_once("text", pattern, len(pattern))

    def add_values(self, values: Sequence[Any]) -> None:
        self.features["listed values"] += len(values) ** 2
        self.features["text"] += sum(len(each) for each in values if isinstance(each, str))

    def add_rules(self, text: str) -> None:
        """EBNF and Lark write sets and repeats as a regular expression does."""
        self.features["subschemas"] += text.count("\n")
        self.add_pattern(text)
