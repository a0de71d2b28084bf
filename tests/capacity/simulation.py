"""A queue before simulated engines, on a simulated clock. A minute takes about a second.

The engine schedules as vLLM does: running requests first, then waiting ones by priority, within a
budget of tokens for each step. It has a prefix cache, and preempts when that runs out. The queue
learns of it only what a guard does, through a metrics page and the usage of each reply.
"""

import heapq
import itertools
import json
import random
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field

from admission.backends import External
from admission.backends.external.metrics_page import Load
from admission.backends.external.readings import Readings
from admission.bounds.cost import Cost
from admission.bounds.prefix import Block
from admission.bounds.validation import Measured
from admission.caller import Caller
from admission.capacity.bill import Ending, Outcome, bill_for
from admission.capacity.fair_queue import TICK_SECONDS, FairQueue
from admission.capacity.headcount import Headcount
from admission.capacity.lease import Lease, State
from admission.capacity.replica import Replica
from admission.capacity.room import ENDLESS, NO_ROOM
from admission.policy.policy import build_policy
from benchmarks.simulated.rates import ATTEND_PAIR, COMPUTE_TOKEN, READ_CACHED_TOKEN, step_seconds

STEP_TOKENS, CHUNK_TOKENS = 8192, 1024
# From a guard to its engine's scheduler, for a request and for each token of its prompt.
LATENCY, TOKENIZING = 0.01, 2e-6


@dataclass(eq=False)
class Call:
    tenant: str
    prompt: int
    output: int
    # Calls with the same history begin alike. It has the length of each turn's prompt so far.
    history: list = field(default_factory=list)
    n: int = 1
    user: str = ""
    max_tokens: int = 8192
    then: object = None
    began: float = 0
    first_token: float | None = None
    priority: int = 0
    lease: Lease | None = None
    computed: int = 0
    cached: int = 0
    made: int = 0

    @property
    def tokens(self):
        return self.prompt + self.n * self.made


class Engine:
    def __init__(self, world, sequences, cache_tokens, slower):
        self.world, self.sequences, self.cache_tokens = world, sequences, cache_tokens
        self.slower, self.stepping = slower, False
        # The page counts as waiting only those that a step has had no room for.
        self.running, self.waiting, self.left_out = [], [], []
        # The tokens of each finished history that are still cached, oldest first.
        self.cache = OrderedDict()
        self.made = self.begun = self.cached = self.read = self.preemptions = 0
        # The tokens of the prompts that it has begun to read, without the cached ones.
        self.uncached = 0

    def page(self):
        running, waiting = (sum(c.n for c in calls) for calls in (self.running, self.left_out))
        used = sum(call.tokens for call in self.running) / self.cache_tokens
        return Load(
            running,
            waiting,
            used,
            self.made - self.begun,
            self.cache_tokens,
            self.read,
            self.cached,
            self.uncached,
        )

    def add(self, call):
        if call.lease and call.lease.state is not State.RUNNING:
            return
        self.waiting.append(call)
        if not self.stepping:
            self.step()

    def abort(self, call):
        for calls in (self.running, self.waiting):
            if call in calls:
                calls.remove(call)

    def step(self):
        free = self.cache_tokens - sum(call.tokens + call.n for call in self.running)
        while free < 0:
            self.abort(victim := min(reversed(self.running), key=lambda call: call.priority))
            self.waiting.insert(0, victim)
            free, victim.computed = free + victim.tokens, 0
            self.preemptions += 1
        self.waiting.sort(key=lambda call: -call.priority)
        budget, places, work = STEP_TOKENS, self.sequences - sum(c.n for c in self.running), []
        for position in itertools.count():
            if position == len(self.running):
                call = self.waiting[0] if self.waiting else None
                if not (call and budget > 0 and call.n <= places and call.tokens <= free):
                    break
                self.running.append(self.waiting.pop(0))
                places, free = places - call.n, free - call.tokens
                call.computed = call.cached = self.cache.pop(id(call.history), (0,))[0]
                self.uncached += 0 if call.made else call.prompt - call.cached
            call = self.running[position]
            count = min(max(call.tokens - call.computed, call.n), CHUNK_TOKENS, budget)
            budget -= count
            work += [(call, count)] if count else []
        self.evict(free)
        self.stepping, self.left_out = bool(work), list(self.waiting)
        if work:
            seconds = step_seconds([(call.computed, count) for call, count in work])
            self.world.after(seconds * self.slower, self.finish_step, work)

    def evict(self, free):
        excess = sum(tokens for tokens, _ in self.cache.values()) - free
        while excess > 0 and self.cache:
            key, (tokens, history) = next(iter(self.cache.items()))
            self.cache[key], excess = (tokens - excess, history), excess - tokens
            if excess >= 0:
                del self.cache[key]

    def finish_step(self, work):
        world, running, ended = self.world, set(self.running), []
        for call, count in work:
            attention = count * (call.computed + count / 2) * ATTEND_PAIR
            context = max(call.computed * READ_CACHED_TOKEN, attention)
            world.engine_seconds[call.tenant] += count * COMPUTE_TOKEN + context
            call.computed += count
            if call.computed < call.tokens or call not in running:
                continue
            if call.first_token is None:
                call.first_token = world.now
                self.read, self.begun = self.read + call.prompt, self.begun + call.n
                self.cached += call.cached
            call.made += 1
            self.made += call.n
            ended += [call] if call.made == call.output else []
        for call in ended:
            self.running.remove(call)
            self.cache[id(call.history)] = call.tokens, call.history
            world.after(LATENCY, world.finish, call)
        self.step()


class World:
    def __init__(
        self,
        tenants,
        sequences=64,
        cache_tokens=140_000,
        slower=1,
        engines=1,
        guards=1,
        guarded=True,
        patience=120,
    ):
        self.now, self._events, self._order = 0.0, [], itertools.count()
        self.random, self.guarded, self.patience = random.Random(0), guarded, patience
        self.policy = build_policy(json.dumps({"tenants": tenants}).encode(), External, None)
        self.engines = {
            str(n): Engine(self, sequences, cache_tokens, slower) for n in range(engines)
        }
        self.queues = [
            FairQueue(
                Headcount(), [Replica(NO_ROOM, name) for name in self.engines], lambda: self.now
            )
            for _ in range(guards)
        ]
        self.queue = self.queues[0]
        self._names = {}
        self.calls, self.done = defaultdict(list), defaultdict(list)
        self.engine_seconds, self.taken_back = Counter(), Counter()
        for queue in self.queues:
            for replica in queue.replicas:
                self._follow(Readings(queue, replica, ENDLESS), self.engines[replica.address], -9)
        self._tick()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] < end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self

    def ask(self, call, attempt=1):
        tenant = self.policy.tenant(call.tenant)
        if attempt == 1:
            call.began, call.priority = self.now, tenant.priority
            self.calls[call.tenant].append(call)
        if not self.guarded:
            engine = min(self.engines.values(), key=lambda e: len(e.running) + len(e.waiting))
            return self._send(call, engine)
        call.history.append(call.prompt)
        name = self._names.setdefault(id(call.history), len(self._names)).to_bytes(8)
        blocks = [
            Block(name + end.to_bytes(4), end) for end in sorted({*call.history}) if end > 250
        ]
        cost = Cost(call.prompt, call.n, call.n * call.max_tokens, output_is_held=True)
        call.lease = Lease(
            tenant,
            Measured(cost, blocks=blocks, opening=blocks[0].hash if blocks else b""),
            Caller(user=call.user, attempt=attempt),
        )
        call.lease.notify = lambda: self.after(0, self._notified, call)
        return self.random.choice(self.queues).join(call.lease, self.patience)

    def finish(self, call):
        self._settle(call, Outcome(Ending.FINISHED, call.prompt, call.n * call.made, call.cached))
        self.done[call.tenant].append(call)
        if call.then:
            self.after(LATENCY, call.then)

    def first_tokens(self, tenant, since=0):
        """Sorted. A call that still waits counts for all its time so far."""
        calls = (call for call in self.calls[tenant] if call.began >= since)
        return sorted((call.first_token or self.now) - call.began for call in calls)

    def total(self, counter):
        return sum(getattr(engine, counter) for engine in self.engines.values())

    def _notified(self, call):
        lease = call.lease
        if not lease.preempted:
            return self._send(call, self.engines[lease.replica.address])
        if call.made == call.output:
            return None
        self.engines[lease.replica.address].abort(call)
        self._settle(call, Outcome(Ending.PREEMPTED))
        self.taken_back[call.tenant] += 1
        call.computed = call.made = 0
        return self.ask(call, lease.caller.attempt + 1)

    def _send(self, call, engine):
        self.after(LATENCY + call.prompt * TOKENIZING, engine.add, call)

    def _settle(self, call, outcome):
        if call.lease:
            call.lease.queue.release(call.lease)
            call.lease.queue.settle(call.lease, bill_for(call.lease, outcome))

    def _tick(self):
        for queue in self.queues:
            queue.tick()
        self.after(TICK_SECONDS, self._tick)

    def _follow(self, readings, engine, read_at):
        if self.now - read_at >= readings.interval - 1e-9:
            readings.see(engine.page())
            read_at = self.now
        self.after(0.1, self._follow, readings, engine, read_at)

    # The loads.

    def keep(self, callers, tenant, prompt, outputs, **more):
        """Each caller asks again as soon as it has its answer."""

        def again():
            self.ask(Call(tenant, prompt, self.random.randint(*outputs), then=again, **more))

        for caller in range(callers):
            self.after(caller * 0.01, again)
        return self

    def chat(self, start=15, tenant="chat", user=""):
        def again():
            self.ask(Call(tenant, 200, 40, max_tokens=1024, user=user))
            self.after(1, again)

        self.after(start, again)
        return self

    def agents(self, sessions, start, turns=12, tenant="batch"):
        def turn(history, left):
            if not left:
                history, left = [], turns
            prompt = history[-1] + 860 if history else start

            def think():
                history[:] = sorted({*history, prompt})
                self.after(self.random.uniform(0.2, 1), turn, history, left - 1)

            self.ask(Call(tenant, prompt, 60, history, then=think))

        for session in range(sessions):
            self.after(session * 0.2, turn, None, 0)
        return self
