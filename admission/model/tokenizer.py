"""Tokenizing that stops once a text is known to be too long."""

from pathlib import Path
from typing import NamedTuple

from admission.model.controls import ControlTokens
from admission.model.formats import read_vocabulary
from admission.model.history import STRETCH, History

# Prose and code run at 3 to 5 bytes a token. A text within this many bytes for each
# allowed token probably fits, so it is encoded once, without a trial.
LIKELY_BYTES_PER_TOKEN = 6
FIRST_WINDOW = 4096


class Encoded(NamedTuple):
    ids: list[int]
    length: int
    # Where encoding stopped early, `ids` is empty and `length` is a lower bound.
    whole: bool = True


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        vocabulary = read_vocabulary(folder)
        self.size = vocabulary.size
        self.controls = ControlTokens(vocabulary.controls)
        self.encoder = vocabulary.encoder
        self._history = History(vocabulary.boundaries)
        self._longest_token = vocabulary.longest_token
        self._swallows_space = vocabulary.swallows_space
        # SentencePiece puts a space before every text, so a bare word shows only behind something.
        self._line_break = self.encode("\n")
        self._adds_space = self.encode("\na") != self._line_break + self.encode("a")

    def encode(self, text: str) -> list[int]:
        """The ids of a text that is known to be short."""
        return self.encoder.encode(text, False, False)

    def bare_and_spaced(self, word: str) -> tuple[list[int], list[int]]:
        """A short word's ids as it stands within a text, without a space before it and with one."""
        if self._adds_space:
            behind, start = self.encode("\n" + word), len(self._line_break)
            if behind[:start] == self._line_break:
                return behind[start:], self.encode(word)
        return self.encode(word), self.encode(" " + word)

    def encode_within(
        self, text: str, limit: int, *, framed: bool = False, literal: bool = False
    ) -> Encoded:
        likely = max(limit * LIKELY_BYTES_PER_TOKEN, FIRST_WINDOW)
        if len(text) > likely or len(text.encode()) > likely:
            at_least = self._count_until_over(text, limit, literal)
            if at_least > limit:
                return Encoded([], at_least, whole=False)
        ids = self.encoder.encode(text, framed, literal)
        return Encoded(ids, len(ids))

    def count_chat(self, rendered: str, limit: int, tenant: str) -> Encoded:
        """The length without the ids, tokenizing only what the tenant has not sent before."""
        length, unread = 0, len(rendered)
        for stretch in self._history.stretches(rendered):
            if length > limit and unread > STRETCH:
                return Encoded([], length, whole=False)
            unread -= len(stretch)
            key = self._history.key(tenant, stretch)
            if (tokens := self._history.recall(key)) is None:
                _, tokens, whole = self.encode_within(stretch, max(0, limit - length))
                if not whole:
                    return Encoded([], length + tokens, whole=False)
                if len(stretch) >= STRETCH:
                    self._history.remember(key, tokens)
            length += tokens
        return Encoded([], length)

    def encode_chat(self, rendered: str, limit: int) -> Encoded:
        """Encode a chat whose messages went through `controls.disarm`."""
        if not self.controls.any_disarmed(rendered):
            return self.encode_within(rendered, limit)
        ids: list[int] = []
        for piece in self.controls.split(rendered):
            if isinstance(piece, int):
                ids.append(piece)
                continue
            encoded = self.encode_within(piece, limit - len(ids), literal=True)
            if len(ids) + encoded.length > limit:
                return Encoded([], len(ids) + encoded.length, whole=False)
            ids += encoded.ids
        return Encoded(ids, len(ids))

    def _count_until_over(self, text: str, limit: int, literal: bool) -> int:
        """A lower bound on the text's tokens, from no more of it than passing `limit` takes.

        Length alone proves nothing, since some tokenizers drop bytes. So windows are
        encoded one by one. A cut can shatter the token that it falls in, at worst into
        single bytes, and that many tokens are taken off for each cut.
        """
        count = start = 0
        size = FIRST_WINDOW
        while count <= limit and start < len(text):
            window = text[start : start + size]
            if self._swallows_space:
                window = window.strip()
            found = len(self.encoder.encode(window, False, literal))
            count += max(0, found - self._longest_token)
            start += size
            # Aim just past the limit at the density seen so far, but grow with care.
            needed = (limit - count + 2 * self._longest_token) * size // max(found, 1)
            size = max(FIRST_WINDOW, min(needed, 4 * size))
        return count
