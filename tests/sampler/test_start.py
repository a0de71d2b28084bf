"""A model that the engine would get wrong is refused at start-up, with the reason."""

from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from admission.process.errors import SetupError
from sampler.model import fused, sizing
from sampler.model.native import compiled
from sampler.model.network import layers_of
from sampler.model.operations import Norm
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
    cache = sum(tensor.nbytes for tensor in engine.runner.cache.keys + engine.runner.cache.values)
    layers = layers_of(engine.runner.network, engine.runner.device)
    config = transformers.AutoConfig.from_pretrained(tiny)
    scratch = sizing.scratch_bytes(config, layers, engine.prefill_budget, 64, hello.context_tokens)
    assert 0.8 * free < cache + scratch < free


def test_a_fast_path_that_fails_its_trial_is_named_and_left(tiny, monkeypatch, caplog):
    expected = run(start(tiny), job())
    monkeypatch.setattr(fused, "_norm", lambda module: Norm(module.weight, epsilon=1.0))
    engine, hello = start_engine(Options(tiny, device=DEVICE, cache_tokens=99))
    assert "can't use fused layers" in caplog.text
    assert "differ from transformers' own" in caplog.text
    assert "transformers' layers" in hello.hardware
    assert run(engine, job()) == expected


def test_without_a_compiler_it_says_so_and_runs(tiny, monkeypatch, caplog):
    expected = run(start(tiny, device="cpu"), job())
    caplog.set_level("INFO")
    monkeypatch.setenv("CC", "no-such-compiler")
    compiled.cache_clear()
    engine, hello = start_engine(Options(tiny, device="cpu", cache_tokens=99))
    assert "no-such-compiler" in caplog.text
    assert "uses fused layers, portable attention, since a faster way failed" in caplog.text
    assert "fused layers, portable attention" in hello.hardware
    assert run(engine, job()) == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_runs_on_the_fastest_path(tmp_path, dtype, caplog):
    engine = start(make_tiny(tmp_path, initializer_range=0.05), dtype=dtype)
    assert "can't use" not in caplog.text
    assert len(run(engine, job(beam_width=2, end_token_ids=[]))[0].token_ids) == 16
