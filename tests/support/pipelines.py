"""A real pipeline, queue, quota and sampler client, with the test playing the sampler."""

import asyncio

from admission.capacity.buckets import LocalBuckets
from admission.capacity.fair_queue import FairQueue
from admission.capacity.quota import Quotas
from admission.capacity.waiting import WaitingRoom
from admission.gateway import native
from admission.internal.v1.sampler_pb2 import Hello, Progress
from admission.pipeline import Caller, Pipeline
from admission.policy.policy import build_policy
from admission.policy.source import PolicySource
from admission.telemetry.metrics import Metrics
from admission.v1.admission_pb2 import CheckRequest, GenerateRequest
from admission.worker.client import SamplerClient
from tests.support.requests import envelope


class Bench:
    def __init__(self, model, policy="", sequences=1, cache_tokens=10_000, guard=False):
        self.now = 0.0
        self.queue = FairQueue(lambda: self.now)
        self.buckets = LocalBuckets(lambda: self.now)
        self.sampler = None if guard else SamplerClient(model, self.queue, 30)
        self._hello = Hello(
            fingerprint=model.fingerprint,
            context_tokens=model.context_tokens,
            sequences=sequences,
            cache_tokens=cache_tokens,
        )
        policies = PolicySource(None, guard)
        policies.current = build_policy(policy.encode(), guard, None)
        quotas, waiting = Quotas(self.buckets), WaitingRoom(self.queue)
        self.pipeline = Pipeline(policies, model, self.sampler, quotas, waiting, Metrics())
        if not guard:
            self.connect()

    def connect(self):
        self.sampler._greet(self._hello)

    def crash(self):
        self.sampler._drop_all()

    @property
    def running(self):
        return self.sampler._generations

    def finish(self, job_id, tokens):
        self.running.pop(job_id).advance(Progress(generated_tokens=tokens, gone=True))

    async def generate(self, sent, tenant="", deadline=None):
        wire = envelope(GenerateRequest, sent).SerializeToString()
        caller = Caller("Generate", tenant, deadline=deadline)
        return await self.pipeline.generate(caller, native.submission(GenerateRequest, wire))

    async def enqueue(self, sent, tenant=""):
        task = asyncio.create_task(self.generate(sent, tenant))
        await settle()
        return task

    async def check(self, sent, tenant="", **fields):
        wire = envelope(CheckRequest, sent, **fields).SerializeToString()
        return await self.pipeline.check(
            Caller("Check", tenant), native.submission(CheckRequest, wire)
        )

    async def quota_left(self, per_minute, tenant="other"):
        await settle()
        return await self.buckets.take(f"enforced:{tenant}", per_minute, 0, 0)


async def settle():
    """Let every task run until it waits for something outside the loop."""
    for _ in range(10):
        await asyncio.sleep(0)
