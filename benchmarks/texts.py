"""Text that never repeats, since a repeated prompt flatters a tokenizer's cache.

It is Python's standard library, which every machine has: code, comments and documentation.
"""

import sysconfig
from pathlib import Path

import fastokens
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.models import SMOL


def fastest_tokenizer() -> fastokens.Tokenizer:
    return fastokens.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))


class Texts:
    def __init__(self) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        files = sorted(file for file in library.rglob("*.py") if "site-packages" not in file.parts)
        self._corpus = "".join(file.read_text(errors="ignore") for file in files)
        self._position = 0
        self.tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))

    def of_tokens(self, count: int) -> str:
        while True:
            window = self._corpus[self._position : self._position + 8 * count]
            if len(window) < 8 * count:
                raise SystemExit("This Python's standard library is too small for fresh text.")
            offsets = self.tokenizer.encode(window).offsets
            end = offsets[count][0] if len(offsets) > count else len(window)
            self._position += end
            if len(offsets) > count:
                return window[:end]

    def of_length(self, characters: int, variant: int) -> str:
        """Too long to be fresh throughout. Each variant begins somewhere else."""
        start = variant * 100_003 % (len(self._corpus) - characters)
        return self._corpus[start : start + characters]
