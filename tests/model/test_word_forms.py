import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from admission.model.tokenizer import Tokenizer

PIECES = ["▁", "\n", "a", "h", "i", "hi", "▁hi"]


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_a_tokenizer_that_adds_a_space_still_gives_the_bare_form(tmp_path, style):
    vocabulary = {piece: id_ for id_, piece in enumerate(PIECES)}
    built = tokenizers.Tokenizer(models.BPE(vocabulary, [("h", "i"), ("▁", "hi")]))
    if style == "metaspace":
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        built.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    built.save(str(tmp_path / "tokenizer.json"))
    forms = Tokenizer(tmp_path).bare_and_spaced("hi")
    assert forms == ([vocabulary["hi"]], [vocabulary["▁hi"]])
