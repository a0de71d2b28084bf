"""A history that is sent again is not tokenized again, and counts the same."""

from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from admission.model import history

PIECES = [" ", "\n", "word", " river", "7", "河", "<|im_end|>", "<|im_start|>", "<|im_"]


def turns(count):
    return "".join(f"<|im_start|>user\n{f'Turn {n}. ' * 300}<|im_end|>\n" for n in range(count))


@given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 2, 700])), max_size=12))
def test_the_count_is_that_of_the_whole_text(smol, runs):
    text = "".join(piece * count for piece, count in runs)
    length = len(smol.tokenizer.encode(text))
    for _ in range(2):
        assert smol.tokenizer.count_chat(text, length, "a") == ([], length, True)
    assert length // 3 <= smol.tokenizer.count_chat(text, length // 3, "b").length <= length


def test_only_the_new_turn_is_tokenized_and_only_for_the_same_tenant(smol, monkeypatch):
    spy = Mock(wraps=smol.tokenizer.encoder)
    monkeypatch.setattr(smol.tokenizer, "encoder", spy)

    def share_tokenized(text, tenant):
        spy.reset_mock()
        smol.tokenizer.count_chat(text, 10**6, tenant)
        return sum(len(call.args[0]) for call in spy.encode.call_args_list) / len(text)

    assert share_tokenized(turns(50), "first") == 1
    assert share_tokenized(turns(51), "first") < 0.05
    assert share_tokenized(turns(51), "second") == 1


def test_the_oldest_stretch_is_forgotten(monkeypatch):
    monkeypatch.setattr(history, "MOST_STRETCHES", 2)
    counts = history.History([])
    for key in (b"a", b"b", b"c"):
        counts.remember(key, 1)
    assert [counts.recall(key) for key in (b"a", b"b", b"c")] == [None, 1, 1]
