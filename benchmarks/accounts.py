"""What keys, the usage record and the request log cost, and whether the record is true.

It needs PostgreSQL installed. With --port, the last part sends mixed requests to that vLLM, which
nobody else may be using.
"""

import json
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain

import click

from admission.model import load_model
from benchmarks.measure import cost, in_turn, report
from benchmarks.rig import cpu_seconds
from benchmarks.scale import counters
from benchmarks.simulated.loads import MODEL, Run
from tests.support.gateway import OwnEnvoy
from tests.support.postgresql import PostgreSQL
from tests.support.processes import run
from tests.support.upstream import PROMPT_TOKENS, Upstream

ACCOUNTS = ("--keys", "keys", "--usage-store", "usage", "--request-log", "log")
TENANTS = {"tenants": {"team": {}}}
BUDGET = 200_000


def overhead(folder: str, headers: dict[str, str]) -> None:
    def ask(guard: OwnEnvoy, position: int) -> int:
        body = {"model": "m", "prompt": "word " * 200, "user": f"user-{position % 100}"}
        return guard.post("/v1/completions", body, headers=headers).status

    def trial(guard: OwnEnvoy) -> float:
        def spent() -> float:
            return cpu_seconds(guard.process.pid) - cpu_seconds(guard.envoy.pid)

        began = spent()
        assert set(pool.map(partial(ask, guard), range(1000))) == {200}
        return (spent() - began) / 1000

    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        policy = TENANTS | {"engine": {"url": stack.enter_context(Upstream(model="m")).url}}
        guards = [stack.enter_context(OwnEnvoy(policy, *f, cwd=folder)) for f in (ACCOUNTS, ())]
        times = in_turn(3, *(partial(trial, guard) for guard in guards))
        cost("The guard's CPU for a request, with all three / without", *times, 1.2)


def recorded(folder: str, store: str) -> list[dict]:
    found = run("admission", "usage", "--usage-store", store, "--json", cwd=folder)
    return json.loads(found.stdout)


def ask_until_refused(headers: dict[str, str], guard: OwnEnvoy) -> list[tuple[float, int]]:
    """When each reply came, and how many tokens it used."""
    replies, body = [], {"model": "m", "prompt": "word", "max_tokens": 2}
    for _ in range(10_000):
        try:
            reply = guard.post("/v1/completions", body, headers=headers)
        except OSError:
            break
        if reply.status != 200:
            break
        usage = reply.json["usage"]
        replies.append((time.monotonic(), usage["prompt_tokens"] + usage["completion_tokens"]))
    return replies


def shared_budget(folder: str, headers: dict[str, str], store: str, engine_url: str) -> None:
    def spend(guard: OwnEnvoy) -> int:
        """Half of the replies take all of their max_tokens."""
        spent = 0
        for _ in range(1000):
            most = random.choice([50, 700, 3000, 8000])
            body = {"model": "m", "prompt": [5] * PROMPT_TOKENS, "max_tokens": most}
            script = {"x-tokens": random.choice(["all", "1"])}
            reply = guard.post("/v1/completions", body, headers=headers | script)
            if reply.status != 200:
                assert "retry before then is useless" in reply.json["error"]["message"], reply
                break
            spent += PROMPT_TOKENS + reply.json["usage"]["completion_tokens"]
        return spent

    tenants = {"team": {"limits": {"tokens_per_month": BUDGET}}}
    policy = {"tenants": tenants, "engine": {"url": engine_url}}
    start = partial(OwnEnvoy, policy, "--keys", "keys", "--usage-store", store, cwd=folder)
    with ThreadPoolExecutor(32) as pool, start() as one, start() as other:
        spent = sum(pool.map(spend, 16 * [one, other]))
    work = "The part of one budget that 32 callers get from two guards"
    report(work, f"{spent} tokens of {BUDGET}", spent / BUDGET, at_most=1)


def loss(folder: str, headers: dict[str, str], store: str, engine_url: str) -> None:
    policy = TENANTS | {"engine": {"url": engine_url}}
    flags = ("--keys", "keys", "--usage-store", store)
    with ThreadPoolExecutor(8) as pool, OwnEnvoy(policy, *flags, cwd=folder) as guard:
        callers = pool.map(partial(ask_until_refused, headers), 8 * [guard])
        time.sleep(random.uniform(5, 6))
        guard.process.kill()
        times = sorted(at for at, _ in chain(*callers))
    lost = times[sum(row["requests"] for row in recorded(folder, store)) :]
    work = "Seconds of usage that a killed guard loses"
    seconds = lost[-1] - lost[0] if lost else 0
    report(work, f"{len(lost)} requests of {len(times)}", seconds, at_most=2)


def truth(folder: str, headers: dict[str, str], port: int, requests: int) -> None:
    def ask(position: int) -> int:
        chance = random.Random(position)
        text = Run([], 0).text(chance.randint(1, 40))
        body = {"model": MODEL, "max_tokens": chance.randint(1, 6), "user": f"user-{position}"}
        body["stream"] = chance.random() < 0.5
        path, more = chance.choice(
            [
                ("/v1/completions", {"prompt": text, "n": chance.choice([1, 1, 2, 10**6])}),
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
                ("/v1/messages", {"messages": [{"role": "user", "content": text}]}),
            ]
        )
        reply = guard.post(path, body | more, headers=headers)
        if more.get("n") == 2 and reply.status == 200:
            repeated.append(len(tokenizer.encode(text)))
        return reply.status

    # vLLM's counter has a prompt once for each choice. Its usage, and so a bill, has it once.
    tokenizer, repeated = load_model(MODEL).tokenizer, []

    policy = TENANTS | {"engine": {"url": f"http://127.0.0.1:{port}"}}
    flags = (*ACCOUNTS, "--usage-store", "true-usage")
    with OwnEnvoy(policy, *flags, cwd=folder) as guard, ThreadPoolExecutor(32) as pool:
        before = counters(port)
        served = list(pool.map(ask, range(requests))).count(200)
        guard.process.send_signal(signal.SIGTERM)
        guard.process.wait()
    print(f"Served {served} of {requests}. The record has {recorded(folder, 'true-usage')}.")
    print("The engine counted", {key: n - before[key] for key, n in counters(port).items()})
    print(f"Of its prompt tokens, {sum(repeated)} are those of second choices.")


@click.command(help=__doc__)
@click.option("--port", type=int, help="Where the engine listens on loopback.")
@click.option("--requests", default=100_000)
def main(port: int | None, requests: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        key = run("admission", "keys", "add", "team", "--keys", "keys", cwd=folder).stdout
        headers = {"x-api-key": key.strip()}
        overhead(folder, headers)
        engine = Upstream(model="m", context=8192, seconds_per_token=2e-5)
        with PostgreSQL() as server, engine:
            for _ in range(3):
                shared_budget(folder, headers, server.new_database(), engine.url)
                loss(folder, headers, server.new_database(), engine.url)
        if port:
            truth(folder, headers, port, requests)


if __name__ == "__main__":
    main()
