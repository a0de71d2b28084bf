"""Bad words as text, whichever tokens would spell them.

A token is masked if the output would then end with a word, begun at a word's start, or hold it
as a whole word. "cat" bans " c" + "at" and "cat,", but not " category".

A sequence keeps the beginnings of bad words that its output ends with. The vocabulary is indexed
once by the pieces of each token that could finish a word, so a step costs a few look-ups.
"""

import codecs
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

import numpy as np

# Two of these side by side are in one word. Scripts that are written without spaces have a word's
# edge anywhere: Thai, Lao, Khmer, Japanese and Chinese.
LETTER = re.compile(r"[^\W_\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
LONGEST_CHARACTER = 4


def edges(data: bytes) -> list[int]:
    """The offsets that are not inside a word. Part of a character is no letter."""
    if data.isalnum():
        return [0, len(data)]
    if data[:1] == b" " and data[1:].isalnum():
        return [0, 1, len(data)]
    found, offset, in_word = [], 0, False
    for character in data.decode(errors="surrogateescape"):
        letter = bool(LETTER.match(character))
        if not (in_word and letter):
            found.append(offset)
        in_word = letter
        offset += len(codecs.encode(character, errors="surrogateescape"))
    return [*found, offset]


class Pieces:
    """The tokens that hold each piece of text which ends at a word's edge or with the token."""

    def __init__(self, tokens: Iterable[bytes]) -> None:
        # Where the piece is the token's start, and where it begins at an edge further in.
        self.leading: defaultdict[bytes, list[int]] = defaultdict(list)
        self.inner: defaultdict[bytes, list[int]] = defaultdict(list)
        for token, data in enumerate(tokens):
            offsets = edges(data)
            for place, start in enumerate(offsets):
                for piece in {data[start:end] for end in offsets[place + 1 :]}:
                    (self.inner if start else self.leading)[piece].append(token)


class Tail(NamedTuple):
    """How an output ends."""

    # Its last character or so.
    data: bytes = b""
    # The beginnings of bad words that it ends with.
    begun: tuple[bytes, ...] = ()


class BadWords:
    def __init__(self, words: Iterable[str], pieces: Pieces) -> None:
        self._words = sorted({word.encode() for word in words})
        self._pieces = pieces
        self._finishing: dict[bytes, np.ndarray] = {}
        always = {token for word in self._words for token in pieces.inner.get(word, ())}
        at_edge: set[int] = set()
        for word in self._words:
            # A word that begins with no letter makes its own edge.
            tokens = at_edge if LETTER.match(word.decode()) else always
            tokens.update(pieces.leading.get(word, ()))
        self.always = np.array(sorted(always), dtype=np.int64)
        self._at_edge = np.array(sorted(at_edge - always), dtype=np.int64)

    def masked(self, tail: Tail) -> list[np.ndarray]:
        """The tokens that are banned next, beside those that always are."""
        found = [self._tokens_finishing(beginning) for beginning in tail.begun]
        in_word = LETTER.match(tail.data.decode(errors="replace")[-1:])
        return found if in_word else [*found, self._at_edge]

    def after(self, tail: Tail, data: bytes) -> Tail:
        joined = tail.data + data
        starts = [start for start in edges(joined) if len(tail.data) <= start < len(joined)]
        endings = [*(each + data for each in tail.begun), *(joined[start:] for start in starts)]
        begun = tuple(each for each in endings if next(iter(self._starting_with(each)), None))
        return Tail(joined[-LONGEST_CHARACTER:], begun)

    def _starting_with(self, beginning: bytes) -> Iterable[bytes]:
        places = range(bisect_left(self._words, beginning), len(self._words))
        return takewhile(
            lambda word: word.startswith(beginning), map(self._words.__getitem__, places)
        )

    def _tokens_finishing(self, beginning: bytes) -> np.ndarray:
        if beginning not in self._finishing:
            rests = (word[len(beginning) :] for word in self._starting_with(beginning))
            tokens = {token for rest in rests for token in self._pieces.leading.get(rest, ())}
            self._finishing[beginning] = np.array(list(tokens), dtype=np.int64)
        return self._finishing[beginning]
