"""Pages are shared where that changes nothing, and what the ledger admits always fits."""

import random

import pytest

from tests.support.engines import add, job, run, run_all, start

PREFIX = random.Random(0).choices(range(3, 999), k=600)


@pytest.fixture
def engine(tiny):
    return start(tiny)


def cached_tokens(engine, *jobs):
    counts = {add(engine, each): 0 for each in jobs}
    while not engine.idle:
        for progress in engine.step():
            counts[progress.job_id] += progress.cached_tokens
    return list(counts.values())


def test_a_prefix_serves_its_own_tenant_and_no_other(engine):
    def ask(tenant, prompt):
        return cached_tokens(engine, job(prompt, tenant=tenant))[0]

    assert ask("a", PREFIX) == 0
    assert ask("b", PREFIX) == 0
    assert ask("a", [*PREFIX[:500], 1, 1]) == 496
    # The same tokens after another beginning, and a prompt whose last token must be computed.
    assert ask("a", [1, *PREFIX[1:]]) == 0
    assert ask("a", PREFIX[:32]) == 16


def test_prompts_that_arrive_together_compute_their_prefix_once(engine):
    counts = cached_tokens(engine, *(job([*PREFIX, n]) for n in range(5)))
    assert sum(counts) == 4 * 592


def test_the_longest_unused_prefix_gives_way(tiny):
    engine = start(tiny, cache_tokens=1400, max_sequences=1)
    first, second, third = ([n, *PREFIX] for n in range(3))
    counts = [
        cached_tokens(engine, job(p))[0] for p in (first, second, first, third, first, second)
    ]
    assert counts[:5] == [0, 0, 592, 0, 592]
    assert 0 < counts[5] < 592


def test_a_cancel_leaves_its_follower_to_finish_the_prefix(engine):
    expected = run(engine, job(PREFIX, tenant="other"))
    leader = add(engine, job(PREFIX))
    engine.step()
    engine.cancel(leader)
    assert run(engine, job(PREFIX)) == expected


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("seed", range(3))
def test_a_full_house_of_overlapping_jobs_makes_what_each_makes_alone(tiny, windowed, window, seed):
    choose, model = random.Random(seed), windowed if window else tiny
    jobs, tokens, sequences = [], 0, 0
    for n in range(8):
        prompt = PREFIX[: choose.choice([15, 31, 300, 303, 600])] + [7] * choose.choice([0, 16, 48])
        width, most = choose.choice([1, 2, 9]), choose.choice([2, 18])
        how = choose.choice([{"beam_width": width}, {"n": width, "temperature": 1, "seed": n}])
        jobs.append(job(prompt, max_tokens=most, end_token_ids=[], **how))
        tokens, sequences = tokens + len(prompt) + width * most, sequences + width
    engine = start(model, cache_tokens=tokens, max_sequences=sequences)

    def outputs(results):
        return [[choice.token_ids for choice in choices] for choices in results]

    shared = outputs(run_all(engine, jobs, every=seed))
    for n, each in enumerate(jobs):
        each.tenant = str(n)
    assert outputs(run_all(engine, jobs)) == shared
    assert outputs(run(engine, each) for each in jobs) == shared


def test_the_most_wasteful_jobs_fit_the_room(tiny):
    """Each sequence copies an almost full page, and then begins another."""
    engine = start(tiny, cache_tokens=15 + 128 * 3)
    choices = run(engine, job([9] * 15, n=128, temperature=1, max_tokens=3, end_token_ids=[]))
    assert [len(choice.token_ids) for choice in choices] == [3] * 128
