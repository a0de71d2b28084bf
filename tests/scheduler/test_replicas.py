"""A queue before several replicas, where a request can run on only one of them."""

import pytest

from tests.scheduler.harness import Harness


class Fleet(Harness):
    def __init__(self, *sequences):
        super().__init__(*sequences)
        for tenant in ("chat", "firm"):
            self.configure(tenant, priority=1, has_rivals=True)
        self.configure("batch", preemptible=True, has_rivals=True)

    def join(self, tenant, only=None, **more):
        return self.submit(tenant, pinned=only and only.address, timeout_seconds=60, **more)

    def places(self, handles):
        return [next((r for r in self.replicas if r.address == h.address), None) for h in handles]


def test_nothing_is_preempted_on_a_replica_that_the_waiting_request_cannot_use():
    fleet = Fleet(3, 4)
    for _ in range(3):
        fleet.join("firm", fleet.replicas[0])
    batch = [fleet.join("batch") for _ in range(3)]
    chat = fleet.join("chat", fleet.replicas[0])
    fleet.wait(5)
    assert not chat.started
    assert [(each.started, each.preempted) for each in batch] == [(True, False)] * 3


def test_a_request_for_a_full_replica_holds_up_none_for_another():
    fleet = Fleet(1, 8)
    full, free = fleet.replicas
    tickets = [fleet.join("firm", only) for only in (full, full, free)]
    fleet.wait(1)
    assert fleet.places(tickets) == [full, None, free]


def test_a_request_that_only_observes_is_forced_onto_its_own_replica():
    fleet = Fleet(1, 8)
    tickets = [fleet.join("firm", fleet.replicas[0]) for _ in range(2)]
    fleet.scheduler.force(tickets[1].ticket)
    assert fleet.places(tickets) == [fleet.replicas[0]] * 2


def test_a_suspect_replica_gets_nothing_until_it_is_cleared():
    fleet = Fleet(1, 8)
    small, doubted = fleet.replicas
    doubted.suspect = True
    tickets = [fleet.join("firm") for _ in range(2)]
    assert fleet.places(tickets) == [small, None]
    doubted.suspect = False
    fleet.scheduler.refresh()
    assert fleet.places(tickets) == [small, doubted]


def test_a_turn_that_leaves_the_queue_and_comes_again_keeps_its_home():
    fleet = Fleet(1, 8)
    home, blocks = fleet.replicas[1], [(b"first", 50), (b"second", 100)]
    fleet.finish(fleet.join("firm", home, blocks=blocks[:1]))
    for each in fleet.replicas:
        each.suspect = True
    fleet.finish(fleet.join("firm", blocks=blocks))
    for each in fleet.replicas:
        each.suspect = False
    assert fleet.places([fleet.join("firm", blocks=blocks)]) == [home]


def test_adapters_alternate_in_the_one_lora_slot_and_hold_no_other_request_up():
    fleet = Fleet(100)
    fleet.replicas[0].lora.max_loras = 1
    steady, other = (fleet.join("team", adapter=each) for each in "ab")
    while not other.started:
        assert fleet.now < 5
        plain = fleet.join("team")
        assert plain.started
        fleet.now += 0.5
        following = fleet.join("team", adapter="a")
        for ended in (plain, steady):
            fleet.finish(ended)
        steady = following
    assert (fleet.now > 2, steady.started) == (True, False)
    fleet.finish(other)
    assert steady.started


@pytest.mark.parametrize("waiters", [8, 100])
@pytest.mark.parametrize("whose", ["tenant", "user"])
@pytest.mark.parametrize("want", ["a LoRA slot", "a pinned replica", "a model's only replica"])
def test_however_many_wait_for_one_thing_a_request_that_needs_none_starts(waiters, whose, want):
    fleet = Fleet(1, 256)
    full, free = fleet.replicas
    full.lora.max_loras = free.lora.max_loras = 1
    free.unserved_models = ["small"]
    fleet.join("firm", full, adapter="loaded"), fleet.join("firm", free, adapter="loaded")

    def join(number, **needs):
        who = {"tenant": "team", "user": ""} | {whose: str(number)}
        return fleet.join(**who, **needs)

    def needs(number):
        by_want = {"a LoRA slot": {"adapter": str(number)}, "a pinned replica": {"only": full}}
        return by_want.get(want, {"engine": "small"})

    stuck = [join(number, **needs(number)) for number in range(waiters)]
    assert fleet.places([*stuck, join("last")]) == [None] * waiters + [free]


def test_flex_wants_one_replica_and_silence_none():
    fleet = Fleet()

    def wanted_after(seconds):
        fleet.now += seconds
        fleet.scheduler.tick()
        return fleet.scheduler.autoscaling.wanted_replicas

    flex = fleet.join("team", flex=True)
    assert wanted_after(2) == 1
    ordinary = fleet.join("team")
    assert wanted_after(2) == 1
    fleet.finish(ordinary), fleet.finish(flex)
    assert [wanted_after(200), wanted_after(200)] == [1, 0]
