"""When a request that would rather be refused than be late is refused, and when it is not."""

import pytest

from admission.scheduler.ticket import SLO
from tests.scheduler.harness import Harness


def busy(slo, sequences=256):
    """The step model is taken as fitted, and preemptible work runs."""
    harness = Harness(sequences).configure("chat", priority=1, slo=slo)
    harness.configure("batch", preemptible=sequences > 1).scheduler.model.fitted = True
    harness.batch = [harness.submit("batch", 100, 10_000) for _ in range(min(sequences, 40))]
    return harness


@pytest.mark.parametrize(
    ("slo", "prompt_tokens"), [(SLO(2, 0.04), 50_000), (SLO(10), 110_000), (SLO(1, 0.001), 100)]
)
def test_a_request_that_cannot_be_on_time_preempts_nobody_and_leaves_soon(slo, prompt_tokens):
    harness = busy(slo)
    doomed = harness.submit("chat", prompt_tokens, sheds_late=True)
    harness.wait(1)
    assert doomed.refused_at
    assert not any(each.preempted for each in harness.batch)


@pytest.mark.parametrize(("has_fallback", "seconds"), [(False, 9), (True, 5)])
def test_it_waits_for_a_slot_while_it_can_be_on_time_and_leaves_a_fallback_some_time(
    has_fallback, seconds
):
    harness = busy(SLO(10), sequences=1)
    waiting = harness.submit("chat", sheds_late=True, has_fallback=has_fallback)
    harness.wait(10)
    assert waiting.refused_at == pytest.approx(seconds, abs=0.1)


def test_without_a_ttft_a_wait_for_a_slot_is_never_late():
    harness = busy(SLO(tpot_seconds=0.04), sequences=1)
    waiting = harness.submit("chat", sheds_late=True)
    harness.wait(10)
    assert waiting.refused_at is None


@pytest.mark.parametrize("seconds", [3, 3.05, 3.1, 3.15])
def test_a_reload_that_removes_the_target_refuses_nobody_who_waits(seconds):
    harness = busy(SLO(30), sequences=1)
    waiting = harness.submit("chat", sheds_late=True)
    harness.wait(seconds)
    harness.configure("chat", priority=1).wait(30)
    assert waiting.refused_at is None
