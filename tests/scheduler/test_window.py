"""The window against a simulated engine, whose page may lag."""

import random
import socket
from collections import deque
from statistics import mean
from unittest.mock import Mock

import pytest

from admission.engines.external import metrics_page
from admission.engines.external.client import EngineClient, EngineKey
from admission.engines.external.follower import read_every_address
from admission.engines.external.metrics_page import Load, PageLost, parse, together
from admission.scheduler.window import FIRST, USUAL, Demand, Window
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
                window.follow(pages[0], Demand(used[replica]), now)
            waiting += [replica] * (window.size - used[replica])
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
        window.follow(load, Demand(window.size), second)
        sizes.add(window.size)
    assert len(sizes) == 1


def test_a_full_cache_stops_growth():
    window = Window()
    window.follow(Load(4, 0, cache=0.99), Demand(4), 0)
    assert window.size == FIRST


def test_without_a_page_an_unexplored_engine_is_not_throttled_and_a_known_one_is_not_flooded():
    unexplored, known = Window(), Window()
    for made in (1, 2, 3):
        known.follow(Load(3, 1, made=made), Demand(4), 0)
    for window in (unexplored, known):
        window.go_blind(None)
    assert (unexplored.size, known.size) == (USUAL / 4, 4)


def test_an_engine_that_refuses_is_full_at_what_it_ran():
    window = Window(40)
    window.follow(Load(20, 0), Demand(20, short=False), 0)
    window.see_refusal(3, 0)
    assert window.size == 40
    window.see_refusal(20, 0)
    for second in range(1, 20):
        window.follow(Load(20, 0, made=second), Demand(20), second)
    assert window.size == 20


PAGES = {
    "vLLM's data-parallel ranks, and its deferred requests": (
        """# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0"} 3.0
vllm:num_requests_running{engine="1"} 4.0
vllm:num_requests_waiting{engine="0"} 9.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 7.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:cache_config_info{engine="0",kv_cache_size_tokens="1000"} 1.0
vllm:cache_config_info{engine="1",kv_cache_size_tokens="1000"} 1.0
vllm:prompt_tokens_total{engine="0"} 30
vllm:prompt_tokens_total{engine="1"} 12
vllm:prefix_cache_queries_total{engine="0"} 90
vllm:prefix_cache_hits_total{engine="0"} 12
vllm:external_prefix_cache_hits_total{engine="0"} 4
vllm:generation_tokens_total{engine="0"} +Inf
""",
        Load(7, 2, 0.5, 0, 2000, 42, begun=74),
    ),
    "SGLang's rows for each priority and tensor-parallel rank": (
        """sglang:num_running_reqs{priority="",tp_rank="0"} 7
sglang:num_running_reqs{priority="",tp_rank="1"} 7
sglang:num_running_reqs{priority="1",tp_rank="0"} 3
sglang:num_running_reqs{priority="2",tp_rank="0"} 4
sglang:num_queue_reqs 2
sglang:token_usage 0.5
sglang:max_total_num_tokens 2000
sglang:generation_tokens_total 1
sglang:realtime_tokens_total{mode="decode",tp_rank="0"} 50
sglang:realtime_tokens_total{mode="prefill_compute",tp_rank="0"} 30
sglang:realtime_tokens_total{mode="prefill_cache",tp_rank="0"} 10
""",
        Load(7, 2, 0.5, 50, 2000, 40, 10),
    ),
    "llama.cpp": (
        """llamacpp:requests_processing 7
llamacpp:requests_deferred 2
llamacpp:tokens_predicted_total 5
""",
        Load(7, 2, made=5),
    ),
}


@pytest.mark.parametrize("engine", PAGES)
def test_each_engines_page_is_read(engine):
    page, load = PAGES[engine]
    ranks = parse(page + 'vllm:lora_requests_info{max_lora="2"} 1e9\n')
    assert together(ranks)._replace(parts=1) == load._replace(adapters=2 * len(ranks))


@pytest.mark.parametrize(
    "row",
    [
        'vllm:lora_requests_info{{max_lora="2",running_lora_adapters="a{}"}} 1e9\n',
        'sglang:num_running_reqs{{priority="{}"}} 1\n',
    ],
)
def test_rows_that_pile_up_in_an_engine_never_reach_the_parser(row, monkeypatch):
    parser = Mock(wraps=metrics_page.text_string_to_metric_families)
    monkeypatch.setattr(metrics_page, "text_string_to_metric_families", parser)
    rows = "".join(map(row.format, range(-1000, 1000)))
    (load,) = parse(f'sglang:num_running_reqs{{priority=""}} 7\n{rows}sglang:num_queue_reqs 3')
    assert (load.running, load.waiting, load.adapters) == (7, 3, 2 * ("lora" in row))
    assert parser.call_args.args[0].count("\n") <= 3


def test_a_page_with_too_many_rows_of_any_other_metric_is_lost():
    with pytest.raises(PageLost, match="over 1024 rows of vllm:num_requests_running"):
        parse("".join(f'vllm:num_requests_running{{user="{n}"}} 1\n' for n in range(2000)))


@pytest.mark.parametrize("busy", [[], [1], [0, 10], range(12)])
def test_a_rank_without_gauges_is_idle_and_keeps_its_index(busy):
    page = "".join(f'vllm:num_requests_running{{engine="{rank}"}} 3\n' for rank in busy)
    for rank in sorted(range(12), key=str):
        page += f'vllm:generation_tokens_total{{engine="{rank}"}} {9 * (rank in busy)}\n'
    assert [each.running for each in parse(page)] == [3 * (rank in busy) for rank in range(12)]


@pytest.mark.parametrize(
    "page",
    [
        *("<html>", "vllm:num_requests_running{ 1", "sglang:num_queue_reqs NaN"),
        'vllm:generation_tokens_total{engine="0"} 9',
    ],
)
def test_any_other_page_is_lost(page):
    with pytest.raises(PageLost):
        parse(page)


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
        client, url = EngineClient(None), f"http://engine.test:{first.server_port}/metrics"
        assert await read_every_address(client, url, EngineKey()) == [Load(3, 5, parts=2)]
        second.page = "gone"
        assert await read_every_address(client, url, EngineKey()) == [Load(1, 0)]
        await client.aclose()


def test_a_guess_ends_when_the_page_is_back():
    window = Window()
    window.go_blind(None)
    assert window.size == 64
    window.see_again(used=9)
    assert window.size == 9
