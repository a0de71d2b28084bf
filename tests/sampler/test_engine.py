"""The engine stays steady: chunked prefill, a full house, and faults that stay in one job."""

import pytest
import torch

from sampler.decoding.sampled import SampledChoices
from sampler.engine import RELEASE_BYTES
from tests.support.engines import add, job, run, run_all, start


@pytest.fixture
def engine(tiny):
    return start(tiny, cache_tokens=9000)


@pytest.fixture
def step_sizes(engine, monkeypatch):
    sizes, prepare = [], engine.runner.prepare

    def counting(batch):
        sizes.append(len(batch.tokens))
        return prepare(batch)

    monkeypatch.setattr(engine.runner, "prepare", counting)
    return sizes


def test_a_full_context_prompt_shares_every_step_with_a_stream(engine, step_sizes):
    stream = add(engine, job(max_tokens=500, end_token_ids=[]))
    engine.step()
    long = add(engine, job([7] * 8191, max_tokens=1))
    steps = []
    while not steps or long not in steps[-1]:
        steps.append([progress.job_id for progress in engine.step() if progress.deltas])
    assert all(stream in step for step in steps)
    assert max(step_sizes) <= engine.prefill_budget + 1


def test_a_short_prompt_does_not_wait_for_a_long_one(engine):
    add(engine, job([7] * 8000))
    short = add(engine, job())
    assert [progress.job_id for progress in engine.step()] == [short]


@pytest.mark.parametrize("path", [{"n": 8, "temperature": 1}, {"beam_width": 8}], ids=str)
def test_a_prompt_is_computed_once_for_all_its_sequences(engine, step_sizes, path):
    run(engine, job([7] * 600, max_tokens=3, end_token_ids=[], **path))
    assert sum(step_sizes) == 600 + 8 * 2


def test_several_prompts_number_their_choices_in_order(engine):
    prompts = [[5, 6], [900], [40, 41, 42]]
    alone = [run(engine, job(prompt))[0].token_ids for prompt in prompts]
    assert [choice.token_ids for choice in run(engine, job(*prompts, n=2))] == [
        each for each in alone for _ in range(2)
    ]


@pytest.mark.parametrize(
    "fault", ["in the model", "in picking", "in the text", "not finite", "no room"]
)
def test_a_fault_ends_only_its_own_job(engine, monkeypatch, fault):
    if fault in ("in the model", "in picking") and engine.runner.device.type != "cpu":
        pytest.skip("a stray index breaks a CUDA context, and the process is replaced")
    expected = run(engine, job())
    faulty = {
        "in the model": job([10**6]),
        "in picking": job(logit_bias={10**8: 1}),
        "no room": job(max_tokens=10**6),
    }.get(fault, job([666], seed=13))
    if fault == "not finite":
        with torch.no_grad():
            engine.runner.network._embeddings[666] = torch.nan
    if fault == "in the text":
        advance = SampledChoices._advance
        monkeypatch.setattr(
            SampledChoices,
            "_advance",
            lambda self, picks: advance(self, picks[self.rules.job.seed :]),
        )
    assert run_all(engine, [job(), faulty, job()], every=2) == [expected, None, expected]
    # The slots that it wrote to now go to another job.
    assert run_all(engine, [job()] * 3) == [expected] * 3


def test_a_large_searchs_output_is_spread_over_steps(engine):
    add(engine, job(beam_width=16, n=16, max_tokens=40, logprobs=20, end_token_ids=[]))
    reports = []
    while not engine.idle:
        reports += engine.step()
    assert sum(len(each.deltas) for each in reports) == 16 * 40
    assert max(each.ByteSize() for each in reports) < 1.1 * RELEASE_BYTES
    assert [each.gone for each in reports] == [False] * (len(reports) - 1) + [True]
