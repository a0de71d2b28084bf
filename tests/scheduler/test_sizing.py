"""An autoscaler that follows `wanted`, before simulated engines that take a minute to load."""

import pytest

from tests.scheduler.simulation import World
from tests.scheduler.test_targets import on_time, people, wanting

pytestmark = pytest.mark.slow


def follow(world, seconds):
    """Returns what was wanted, every 15 seconds."""
    asked, history = len(world.engines), []
    for _ in range(seconds // 15):
        history.append(world.run(15).scheduler.autoscaling.wanted_replicas)
        while asked < history[-1]:
            asked += 1
            world.after(60, world.add_engine)
    return history


@pytest.mark.parametrize(("terms", "rate"), [(wanting(40), 12), ({}, 20)])
def test_following_it_from_zero_settles_on_enough_replicas(terms, rate):
    world = World({"chat": terms}, 256, 450_000, engines=0, patience=30)
    world.refuses = True
    history = follow(people(world, 480, rate), 300)
    world.calls.clear()
    history += follow(world, 180)
    assert history[0] == 1
    # The backlog that waits for the first replica may call for one too many, but only once.
    peak = history.index(max(history))
    assert history[:peak] == sorted(history[:peak])
    assert history[peak:] == sorted(history[peak:], reverse=True)
    assert len(set(history[-4:])) == 1
    assert 2 <= history[-1] <= 4
    assert on_time(world, 40 if terms else 1) > 0.95
