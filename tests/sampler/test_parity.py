"""In float32 the engine makes what transformers' `generate` makes."""

import functools
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from admission.model.checkpoint import locate
from sampler.model.fused import FusedNetwork
from tests.support.engines import DEVICE, job, run, run_all, shared_engine
from tests.support.models import GPT2, SMOL, make_tiny

RANDOM_WEIGHTS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 7}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
}
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Hi",
    "Monday, Tuesday, Wednesday, " * 50,
    "Once the rain had stopped, the children ran down to the river, where",
]


@pytest.fixture(
    scope="module",
    params=[*RANDOM_WEIGHTS, *(pytest.param(name, marks=pytest.mark.hub) for name in (SMOL, GPT2))],
)
def model(request, tmp_path_factory):
    if request.param not in RANDOM_WEIGHTS:
        return request.param
    kind, changes = RANDOM_WEIGHTS[request.param]
    return make_tiny(tmp_path_factory.mktemp("model"), kind, **changes)


@functools.lru_cache(1)
def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").to(DEVICE)


def prompts_for(model):
    tokenizer = Tokenizer.from_file(str(locate(model, None) / "tokenizer.json"))
    return [tokenizer.encode(text).ids[:300] for text in TEXTS]


def generate(model, prompt, ends, **options):
    ids = torch.tensor([prompt], device=DEVICE)
    return reference(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        eos_token_id=ends,
        pad_token_id=ends[0],
        return_dict_in_generate=True,
        **options,
    )


def output_of(sequence, prompt, ends):
    tokens = sequence.tolist()[len(prompt) :]
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in ends), None)]


def test_greedy_output_is_the_same_alone_and_in_a_changing_batch(model, caplog):
    engine, prompts = shared_engine(model), prompts_for(model)
    assert isinstance(engine.runner.network, FusedNetwork) == (model != GPT2)
    assert "can't use" not in caplog.text
    ends, lengths = [reference(model).config.eos_token_id], [20, 9, 14, 12, 5]
    expected = [
        output_of(generate(model, prompt, ends, max_new_tokens=length).sequences[0], prompt, ends)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    jobs = [
        job(prompt, max_tokens=length, end_token_ids=ends)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    assert [run(engine, each)[0].token_ids for each in jobs] == expected
    assert [choices[0].token_ids for choices in run_all(engine, jobs, every=3)] == expected


def assert_same_beams(
    model, prompt, ends, width, max_tokens, length_penalty=1.0, min_tokens=0, repetition_penalty=1.0
):
    shared = {"length_penalty": length_penalty, "repetition_penalty": repetition_penalty}
    expected = generate(
        model,
        prompt,
        ends,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        min_new_tokens=min_tokens,
        output_scores=True,
        **shared,
    )
    search = job(
        prompt,
        beam_width=width,
        n=width,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        end_token_ids=ends,
        **shared,
    )
    beams, _ = run_all(shared_engine(model), [search, job(max_tokens=5, temperature=1)])
    assert [beam.token_ids for beam in beams] == [
        output_of(each, prompt, ends) for each in expected.sequences
    ]
    assert [beam.beam_score for beam in beams] == pytest.approx(
        expected.sequences_scores.tolist(), rel=1e-3, abs=1e-3
    )
    return beams


def test_beams_are_the_same(model):
    ends = [reference(model).config.eos_token_id]
    assert_same_beams(model, prompts_for(model)[4], ends, width=4, max_tokens=10)


@pytest.mark.parametrize("seed", range(30))
def test_beams_are_the_same_when_many_end_early(small_vocabulary, seed):
    choose = random.Random(seed)
    assert_same_beams(
        small_vocabulary,
        # The padding token has a blank embedding, after which every token ties.
        prompt=choose.choices(range(3, 24), k=choose.randint(1, 9)),
        ends=choose.sample(range(24), choose.randint(1, 3)),
        width=choose.randint(2, 5),
        max_tokens=choose.randint(3, 14),
        length_penalty=choose.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
        min_tokens=choose.choice([0, 2]),
        repetition_penalty=choose.choice([1.0, 1.3]),
    )


def test_logprobs_are_the_models_own(tiny):
    prompt = [9, 400, 31]
    (choice,) = run(
        shared_engine(tiny),
        job(prompt, max_tokens=4, logprobs=3, logit_bias={77: 100}, temperature=0.5),
    )
    logits = reference(tiny)(torch.tensor([prompt + [77] * 3], device=DEVICE)).logits[0, 2:]
    for reported, expected in zip(choice.logprobs, logits.log_softmax(1), strict=True):
        assert reported.chosen.logprob == pytest.approx(expected[77].item(), abs=1e-3)
        assert [other.token_id for other in reported.alternatives] == expected.topk(
            3
        ).indices.tolist()
