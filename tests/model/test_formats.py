"""Models that come without the usual config or tokenizer.json."""

import base64
import json
import shutil
import sys
from importlib.resources import files

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from admission.model import load_model
from tests.support.models import copy_tokenizer
from tests.support.requests import judge

TEXT = "Zürich's river, 河 12345\n\tdone"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 100}')
    return tmp_path


def write_tiktoken(folder):
    pieces = [bytes([n]) for n in range(256)] + [
        b"ri",
        b"ve",
        b"rive",
        b"river",
        b"12",
        b"123",
        b"34",
    ]
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config = {
        "added_tokens_decoder": {"300": {"content": "<|im_end|>"}},
        "chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_gemma_3s_sparse_config_gets_the_defaults_that_transformers_gives_it(tmp_path):
    import transformers

    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "mm_tokens_per_image": 256, "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    copy_tokenizer(tmp_path)
    ours, theirs = (
        load_model(str(tmp_path)),
        transformers.AutoConfig.from_pretrained(tmp_path).text_config,
    )
    assert (ours.vocabulary, ours.context_tokens) == (
        theirs.vocab_size,
        theirs.max_position_embeddings,
    )


def test_a_tiktoken_file_counts_chats_exactly(folder):
    write_tiktoken(folder)
    model = load_model(str(folder))
    assert model.tokenizer.encode("river1234<|im_end|>") == [259, 261, ord("4"), 300]
    body = {"messages": [{"role": "user", "content": "river"}] * 3, "max_tokens": 1}
    cost = judge(body, model, guard=True).passed.cost
    assert (cost.prompt_tokens, cost.estimated) == (6, False)


def test_a_tekken_file_encodes_as_mistrals_library_does(folder):
    shutil.copyfile(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    theirs = Tekkenizer.from_file(folder / "tekken.json").encode(TEXT, bos=True, eos=False)
    assert load_model(str(folder)).tokenizer.encode_within(TEXT, 99, framed=True).ids == theirs


@pytest.mark.parametrize("cause", ["has none of", r"llm-admission[tiktoken]", "is unreadable"])
def test_a_tokenizer_that_cannot_be_loaded_is_named_and_estimated(
    folder, caplog, monkeypatch, cause
):
    if "tiktoken" in cause:
        write_tiktoken(folder)
        monkeypatch.setitem(sys.modules, "tiktoken", None)
    elif "unreadable" in cause:
        (folder / "tokenizer.json").write_text("{}")
    model = load_model(str(folder))
    assert cause in caplog.text
    assert str(folder) in caplog.text
    body = {"prompt": "word " * 50, "max_tokens": 1, "bad_words": ["a"]}
    assert judge(body, model, guard=True).passed.cost.estimated
    limited = judge(body, model, guard=True, policy="limits: {prompt_tokens: 20}")
    assert limited.bounds == ["prompt_tokens"]
