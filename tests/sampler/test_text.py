import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from admission.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from sampler.decoding.text import Held, StopStrings, TokenBytes
from tests.support.engines import job, run, shared_engine
from tests.support.models import BANANA, END

LETTERS = st.sampled_from("ab鯨🙃")


@settings(max_examples=500)
@given(
    text=st.text(LETTERS, max_size=14),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    sizes=st.lists(st.integers(0, 5), min_size=56, max_size=56),
)
def test_a_stream_cut_anywhere_ends_where_its_whole_text_would(text, stops, sizes):
    matcher, held, released, data, fed = (
        StopStrings(stops, include=False),
        Held(),
        "",
        text.encode(),
        0,
    )
    for size in [*sizes, len(data)]:
        fresh, held, stop = matcher.feed(held, data[fed : fed + size], may_stop=True)
        released, fed = released + fresh, fed + size
        so_far = data[:fed].decode(errors="ignore")
        if starts := [so_far.index(each) for each in stops if each in so_far]:
            assert released == so_far[: min(starts)]
            assert so_far.startswith(released + stop)
            return
        assert stop is None
    assert released + held.flush() == text


@pytest.mark.parametrize("path", [{}, {"beam_width": 1}], ids=str)
@pytest.mark.parametrize(
    ("fields", "text", "tokens", "reason"),
    [
        ({"stop": ["na ban"], "include_stop": True}, " banana ban", 2, FINISH_REASON_STOP),
        ({"stop": ["banana split"]}, " banana" * 4, 4, FINISH_REASON_LENGTH),
        ({"stop": ["ban"], "min_tokens": 2}, " banana banana ", 3, FINISH_REASON_STOP),
        ({"end_token_ids": [BANANA]}, "", 1, FINISH_REASON_STOP),
        ({"end_token_ids": [BANANA], "include_stop": True}, " banana", 1, FINISH_REASON_STOP),
        ({"logit_bias": {1: 100}}, "", 4, FINISH_REASON_LENGTH),
        (
            {"logit_bias": {1: 100}, "skip_special_tokens": False},
            "<|im_start|>" * 4,
            4,
            FINISH_REASON_LENGTH,
        ),
        ({"logit_bias": {1: 100}, "stop": ["<|im_start|>"]}, "", 1, FINISH_REASON_STOP),
        (
            {"logit_bias": {BANANA: 50, END: 100}, "min_tokens": 2},
            " banana banana",
            3,
            FINISH_REASON_STOP,
        ),
    ],
    ids=str,
)
def test_how_a_choice_ends(tiny, path, fields, text, tokens, reason):
    (choice,) = run(
        shared_engine(tiny), job(**{"logit_bias": {BANANA: 100}, "max_tokens": 4} | fields | path)
    )
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == (text, tokens, reason)


@pytest.mark.parametrize(
    ("tokens", "offsets"),
    [
        ([b"a", b"\xf0\x9f", b"\x99", b"\x83", b"b"], [0, 1, 1, 1, 2]),
        ([b" \xe9", b"\xaf\xa8\xe9", b"\xaf\xa8a", b"b"], [0, 1, 2, 4]),
        ([b"\xf0", b"a", b"\x83", b"\xf0", b"\xf0", b"b"], [0, 1, 2, 3, 4, 5]),
        ([b"s", b"t", b"", b"a", b"b"], [0, 1, 2, 2, 3]),
    ],
    ids=["an emoji", "tokens across characters", "invalid bytes", "a stop string's start"],
)
def test_a_tokens_offset_is_that_of_the_character_in_which_it_begins(tokens, offsets):
    matcher, held = StopStrings(["stop"], include=False), Held()
    for data, offset in zip(tokens, offsets, strict=True):
        assert held.offset_of(data) == offset
        held = matcher.feed(held, data, may_stop=True).held


def test_streamed_text_is_the_tokenizers_own_decoding(tiny):
    tokenizer = Tokenizer.from_file(f"{tiny}/tokenizer.json")
    for choice in run(
        shared_engine(tiny),
        job(n=16, temperature=2, seed=0, max_tokens=40, allowed_token_ids=range(400)),
    ):
        assert choice.text == tokenizer.decode(choice.token_ids)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    pieces = ["▁Hello", "<0xC3>", "<0xA9>", "▁", "a"]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    spelled = TokenBytes(tmp_path / "tokenizer.json", 0)
    assert b"".join(spelled[id_] for id_ in range(6)).decode() == " Helloé a"
