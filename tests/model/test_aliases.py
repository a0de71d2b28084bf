"""An alias reaches its engine as a name that the engine serves, and an adapter as itself."""

import pytest

from admission.engines import External
from admission.model.served import Served
from admission.policy.policy import build_policy
from admission.policy.schema import parse
from admission.process.tasks import Tasks

URL = "http://engine:8000"
NAMES = "aliases: [short, second, tuned], adapters: [sql]"


@pytest.fixture
def engines(monkeypatch):
    """It follows no engine, so a test says what is listed."""
    monkeypatch.setattr(Tasks, "spawn", lambda _, work: work.close())
    return External(Tasks())


def sent_as(engines, policy, listing, *names):
    policy = build_policy(parse(policy.encode()), engines)
    engines.configure(policy)
    for pool in engines._pools:
        pool.listings = {URL: listing} if pool.section else {}
    engines.configure(policy)
    return list(map(engines.config(policy, policy.tenant("")).models.for_engine, names))


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        (f"models: {{m: {{{NAMES}, engine: {{url: '{URL}'}}}}}}", "m"),
        (f"{{models: {{m: {{{NAMES}}}}}, engine: {{url: '{URL}'}}}}", "m"),
        (f"models: {{m: {{{NAMES}, served_as: v1, engine: {{url: '{URL}'}}}}}}", "v1"),
    ],
)
async def test_an_alias_is_replaced_but_never_an_adapter(engines, policy, served):
    bases, adapter = [Served(id=served), Served(id="second")], Served(id="tuned", parent=served)
    expected = {"m": served, "short": served, "short:sql": f"{served}:sql"}
    expected |= {name: name for name in ("second", "tuned", "sql")}
    for listing in ([*bases, adapter], bases):
        assert sent_as(engines, policy, listing, *expected) == list(expected.values())


async def test_where_no_engine_can_be_asked_only_served_as_replaces_an_alias(engines):
    policy = "models: {m: {aliases: [a]}, n: {served_as: v1, aliases: [b], adapters: [c]}}"
    assert sent_as(engines, policy, [], "a", "b", "c") == ["a", "v1", "c"]
