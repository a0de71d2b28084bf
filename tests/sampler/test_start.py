"""A model that the engine would get wrong is refused at start-up, with the reason."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from admission.errors import SetupError
from sampler.model import sizing
from sampler.options import Options
from sampler.start import start_engine
from tests.support.engines import DEVICE, job, run, start
from tests.support.models import make_tiny


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma2", {}, "soft-capped"),
        ("gpt_oss", {"num_local_experts": 4}, "sinks"),
        ("bloom", {}, "can't run this bloom"),
        ("mamba", {}, "can't run this mamba"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "can't run this lfm2"),
    ],
)
def test_an_architecture_that_would_go_wrong(tmp_path, kind, changes, reason):
    with pytest.raises(SetupError, match=reason):
        start(make_tiny(tmp_path, kind, **changes))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"context_tokens": 9000}, "only 8192 positions"),
        ({"cache_tokens": 10**13}, "lower --cache-tokens"),
        ({"device": "cuda:99"}, "not usable"),
        ({"device": "abacus"}, "not usable"),
    ],
)
def test_options_that_cannot_be_met(tiny, options, reason):
    with pytest.raises(SetupError, match=reason):
        start(tiny, **options)


def test_weights_that_are_incomplete_or_missing(tmp_path):
    file = Path(make_tiny(tmp_path), "model.safetensors")
    save_file(
        {name: each for name, each in load_file(file).items() if "layers.1.mlp" not in name}, file
    )
    with pytest.raises(SetupError, match=r"lack model\.layers\.1\.mlp"):
        start(str(tmp_path))
    file.unlink()
    with pytest.raises(SetupError, match="no safetensors"):
        start(str(tmp_path))


def test_the_cache_takes_what_the_largest_step_leaves(tiny, monkeypatch):
    free = 400 << 20
    monkeypatch.setattr(sizing, "free_bytes", lambda _device: free)
    engine, hello = start_engine(Options(tiny, device=DEVICE, max_sequences=64))
    cache = sum(tensor.nbytes for tensor in engine.cache.keys + engine.cache.values)
    assert 0.8 * free < cache + sizing.scratch_bytes(engine.runner, 64, hello.context_tokens) < free


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_runs(tmp_path, dtype):
    engine = start(make_tiny(tmp_path, initializer_range=0.05), dtype=dtype)
    assert len(run(engine, job(beam_width=2, end_token_ids=[]))[0].token_ids) == 16
