"""The fast tokenizer gives the reference's ids, and stopping early refuses nothing that fits."""

import functools
from unittest.mock import Mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.model import load_model
from admission.model.checkpoint import locate
from admission.model.encoders import FastEncoder, ReferenceEncoder
from admission.model.tokenizer import Tokenizer
from tests.support.models import GPT2, SMOL

PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "the",
    " quick",
    "'s",
    "'LL",
    "123",
    "=",
    "-",
    "\x04",
    "\x00",
]
PIECES += [
    "é",
    "e\u0301",
    "鯨",
    "🙃",
    "\u00a0",
    "\u2028",
    "٣",
    "½",
    "<|im_end|>",
    "<|endoftext|>",
    "<|im_",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=30).map("".join)


@functools.cache
def pair(name):
    spec = (locate(name, None) / "tokenizer.json").read_text()
    return load_model(name).tokenizer, ReferenceEncoder(spec)


@pytest.mark.parametrize("name", [SMOL, GPT2])
@settings(max_examples=1000)
@given(text=texts, framed=st.booleans(), literal=st.booleans())
def test_the_fast_encoder_gives_the_references_ids(name, text, framed, literal):
    ours, reference = pair(name)
    assert isinstance(ours.encoder, FastEncoder)
    assert ours.encoder.encode(text, framed, literal) == reference.encode(text, framed, literal)


@pytest.mark.parametrize("name", [SMOL, GPT2])
@settings(max_examples=150)
@given(
    runs=st.lists(st.tuples(st.sampled_from(PIECES), st.integers(1, 9000)), min_size=1, max_size=4)
)
def test_a_prompt_that_fits_exactly_is_never_cut_short(name, runs):
    ours, reference = pair(name)
    text = "".join(piece * count for piece, count in runs)
    ids = reference.encode(text, False, False)
    assert ours.encode_within(text, len(ids)).ids == ids
    assert len(ids) // 3 <= ours.encode_within(text, len(ids) // 3).length <= len(ids)


def test_an_endless_prompt_is_read_no_further_than_a_full_context(smol, monkeypatch):
    spy = Mock(wraps=smol.tokenizer.encoder)
    monkeypatch.setattr(smol.tokenizer, "encoder", spy)
    assert smol.tokenizer.encode_within(" word" * 1_400_000, 8191).length > 8191
    assert sum(len(call.args[0]) for call in spy.encode.call_args_list) < 1.2 * 5 * 8191


def test_a_tokenizer_that_the_fast_library_cannot_load_uses_the_reference(tmp_path):
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.enable_truncation(2)
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert isinstance(tokenizer.encoder, ReferenceEncoder)
    assert tokenizer.encode("a b c") == [1, 2, 0]


@given(st.lists(texts, min_size=1, max_size=3))
def test_a_typed_control_token_stays_text(smol, contents):
    messages = [{"role": "user", "content": content} for content in contents]
    rendered = smol.template.render(smol.tokenizer.controls.disarm(messages))
    ids = smol.tokenizer.encode_chat(rendered, 8191).ids
    # The template opens a system turn, each message and the answer, and closes all but the last.
    assert [id_ for id_ in ids if id_ <= 2] == [1, 2] * (len(contents) + 1) + [1]
    reference = pair(SMOL)[1].usual
    undisturbed = reference.encode(smol.template.render(messages)).ids
    assert reference.decode(ids, skip_special_tokens=False) == reference.decode(
        undisturbed, skip_special_tokens=False
    )


def test_a_chat_gives_the_ids_that_transformers_gives(smol):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "\nHello."}]
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert (
        smol.tokenizer.encode_chat(smol.template.render(messages), 99).ids == expected["input_ids"]
    )
