"""Turns at reading are shared by tenant, and slow senders are refused only for want of memory."""

import asyncio

import pytest

from admission.gateway import intake
from admission.gateway.intake import CrowdedOut, Intake
from admission.process.tasks import Tasks
from admission.process.watchdog import MemoryWatchdog
from tests.support.pipelines import settle


class Senders:
    def __init__(self):
        self.intake, self.begun, self.go_on = Intake(Tasks()), [], asyncio.Event()

    async def send(self, *tenants):
        async def read(tenant):
            self.begun.append(tenant)
            await self.go_on.wait()

        tasks = [
            asyncio.create_task(self.intake.read(each, None, lambda each=each: read(each)))
            for each in tenants
        ]
        await settle()
        return tasks


async def test_a_flood_leaves_a_turn_and_callers_who_leave_give_theirs_back(monkeypatch):
    monkeypatch.setattr(intake, "TURN_SECONDS", 600)
    senders = Senders()
    flood = await senders.send(*["flood"] * 9)
    others = await senders.send("a", "b")
    assert senders.begun == ["flood", "flood", "a"]
    for task in flood:
        task.cancel()
    await settle()
    assert senders.begun[3:] == ["b"]
    senders.go_on.set()
    await asyncio.gather(*others)


async def test_a_small_message_does_not_wait_for_all_of_its_tenants_large_ones(monkeypatch):
    monkeypatch.setattr(intake, "TURN_SECONDS", 600)
    senders = Senders()
    flood = await senders.send(*["a"] * 9)
    small = asyncio.create_task(senders.intake.read("a", 10**5, lambda: asyncio.sleep(0)))
    await settle()
    flood.pop(0).cancel()
    await settle()
    assert small.done()
    senders.go_on.set()
    await asyncio.gather(*flood)


async def test_stragglers_go_on_until_memory_is_short(monkeypatch):
    monkeypatch.setattr(intake, "TURN_SECONDS", 0)
    senders = Senders()
    flood = await senders.send(*["flood"] * 9)
    await asyncio.sleep(0.1)
    assert len(senders.begun) == 9
    assert not any(task.done() for task in flood)
    monkeypatch.setattr(MemoryWatchdog, "growth", 2**40)
    for task in flood:
        with pytest.raises(CrowdedOut):
            await task


async def test_a_tenant_may_leave_only_so_many_bytes_with_its_gateway():
    door, never = Intake(Tasks()), asyncio.Event().wait
    uploads = [asyncio.create_task(door.read("a", 10**6, never, most=2e6)) for _ in range(3)]
    other = asyncio.create_task(door.read("b", 10**7, never, most=2e6))
    await settle()
    assert isinstance(uploads[2].exception(), CrowdedOut)
    assert await door.read("a", 999, lambda: asyncio.sleep(0, "small"), most=2e6) == "small"
    assert all(task.cancel() for task in (*uploads[:2], other))
