"""Tokens as text. No broken character and no part of a stop string is ever released."""

import codecs
import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from sampler.decoding.words import Pieces

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): b for n, b in enumerate(others)}


ALPHABET = _byte_level_alphabet()


class TokenBytes:
    """Each token's own bytes, so that decoding needs no history and a beam forks for free."""

    def __init__(self, path: Path, vocabulary: int) -> None:
        spec = path.read_text(encoding="utf-8-sig")
        self._tokenizer = Tokenizer.from_str(spec)
        self._decoder = json.dumps(json.loads(spec).get("decoder"))
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {id_ for id_, token in added.items() if token.special}
        self._known = {id_: token.content.encode() for id_, token in added.items()}
        self.pieces = Pieces(map(self.__getitem__, range(vocabulary)))

    def __getitem__(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(self._tokenizer.id_to_token(token))
        return self._known[token]

    def text(self, token: int) -> str:
        return self[token].decode(errors="replace")

    def _spell(self, piece: str | None) -> bytes:
        # Models pad their vocabulary past the tokenizer's.
        if piece is None:
            return b""
        if '"ByteLevel"' in self._decoder and all(letter in ALPHABET for letter in piece):
            return bytes(ALPHABET[letter] for letter in piece)
        if '"ByteFallback"' in self._decoder and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Behind another piece, since decoders strip the space that leads a text.
        decoder = self._tokenizer.decoder
        text: str = decoder.decode(["a", piece])[1:] if decoder else " " + piece
        return text.encode()


class Held(NamedTuple):
    """What a sequence has made but not released."""

    # May yet become a stop string.
    text: str = ""
    # The start of a character.
    data: bytes = b""
    # How many characters were released before these.
    start: int = 0

    def offset_of(self, data: bytes) -> int:
        """The place in the whole text of the character that has the next token's first byte."""
        characters = (self.data + data[:1]).decode(errors="replace")
        return self.start + len(self.text) + max(0, len(characters) - 1)

    def flush(self) -> str:
        return self.text + self.data.decode(errors="replace")


class Released(NamedTuple):
    text: str
    held: Held
    stop: str | None = None


class StopStrings:
    def __init__(self, stops: Iterable[str], include: bool) -> None:
        self._stops = sorted(stops)
        self._include = include

    def __contains__(self, text: str) -> bool:
        return text in self._stops

    def feed(self, held: Held, data: bytes, may_stop: bool) -> Released:
        data = held.data + data
        fresh, used = codecs.utf_8_decode(data, "replace", False)
        text = held.text + fresh
        if may_stop and fresh:
            # Only matches that end in the fresh text: an earlier one came before min_tokens.
            starts = ((text.find(s, max(0, len(held.text) - len(s) + 1)), s) for s in self._stops)
            if found := min(((start, stop) for start, stop in starts if start >= 0), default=None):
                start, stop = found
                return Released(text[: start + len(stop) * self._include], Held(), stop)
        safe = self._safe_length(text)
        return Released(text[:safe], Held(text[safe:], data[used:], held.start + safe))

    def _safe_length(self, text: str) -> int:
        """Where the longest tail that begins a stop string starts."""
        if self._stops:
            for start in range(len(text)):
                tail = text[start:]
                after = bisect_left(self._stops, tail)
                if after < len(self._stops) and self._stops[after].startswith(tail):
                    return start
        return len(text)
