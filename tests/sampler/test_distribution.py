"""Every filter and penalty, against a plain float64 reference."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from sampler.decoding.rules import Rules
from sampler.decoding.sequence import Sequence
from tests.support.engines import DEVICE, job, pick_tokens, run, run_all, shared_engine

VOCABULARY, DRAWS = 300, 10_000
PROMPT, OUTPUT = [1, 2, 3, 3], [3, 4, 4, 4, 5]
LOGITS = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)
LOGITS[:8] = [4.1, 3.5, -1.0, 4.6, 5.0, 3.1, 3.8, 2.0]
EVERYTHING = {
    "temperature": 1.4,
    "min_p": 0.002,
    "top_p": 0.93,
    "logit_bias": {9: 4.0, 0: -1.0},
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.4,
    "banned": [[6], [5, 7]],
    "allowed_token_ids": range(250),
}
SETTINGS = [
    {},
    {"temperature": 0.3},
    {"temperature": 2.0},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 64, "temperature": 2.0},
    {"top_k": 65, "temperature": 2.0},
    {"top_p": 0.5},
    {"top_p": 1e-30},
    {"min_p": 0.1},
    {"min_p": 1.0},
    {"top_k": 10, "top_p": 0.8},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5},
    {"frequency_penalty": 0.7},
    {"presence_penalty": 1.5},
    {"logit_bias": {20: 6.0, 4: -100.0}},
    {"allowed_token_ids": [2, 7, 100]},
    {"min_tokens": 6, "end_token_ids": [0, 4]},
    {"min_tokens": 5, "end_token_ids": [0, 4]},
    EVERYTHING,
    EVERYTHING | {"top_k": 30},
    EVERYTHING | {"top_k": 90},
]


def reference(asked):
    scores = {token: float(LOGITS[token]) for token in asked.allowed_token_ids or range(VOCABULARY)}
    for token in scores:
        scores[token] += asked.logit_bias.get(token, 0)
        if token in PROMPT + OUTPUT:
            scores[token] *= asked.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        if token in OUTPUT:
            scores[token] -= OUTPUT.count(token) * asked.frequency_penalty + asked.presence_penalty
        ends_early = token in asked.end_token_ids and len(OUTPUT) < asked.min_tokens
        if ends_early or any([*OUTPUT, token][-len(ban.ids) :] == ban.ids for ban in asked.banned):
            scores[token] = -math.inf

    weights = {token: math.exp(score / asked.temperature) for token, score in scores.items()}
    ranked = sorted(weights, key=weights.get, reverse=True)
    ranked = [token for token in ranked if weights[token] >= asked.min_p * weights[ranked[0]]]
    ranked = ranked[: asked.top_k or None]
    kept, mass = [], 0
    while ranked[len(kept) :] and mass < asked.top_p * sum(map(weights.get, ranked)):
        kept.append(ranked[len(kept)])
        mass += weights[kept[-1]]
    return {token: weights[token] / mass for token in kept if weights[token]}


def row(rules, key):
    return Sequence(rules, np.unique(PROMPT), OUTPUT, Counter(OUTPUT), key=int(key))


def picked(rows):
    logits = torch.tensor(LOGITS, device=DEVICE).repeat(len(rows), 1)
    return [int(pick.tokens[0]) for pick in pick_tokens(logits, rows).to_host()]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_each_token_has_the_references_probability(setting):
    rules = Rules(job(**{"temperature": 1} | setting), None)
    keys = np.random.default_rng(2).integers(2**63, size=DRAWS)
    counts = Counter(picked([row(rules, key) for key in keys]))
    expected = reference(rules.job)
    assert counts.keys() <= expected.keys()
    for token, chance in expected.items():
        deviation = math.sqrt(DRAWS * chance * (1 - chance))
        assert abs(counts[token] - DRAWS * chance) < 4 * deviation + 3, token


@pytest.mark.parametrize("setting", [{}, {"top_p": 0.9}, {"top_k": 50}], ids=str)
def test_rounding_in_the_logits_changes_no_pick(setting):
    noise = np.random.default_rng(3)
    rules = Rules(job(temperature=1, **setting), None)
    rows = [row(rules, key) for key in noise.integers(2**63, size=300)]
    logits = noise.normal(0, 2, (300, 50_257))
    first, second = (
        [int(pick.tokens[0]) for pick in pick_tokens(each.float().to(DEVICE), rows).to_host()]
        for each in torch.tensor(logits + noise.normal(0, 1e-5, (2, *logits.shape)))
    )
    assert first == second


@pytest.mark.parametrize("size", [49_152, 50_257])
def test_top_k_finds_the_best_wherever_they_lie_in_a_large_vocabulary(size):
    torch.manual_seed(0)
    logits = torch.randn(size, device=DEVICE)
    # Some at the very end, some side by side, and some at even distances.
    logits[-3:], logits[70:80], logits[5::4096] = 9.0, 9.1, 9.2
    rules = Rules(job(temperature=1e6, top_k=64), None)
    rows = [row(rules, key) for key in np.random.default_rng(4).integers(2**63, size=800)]
    picks = pick_tokens(logits.repeat(len(rows), 1), rows).to_host()
    assert {int(pick.tokens[0]) for pick in picks} == set(logits.topk(64).indices.tolist())


def test_no_row_changes_anothers_pick():
    settings = [*SETTINGS, {"temperature": 0}, {"beam_width": 3}, {"logprobs": 5}]
    draws = np.random.default_rng(1)
    rows = [
        row(Rules(job(**{"temperature": 1} | each), None), draws.integers(2**63))
        for each in settings * 4
    ]
    assert picked(rows) == [picked([each])[0] for each in rows]


def test_each_seeded_choice_has_its_own_stream(tiny):
    engine = shared_engine(tiny)

    def sampled(**fields):
        return job(temperature=1, max_tokens=8, allowed_token_ids=range(10, 40), **fields)

    alone = [run(engine, sampled(seed=seed))[0].token_ids for seed in (-3, -2, -1)]
    _, together, _ = run_all(
        engine, [sampled(n=4), sampled(seed=-3, n=3), sampled(seed=-3, top_k=3)], every=2
    )
    assert [choice.token_ids for choice in together] == alone
    assert len(set(map(tuple, alone))) == 3


def test_unseeded_choices_differ(tiny):
    choices = run(shared_engine(tiny), job(temperature=2, n=4))
    assert len({tuple(choice.token_ids) for choice in choices}) == 4
