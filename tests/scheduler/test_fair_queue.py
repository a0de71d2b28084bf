"""The order in which waiting requests get room."""

from collections import Counter

import pytest

from admission.scheduler.fair_queue import FairQueue
from admission.scheduler.headcount import Headcount
from admission.scheduler.replica import Replica
from admission.scheduler.room import Room
from admission.scheduler.ticket import Terms, Ticket, Usage

STEP = 0.01


class Line:
    """An engine whose steps all take the same time."""

    def __init__(self, sequences):
        self.now, self.headcount, self.started, self.outputs = 0, Headcount(), [], {}
        self.queue = FairQueue(self.headcount, lambda: self.now)
        self.replica = Replica(self.queue.model, Room(sequences, 10**6), exact=True)
        self.queue.refresh([self.replica])

    def join(self, tenant, steps=10, weight=1, sequences=1, asks=None, **terms):
        ticket = Ticket(Terms(tenant, weight, **terms), 1, sequences, asks or steps)
        ticket.notify, self.outputs[ticket] = lambda: self.started.append(ticket), steps
        self.queue.join(ticket)
        return ticket

    def finish_next(self):
        ticket = min(self.started, key=self._ends_at)
        self.now = max(self.now, self._ends_at(ticket))
        self.queue.tick()
        return self.end(ticket)

    def end(self, ticket):
        self.started.remove(ticket)
        self.queue.release(ticket)
        self.queue.settle(ticket, Usage(ticket.sequences * self.outputs[ticket]))
        return ticket

    def next_tenants(self, count):
        return Counter(self.finish_next().terms.tenant for _ in range(count))

    def _ends_at(self, ticket):
        return ticket.started_at + STEP * self.outputs[ticket]


@pytest.mark.parametrize("sizes", [(10, 100), (100, 10)])
def test_shares_follow_weights_in_time_and_not_in_requests(sizes):
    line, served = Line(4), Counter()
    shapes = {"heavy": (sizes[0], 2), "light": (sizes[1], 1)}
    for tenant in [*shapes] * 8:
        line.join(tenant, *shapes[tenant])
    for _ in range(2000):
        tenant = line.finish_next().terms.tenant
        served[tenant] += shapes[tenant][0]
        line.join(tenant, *shapes[tenant])
    assert served["heavy"] / served["light"] == pytest.approx(2, rel=0.12)


def test_an_idle_tenant_saves_up_no_credit():
    line = Line(1)
    for _ in range(100):
        line.join("busy")
        line.finish_next()
    for tenant in ["busy"] * 10 + ["returning"] * 10:
        line.join(tenant)
    assert line.next_tenants(10)["busy"] in (5, 6)


@pytest.mark.parametrize("small_tenant", ["same", "another"])
def test_small_requests_cannot_starve_a_wide_one(small_tenant):
    line = Line(8)
    line.join(small_tenant)
    wide = line.join("same", steps=100, sequences=8)
    for _ in range(100):
        line.join(small_tenant)
    before = 0
    while line.finish_next() is not wide:
        before += 1
    assert before <= 8


def test_a_caller_who_leaves_is_dropped_and_blocks_nobody():
    line = Line(2)
    line.join("a")
    wide = line.join("a", sequences=2)
    small = line.join("a")
    assert small not in line.started
    line.queue.release(wide)
    assert small in line.started
    assert line.headcount.waiting["a"] == 0


def test_a_generous_max_tokens_costs_only_what_is_used():
    line, served = Line(4), Counter()
    asks = {"generous": 10_000, "modest": 20}
    for tenant in [*asks] * 8:
        line.join(tenant, 19, asks=asks[tenant])
    for _ in range(1000):
        served[tenant := line.finish_next().terms.tenant] += 1
        line.join(tenant, 19, asks=asks[tenant])
    assert served["generous"] / served["modest"] == pytest.approx(1, rel=0.03)


def test_being_held_at_running_requests_saves_up_no_credit():
    line = Line(2)
    long_runner = line.join("capped", steps=10**5, most_running=1)
    for _ in range(20):
        line.join("capped", most_running=1)
    for _ in range(100):
        line.join("busy")
        line.finish_next()
    for _ in range(20):
        line.join("busy")
    line.replica.room = Room(1, 10**6)
    line.end(long_runner)
    assert line.next_tenants(10)["busy"] in (4, 5, 6)


def test_a_tenant_whose_priority_is_lowered_is_not_starved_for_what_it_had():
    line = Line(1)
    for _ in range(50):
        line.join("steady")
    for _ in range(500):
        line.join("demoted", priority=1)
        line.finish_next()
    for _ in range(20):
        line.join("demoted")
    assert line.next_tenants(10)["demoted"] in (4, 5, 6)


@pytest.mark.parametrize(
    ("room", "has_rivals", "taken"), [(100, True, 96), (100, False, 100), (16, True, 16)]
)
def test_a_flood_leaves_headroom_unless_it_is_alone_or_the_room_is_small(room, has_rivals, taken):
    line = Line(room)
    for _ in range(300):
        line.join("flood", has_rivals=has_rivals)
    assert line.replica.sequences == taken
    assert (line.join("light") in line.started) == (taken < room)


@pytest.mark.parametrize(("tenants", "sequences"), [(1, 1), (1, 2), (2000, 1)])
def test_the_work_for_a_request_grows_with_neither_the_queue_nor_its_tenants(
    tenants, sequences, monkeypatch
):
    looks, lacks = [], Replica.lacks
    monkeypatch.setattr(Replica, "lacks", lambda *given: looks.append(1) or lacks(*given))
    line = Line(65)
    for each in range(2000):
        line.join(str(each % tenants), sequences=sequences)
    for _ in range(2000):
        line.finish_next()
    assert len(looks) < (5 if tenants == 1 else 30) * 2000
