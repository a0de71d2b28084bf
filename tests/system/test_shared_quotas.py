"""Two replicas and a real Valkey."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import Valkey, eventually, guard
from tests.support.requests import request

# A request of 600 tokens leaves this bucket in debt for hours: exactly one can pass.
POLICY = """
tenants:
  one: {limits: {tokens_per_minute: 1}}
"""


@pytest.fixture
def store():
    with Valkey() as running:
        yield running


@pytest.fixture
def replicas(store):
    flags = ("--quota-store", store.url)
    with guard(*flags, policy=POLICY) as first, guard(*flags, policy=POLICY) as second:
        yield [first, second]


def admits(replica, tenant):
    answer = replica.check(request([5], max_tokens=599), tenant, charge_quota=True)
    return answer.HasField("admission")


def all_report(replicas, up):
    return eventually(lambda: all(r.metric("admission_quota_store_up") == up for r in replicas))


def test_parallel_calls_on_two_replicas_share_one_bucket(replicas):
    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(admits, replicas * 20, ["one"] * 40)) == 1


@pytest.mark.parametrize("fault", ["down", "slow"])
def test_each_replica_counts_alone_while_the_store_is_lost(store, replicas, fault):
    store.process.kill() if fault == "down" else store.process.suspend()
    assert [admits(replica, "one") for replica in replicas * 2] == [True, True, False, False]
    assert all_report(replicas, up=0)

    store.close()
    with Valkey(store.port):
        assert all_report(replicas, up=1)
        assert [admits(replica, "one") for replica in replicas] == [True, False]
