"""The window against a simulated engine, whose page may lag."""

import random
import socket
from collections import deque
from statistics import mean

import pytest

from admission.backends.external.metrics_page import Load, MetricsPage, PageLost, parse
from admission.backends.external.window import BLIND, FIRST, Window
from tests.support.upstream import Upstream

TICK = 0.1


def simulate(capacity, replicas, lag_seconds, seconds=120):
    """After a minute: how full the engine is, how many wait in it, and each replica's share."""
    chance = random.Random(0)
    windows, running, waiting = [Window() for _ in range(replicas)], [], deque()
    pages, made, samples = deque(maxlen=int(lag_seconds / TICK) + 1), 0, []
    for tick in range(int(seconds / TICK)):
        now = tick * TICK
        running = [(owner, end) for owner, end in running if end > now]
        used = [sum(o == r for o, _ in running) + waiting.count(r) for r in range(replicas)]
        for replica, window in enumerate(windows):
            if pages and (window.growing or tick % 5 == replica):
                window.follow(pages[0], used[replica], True, now)
            waiting += [replica] * (max(1, round(window.size)) - used[replica])
        while waiting and len(running) < capacity:
            running.append((waiting.popleft(), now + chance.uniform(1, 9)))
        made += len(running)
        pages.append(Load(len(running), len(waiting), made=made))
        samples.append((len(running), len(waiting), *used))
    full, queued, *shares = map(mean, zip(*samples[int(60 / TICK) :], strict=True))
    return full / capacity, queued, [share / sum(shares) for share in shares]


@pytest.mark.parametrize("lag_seconds", [0, 2])
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("capacity", [4, 16, 256])
def test_the_engine_stays_full_and_the_waiting_happens_here(capacity, replicas, lag_seconds):
    full, queued, shares = simulate(capacity, replicas, lag_seconds)
    assert full > (0.93 if lag_seconds else 0.99)
    assert queued < 2 * replicas + (0.2 if lag_seconds else 0.02) * capacity
    assert min(shares) > 0.5 / replicas


@pytest.mark.parametrize("load", [Load(4, 0), Load(4, 50)])
def test_a_frozen_page_moves_the_window_once(load):
    window, sizes = Window(), set()
    for second in range(100):
        window.follow(load, window.size, True, second)
        sizes.add(window.size)
    assert len(sizes) == 1


def test_a_full_cache_stops_growth():
    window = Window()
    window.follow(Load(4, 0, cache=0.99), 4, True, 0)
    assert window.size == FIRST


def test_without_a_page_an_unexplored_engine_is_not_throttled_and_a_known_one_is_not_flooded():
    unexplored, known = Window(), Window()
    known.follow(Load(3, 1), 4, True, 0)
    for window in (unexplored, known):
        window.go_blind(None)
    assert (unexplored.size, known.size) == (BLIND, 4)


def test_both_engines_pages_are_read():
    vllm = """# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0"} 3.0
vllm:num_requests_running{engine="1"} 4.0
vllm:num_requests_waiting{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
"""
    sglang = "sglang:num_running_reqs 7\nsglang:num_queue_reqs 2\nsglang:token_usage 0.5\n"
    assert parse(vllm) == parse(sglang) == Load(7, 2, 0.5)
    with pytest.raises(PageLost):
        parse("<html>")


async def test_the_load_is_summed_over_every_address_of_the_name(monkeypatch):
    with Upstream() as first, Upstream(host="127.0.0.2", port=first.server_port) as second:
        first.running, second.running, second.waiting = 1, 2, 5
        resolve = socket.getaddrinfo
        hosts = {"engine.test": ["127.0.0.1", "127.0.0.2"]}
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda name, *rest: [a for h in hosts.get(name, [name]) for a in resolve(h, *rest)],
        )
        page = MetricsPage(f"http://engine.test:{first.server_port}/metrics")
        assert await page.read() == Load(3, 5, addresses=2)
        second.page = "gone"
        assert await page.read() == Load(1, 0)
        await page.close()


def test_a_guess_ends_when_the_page_is_back():
    window = Window()
    window.go_blind(None)
    assert window.size == 64
    window.see_again(used=9)
    assert window.size == 9
