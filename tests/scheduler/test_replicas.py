"""A queue before several replicas, where a request can run on only one of them."""

import math

from admission.engines import External
from admission.policy.policy import build_policy
from admission.policy.schema import parse
from admission.scheduler.fair_queue import FairQueue
from admission.scheduler.headcount import Headcount
from admission.scheduler.replica import Replica
from admission.scheduler.room import Room
from admission.scheduler.ticket import State, Terms, Ticket

TENANTS = b"tenants: {chat: {priority: 1}, firm: {priority: 1}, batch: {preemptible: true}}"
POLICY = build_policy(parse(TENANTS), External)


class Fleet:
    def __init__(self, *sequences):
        self.now = 0
        self.queue = queue = FairQueue(Headcount(), lambda: self.now)
        self.replicas = [Replica(queue.model, Room(n, math.inf), str(n)) for n in sequences]
        queue.refresh(self.replicas)

    def join(self, tenant, only=None, **more):
        terms, pinned = POLICY.tenant(tenant).terms, only and only.address
        self.queue.join(ticket := Ticket(terms, 100, 1, 100, pinned=pinned, **more), 60)
        return ticket

    def places(self, tickets):
        return [self.queue.replica_of(each) for each in tickets]

    def wait(self, seconds):
        for _ in range(20 * seconds):
            self.now += 0.05
            self.queue.tick()


def test_nothing_is_taken_back_on_a_replica_that_the_waiting_request_cannot_use():
    fleet = Fleet(3, 4)
    for _ in range(3):
        fleet.join("firm", fleet.replicas[0])
    batch = [fleet.join("batch") for _ in range(3)]
    chat = fleet.join("chat", fleet.replicas[0])
    fleet.wait(5)
    assert chat.state is not State.RUNNING
    assert [(each.state, each.preempted) for each in batch] == [(State.RUNNING, False)] * 3


def test_a_request_for_a_full_replica_holds_up_none_for_another():
    fleet = Fleet(1, 8)
    full, free = fleet.replicas
    tickets = [fleet.join("firm", only) for only in (full, full, free)]
    fleet.wait(1)
    assert fleet.places(tickets) == [full, None, free]


def test_a_request_that_only_observes_is_forced_onto_its_own_replica():
    fleet = Fleet(1, 8)
    tickets = [fleet.join("firm", fleet.replicas[0]) for _ in range(2)]
    fleet.queue.force(tickets[1])
    assert fleet.places(tickets) == [fleet.replicas[0]] * 2


def test_a_replica_in_doubt_gets_nothing_until_it_is_cleared():
    fleet = Fleet(1, 8)
    small, doubted = fleet.replicas
    doubted.in_doubt = True
    tickets = [fleet.join("firm") for _ in range(2)]
    assert fleet.places(tickets) == [small, None]
    doubted.in_doubt = False
    fleet.queue.refresh()
    assert fleet.places(tickets) == [small, doubted]


def test_a_turn_that_leaves_the_queue_and_comes_again_keeps_its_home():
    fleet = Fleet(1, 8)
    home, blocks = fleet.replicas[1], [(b"first", 50), (b"second", 100)]
    fleet.queue.release(fleet.join("firm", home, blocks=blocks[:1]))
    for each in fleet.replicas:
        each.in_doubt = True
    fleet.queue.release(fleet.join("firm", blocks=blocks))
    for each in fleet.replicas:
        each.in_doubt = False
    assert fleet.places([fleet.join("firm", blocks=blocks)]) == [home]


def test_adapters_take_turns_at_the_one_place_and_hold_no_other_request_up():
    now = [0.0]
    queue = FairQueue(Headcount(), lambda: now[0])
    queue.refresh([replica := Replica(queue.model, Room(100, 10**6))])
    replica.adapters.places = 1

    def ask(adapter):
        queue.join(ticket := Ticket(Terms("team"), 10, most_steps=10, adapter=adapter))
        return ticket

    steady, other = ask("a"), ask("b")
    while other.state is State.WAITING:
        assert now[0] < 5
        plain = ask("")
        assert plain.state is State.RUNNING
        now[0] += 0.5
        following = ask("a")
        for ended in (plain, steady):
            queue.release(ended)
        steady = following
    assert (now[0] > 2, steady.state) == (True, State.WAITING)
    queue.release(other)
    assert steady.state is State.RUNNING


def test_flex_wants_one_replica_and_silence_none():
    now = [0.0]
    queue = FairQueue(Headcount(), lambda: now[0])

    def wanted_after(seconds):
        now[0] += seconds
        queue.tick()
        return queue.sizing.wanted

    queue.join(flex := Ticket(Terms("team").for_flex(), 10))
    assert wanted_after(2) == 1
    queue.join(ticket := Ticket(Terms("team"), 10))
    assert wanted_after(2) == 1
    queue.release(ticket)
    queue.release(flex)
    assert [wanted_after(200), wanted_after(200)] == [1, 0]
