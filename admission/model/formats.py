"""The three kinds of tokenizer file, each read by its own library."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from admission.model.checkpoint import read_json
from admission.model.controls import ControlTokens
from admission.model.encoders import Encoder, ReferenceEncoder, fastest_encoder
from admission.process.errors import SetupError

# A tiktoken file has no pattern of its own. Kimi's stands in its Python code, which we never run.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken's pattern engine gives out on a very long run of one kind of character.
LONGEST_PIECE = 200_000


class Vocabulary(NamedTuple):
    encoder: Encoder
    size: int
    controls: Mapping[str, int]
    # Those before which a text can be cut without changing its tokens.
    boundaries: list[str]
    longest_token: int
    # Some control token takes the spaces beside it.
    swallows_space: bool = False


def read_vocabulary(folder: Path) -> Vocabulary:
    for name, (read, extra) in FORMATS.items():
        if (path := folder / name).is_file():
            try:
                return read(path)
            except ImportError as error:
                raise SetupError(f"{name} needs llm-admission[{extra}] installed") from error
            except Exception as error:  # The libraries raise nothing narrower.
                raise SetupError(f"{name} is unreadable ({error})") from error
    raise SetupError(f"it has none of {', '.join(FORMATS)}")


def _read_tokenizers(path: Path) -> Vocabulary:
    spec = path.read_text(encoding="utf-8-sig")
    reference = ReferenceEncoder(spec)
    ids, added = reference.usual.get_vocab(), reference.usual.get_added_tokens_decoder()
    controls = {token.content: id_ for id_, token in added.items() if token.special}
    tails = "\0".join(token.content[1:] for token in added.values())
    return Vocabulary(
        encoder=fastest_encoder(spec, reference, list(controls)),
        size=max(ids.values()) + 1,
        controls=controls,
        boundaries=[
            token.content
            for token in added.values()
            if token.special
            and not (
                token.lstrip or token.single_word or token.normalized or token.content in tails
            )
        ],
        longest_token=max(len(token.encode()) for token in ids),
        swallows_space=any(token.lstrip or token.rstrip for token in added.values()),
    )


def _read_tiktoken(path: Path) -> Vocabulary:
    import tiktoken

    # The library's own loader would copy the file into a cache that goes by its path alone.
    lines = filter(None, map(bytes.split, path.read_bytes().splitlines()))
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    added = read_json(path.with_name("tokenizer_config.json")).get("added_tokens_decoder", {})
    controls = {token["content"]: int(id_) for id_, token in added.items()}
    plain = tiktoken.Encoding("", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
    encoder = _AroundControls(plain.encode_ordinary, controls, [])
    size = max([*ranks.values(), *controls.values()]) + 1
    return Vocabulary(encoder, size, controls, list(controls), max(map(len, ranks)))


def _read_tekken(path: Path) -> Vocabulary:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = Tekkenizer.from_file(path)
    pieces, specials = tekken.vocab(), tekken.num_special_tokens
    controls = {piece: id_ for id_, piece in enumerate(pieces[:specials])}
    encoder = _AroundControls(lambda t: tekken.encode(t, False, False), controls, [tekken.bos_id])
    longest = max(len(piece.encode()) for piece in pieces)
    return Vocabulary(encoder, tekken.n_words, controls, list(controls), longest)


class _AroundControls:
    """An Encoder for a library that takes plain text."""

    def __init__(
        self, plain: Callable[[str], list[int]], controls: Mapping[str, int], frame: list[int]
    ) -> None:
        self._plain, self._controls, self._frame = plain, ControlTokens(controls), frame

    def encode(self, text: str, framed: bool, literal: bool) -> list[int]:
        ids = list(self._frame) if framed else []
        for piece in [text] if literal else self._controls.split(text):
            if isinstance(piece, int):
                ids.append(piece)
            else:
                for start in range(0, len(piece), LONGEST_PIECE):
                    ids += self._plain(piece[start : start + LONGEST_PIECE])
        return ids


# In order of preference, each with the extra that installs its library.
FORMATS = {
    "tokenizer.json": (_read_tokenizers, ""),
    "tiktoken.model": (_read_tiktoken, "tiktoken"),
    "tekken.json": (_read_tekken, "tekken"),
}
