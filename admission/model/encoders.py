"""The two libraries that turn text into ids. Both release the GIL while they work."""

from functools import cached_property
from typing import Protocol

import fastokens
import tokenizers

# The fast library is trusted with a model only if it matches the reference on this.
PROBE = " Cafe\u0301 №5: it's  1234567 naïve 鯨🙃\r\n\n\tdef f(x):\x04 return x**2  "


class Encoder(Protocol):
    def encode(self, text: str, framed: bool, literal: bool) -> list[int]:
        """`framed` adds the model's own BOS and the like. `literal` keeps control tokens text."""


class FastEncoder:
    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._tokenizer = fastokens.Tokenizer.from_json_str(spec)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, framed: bool, literal: bool) -> list[int]:
        try:
            ids: list[int] = self._tokenizer.encode(text, framed, literal).ids
        except ValueError:
            # Its regular expressions give up on a run of about a million spaces.
            return self._reference.encode(text, framed, literal)
        return ids

    @cached_property
    def _reference(self) -> "ReferenceEncoder":
        """It is built only if it is needed, since it would double the memory."""
        return ReferenceEncoder(self._spec)


class ReferenceEncoder:
    def __init__(self, spec: str) -> None:
        # Being literal is a state of the tokenizer, so threads need one in each state.
        self.usual, self._literal = (tokenizers.Tokenizer.from_str(spec) for _ in range(2))
        self._literal.encode_special_tokens = True
        for tokenizer in (self.usual, self._literal):
            tokenizer.no_truncation()
            tokenizer.no_padding()

    def encode(self, text: str, framed: bool, literal: bool) -> list[int]:
        tokenizer = self._literal if literal else self.usual
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids


def fastest_encoder(spec: str, reference: ReferenceEncoder, controls: list[str]) -> Encoder:
    probe = PROBE + PROBE.join(controls[:4]) + PROBE
    modes = [(True, False), (False, False), (False, True)]
    try:
        fast = FastEncoder(spec)
        agrees = all(fast.encode(probe, *mode) == reference.encode(probe, *mode) for mode in modes)
    except ValueError:
        return reference
    return fast if agrees else reference
