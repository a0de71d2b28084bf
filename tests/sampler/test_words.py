"""However tokens would spell a bad word, the one that completes it is masked, and no other."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sampler.decoding.words import BadWords, Pieces, Tail
from tests.support.engines import run, shared_engine
from tests.support.models import SMOL
from tests.support.requests import judge, request

TOKENS = [
    "c",
    "a",
    "t",
    "ca",
    "at",
    "cat",
    " c",
    " cat",
    "cat,",
    " category",
    "s",
    " ",
    ",",
    "t.",
    "é",
]
TOKENS += [" a c", "“", "鯨", "鯨は", "con", " cat cat"]
WORDS = ["cat", "a cat", "at", "鯨", ", c", "cé"]
LETTER = "[a-zé]"


def masked(words, output, tokens):
    bad, tail = BadWords(words, Pieces(tokens)), Tail()
    for token in output:
        tail = bad.after(tail, tokens[token])
    return {int(token) for each in (bad.always, *bad.masked(tail)) for token in each}


def completes(word, before, token):
    """The rule, read off the whole text."""
    start = f"(?<!{LETTER})" if re.match(LETTER, word[0]) else ""
    end = f"(?!{LETTER})" if re.match(LETTER, word[-1]) else ""
    matches = re.finditer(f"(?=({start}{re.escape(word)}{end}))", before + token)
    return any(match.end(1) > len(before) for match in matches)


@settings(max_examples=500)
@given(
    words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=3),
    output=st.lists(st.sampled_from(range(len(TOKENS))), max_size=5),
)
def test_the_mask_is_the_rule(words, output):
    before = "".join(TOKENS[token] for token in output)
    assert masked(words, output, [token.encode() for token in TOKENS]) == {
        id_ for id_, token in enumerate(TOKENS) if any(completes(w, before, token) for w in words)
    }


@given(word=st.sampled_from(["Nightingale", "naïve café", "鯨の歌", "🙃!"]), data=st.data())
def test_no_way_to_cut_a_word_into_tokens_gets_it_through(word, data):
    text = f"“{word}".encode()
    cuts = sorted({0, len(text), *data.draw(st.sets(st.integers(0, len(text))))})
    tokens = [text[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    last = len(tokens) - 1
    assert last in masked([word], range(last), tokens)


@pytest.mark.hub
@pytest.mark.parametrize("path", [{"temperature": 0}, {"beam_width": 4, "n": 4}], ids=str)
def test_a_model_that_is_pressed_to_repeat_a_word_cannot(smol, path):
    def texts(**bans):
        sent = request("Nightingale, " * 12 + "Nightingale,", max_tokens=12, **path, **bans)
        return " ".join(choice.text for choice in run(shared_engine(SMOL), judge(sent, smol).job))

    assert "Nightingale" in texts()
    assert "Nightingale" not in texts(bad_words=["Nightingale"])
