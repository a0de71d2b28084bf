"""Who is preempted for whom, and that nobody is preempted in vain."""

import pytest

from admission.scheduler.fit.preemption import fewest, in_victim_order
from admission.scheduler.ticket import MAX_ATTEMPTS, SLO, TenantSettings
from tests.scheduler.harness import Harness, request


def tiers(*sequences, **options):
    harness = Harness(*sequences, **options).configure("chat", priority=9)
    return harness.configure("five", priority=5, preemptible=True).configure("firm")


def test_victims_go_by_priority_and_then_by_the_work_that_is_lost():
    def running(priority, seconds, preemptible=True, **more):
        made = request(settings=TenantSettings(priority=priority, preemptible=preemptible), **more)
        made.engine_seconds = seconds
        return made

    order = [running(0, 5), running(0, 9), running(0, 1, attempt=MAX_ATTEMPTS), running(1, 0)]
    assert in_victim_order([running(-1, 0, preemptible=False), *reversed(order)]) == order


@pytest.mark.parametrize("needed", range(9))
@pytest.mark.parametrize("at_least", [0, 3])
def test_only_as_many_go_as_are_needed_and_none_if_all_are_too_few(needed, at_least):
    found = fewest([*range(7)], lambda gone: len(gone) >= needed, at_least)
    assert found == ([*range(max(needed, at_least))] if needed <= 7 else None)


@pytest.mark.parametrize("sequences", [(2,), (1, 1.5)])
def test_flex_goes_before_a_higher_priority_that_has_less_work_to_lose(sequences):
    harness = tiers(*sequences)
    flex = harness.submit("firm", 5000, flex=True)
    harness.wait(3)
    five, chat = harness.submit("five"), harness.submit("chat")
    harness.wait(1)
    assert (flex.preempted, five.preempted) == (True, False)
    harness.finish(flex)
    assert chat.started


def test_nobody_is_preempted_for_a_request_that_would_not_fit_anyway():
    harness = tiers(8)
    running = [harness.submit(tenant) for tenant in ["firm"] * 5 + ["five"] * 3]
    harness.submit("chat", sequences=4)
    harness.wait(5)
    assert not any(each.preempted for each in running)


def test_one_large_victim_makes_way_for_several_small_requests():
    harness = tiers(8)
    victims = [harness.submit("five", sequences=4) for _ in range(2)]
    waiting = [harness.submit("chat") for _ in range(3)]
    harness.wait(2)
    (victim,) = (each for each in victims if each.preempted)
    harness.finish(victim)
    assert all(each.started for each in waiting)


def test_a_long_prompt_that_an_slo_holds_back_starts_without_ending_the_work_below_it():
    harness = tiers(256, cache_tokens=10**6).configure("app", priority=7)
    outputs = [harness.submit("five", 100, 4000) for _ in range(100)]
    harness.configure("chat", priority=9, slo=SLO(1, 0.04)).submit("chat")
    long = harness.submit("app", 30_000)
    harness.wait(0.5)
    assert not long.started
    harness.wait(5)
    assert long.started
    assert not any(each.preempted for each in outputs)


def test_flex_gives_its_tenants_running_requests_back_for_another_engine():
    first = Harness(64).configure("a", max_running=2)
    second = Harness(64, tenants=first.tenants)
    flex = [first.submit("a", flex=True) for _ in range(2)]
    ordinary = second.submit("a")
    second.wait(1)
    (victim,) = (each for each in flex if each.preempted)
    first.finish(victim)
    assert ordinary.started
