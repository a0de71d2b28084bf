"""Requests to which public servers gave wrong output, through admission and on the real model."""

from itertools import pairwise

import pytest

from admission.v1.generation_pb2 import FINISH_REASON_STOP
from tests.support.engines import add, run, run_all, shared_engine
from tests.support.models import BANANA, SMOL
from tests.support.requests import cases, judge

pytestmark = pytest.mark.hub

OUTPUTS = cases("outputs")
NEW, YORK, JERSEY, EXAGGERATED, APPLE = 1315, 2863, 12153, 24098, 11977


@pytest.fixture
def engine():
    return shared_engine(SMOL)


@pytest.fixture
def case(request, smol):
    """The job of the case that the test is named for, with some keys changed."""
    body = OUTPUTS[request.node.name.removeprefix("test_").replace("_", "-")]["body"]
    return lambda **changes: judge(body | changes, smol).job


def tokens(choices):
    return {token for choice in choices for token in choice.token_ids}


def test_bad_words_shared_first_token(engine, case):
    banned, control = (
        {pair for choice in choices for pair in pairwise(choice.token_ids)}
        for choices in run_all(engine, [case(), case(bad_words=None)])
    )
    assert {(NEW, YORK), (NEW, JERSEY)} <= control - banned


def test_bad_word_leading_space(engine, case):
    assert EXAGGERATED in tokens(run(engine, case(bad_words=None))) - tokens(run(engine, case()))


def test_bad_words_with_n(engine, case):
    choices = run(engine, case())
    assert len(choices) == 3
    assert BANANA in tokens(run(engine, case(bad_words=None))) - tokens(choices)


def test_beam_drops_masks(engine, case):
    beams = run(engine, case())
    assert [len(beam.token_ids) for beam in beams] == [4, 4]
    assert tokens(beams) <= {BANANA, APPLE}


def test_beam_ignores_stop(engine, case):
    assert "Friday" in run(engine, case(stop=None))[0].text
    beams = run(engine, case())
    assert not any("Friday" in beam.text for beam in beams)
    assert (FINISH_REASON_STOP, "Friday") in [
        (beam.finish_reason, beam.matched_stop) for beam in beams
    ]


def test_stop_across_token_boundary(engine, case):
    (choice,) = run(engine, case())
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == (
        " bana",
        2,
        FINISH_REASON_STOP,
    )


def test_stream_leaks_stop_prefix(engine, case):
    assert run(engine, case())[0].text == " app"


def test_stop_split_multibyte(engine, case):
    assert run(engine, case(stop=None))[0].token_ids[:3] == [180, 124, 118]
    (choice,) = run(engine, case())
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == ("", 3, FINISH_REASON_STOP)


def test_stream_replacement_char(engine, case):
    assert run(engine, case())[0].text == "🙃🙃🙃"


def test_seed_depends_on_batch(engine, case):
    (alone,) = run(engine, case())
    _, (beside_unseeded,), (beside_itself,) = run_all(
        engine, [case(seed=None), case(), case()], every=2
    )
    assert alone.token_ids == beside_unseeded.token_ids == beside_itself.token_ids


def test_cancel_leaves_sequence(engine, case):
    """The sampler's half. system/test_serving.py hangs up on a real service."""
    job_id = add(engine, case())
    assert len(engine.step()[0].deltas) == 2
    engine.cancel(job_id)
    assert [(each.gone, len(each.deltas)) for each in engine.step()] == [(True, 0)]
    assert engine.idle
    assert run(engine, case(max_tokens=2))


def test_no_case_lacks_a_test():
    assert {f"test_{name.replace('-', '_')}" for name in OUTPUTS} <= globals().keys()
