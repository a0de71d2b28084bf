"""A queue before several replicas, where a request can run on only one of them."""

import math

from admission.backends import External
from admission.bounds.cost import Cost
from admission.bounds.validation import Measured
from admission.capacity.fair_queue import FairQueue
from admission.capacity.headcount import Headcount
from admission.capacity.lease import Lease, State
from admission.capacity.replica import Replica
from admission.capacity.room import Room
from admission.policy.policy import build_policy

TENANTS = b"tenants: {chat: {priority: 1}, firm: {priority: 1}, batch: {preemptible: true}}"
POLICY = build_policy(TENANTS, External, None)


class Fleet:
    def __init__(self, *sequences):
        self.now = 0
        self.replicas = [Replica(Room(each, math.inf), str(each)) for each in sequences]
        self.queue = FairQueue(Headcount(), self.replicas, lambda: self.now)

    def join(self, tenant, only=None):
        measured = Measured(Cost(100, 1, 100, output_is_held=True))
        self.queue.join(lease := Lease(POLICY.tenant(tenant), measured, only_replica=only), 60)
        return lease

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
    leases = [fleet.join("firm", only) for only in (full, full, free)]
    fleet.wait(1)
    assert [each.replica for each in leases] == [full, None, free]


def test_a_request_that_only_observes_is_forced_onto_its_own_replica():
    fleet = Fleet(1, 8)
    leases = [fleet.join("firm", fleet.replicas[0]) for _ in range(2)]
    fleet.queue.force(leases[1])
    assert leases[1].replica is fleet.replicas[0]


def test_a_replica_in_doubt_gets_nothing_until_it_is_cleared():
    fleet = Fleet(1, 8)
    small, doubted = fleet.replicas
    doubted.in_doubt = True
    leases = [fleet.join("firm") for _ in range(2)]
    assert [each.replica for each in leases] == [small, None]
    doubted.in_doubt = False
    fleet.queue.refresh()
    assert leases[1].replica is doubted
