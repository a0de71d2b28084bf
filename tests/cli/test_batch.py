"""`admission batch` before a server that fails as engines and guards do."""

import asyncio
import json
import signal
import sys
from contextlib import closing
from functools import partial

import pytest
from aiohttp import test_utils, web

from admission.batching import sending
from admission.batching.files import Results, read_requests
from admission.process.errors import SetupError


class Engine:
    """A line's `user` says what it does. The command's probes have none."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.crashes = 0
        # It answers so many requests with `status`, and all those for the model "down".
        self.outage, self.status = 0, 503

    async def answer(self, request):
        body = await request.json()
        kind, crashes = body.get("user"), self.crashes
        if self.outage or body["model"] == "down":
            self.outage = max(0, self.outage - 1)
            return web.json_response({}, status=self.status)
        if body["model"] == "embedder" and request.path != "/v1/embeddings":
            return web.json_response({}, status=404)
        if kind == "cut":
            request.transport.abort()
        self.crashes += kind == "crash"
        await asyncio.sleep({"long": 0.05, "endless": 600}.get(kind, 0))
        status = {"503": 503, "500": 500}.get(kind, 200)
        return web.json_response({}, status=503 if kind and self.crashes > crashes else status)

    def write(self, kinds, models=None):
        lines = []
        for number, kind in enumerate(kinds):
            body = {"user": kind, "model": (models or {}).get(kind, "m")}
            url = "/v1/embeddings" if body["model"] == "embedder" else "/v1/completions"
            lines.append(json.dumps({"custom_id": number, "url": url, "body": body}))
        self.input.write_text("\n".join(lines))

    async def run(self, kinds, models=None):
        self.write(kinds, models)
        with closing(Results(self.output)) as results:
            sender = sending.Sender(self.url, "", 8, results)
            await asyncio.wait_for(sender.run(read_requests(self.input), lambda: None), 30)

    async def command(self, output):
        arguments = "batch", self.input, "--output", output, "--base-url", self.url
        pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
        # A shell's background job ignores SIGINT, and so would the command.
        heeds = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return await asyncio.create_subprocess_exec(
            sys.executable, "-m", "admission", *arguments, **pipes, preexec_fn=heeds
        )

    @property
    def errors(self):
        results = map(json.loads, self.output.read_text().splitlines())
        return {each["custom_id"]: bool(each["error"]) for each in results}


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "_pause", lambda *_: asyncio.sleep(0.001))
    engine, app = Engine(tmp_path), web.Application()
    app.router.add_post("/{path:.*}", engine.answer)
    async with test_utils.TestServer(app) as server:
        engine.url = str(server.make_url(""))
        yield engine


@pytest.mark.parametrize(
    "kinds",
    [["503"], ["cut"], ["500"], ["good", "good", "503"], ["cut", "503"] * 6, ["long", "crash"] * 2],
    ids=" ".join,
)
async def test_lines_that_always_fail_get_errors_though_no_other_line_is_left(engine, kinds):
    await engine.run(kinds)
    assert engine.errors == {n: kind not in ("good", "long") for n, kind in enumerate(kinds)}


async def test_a_model_that_only_embeds_is_probed_too(engine):
    await engine.run(["503"], {"503": "embedder"})
    assert engine.errors == {0: True}


@pytest.mark.parametrize("status", [500, 502, 503])
async def test_an_outage_is_sat_out_and_turns_no_line_into_an_error(engine, status):
    engine.outage, engine.status = 150, status
    await engine.run(["good"] * 3)
    assert engine.errors == dict.fromkeys(range(3), False)


async def test_the_lines_of_a_model_that_stays_down_are_left_for_a_later_run(engine, monkeypatch):
    monkeypatch.setattr(sending, "OUTAGE_SECONDS", 0.3)
    with pytest.raises(SetupError, match=r"no result yet.*does not serve"):
        await engine.run(["lost"] * 7 + ["good"] * 100 + ["lost"] * 9 + ["good"], {"lost": "down"})
    assert list(engine.errors.values()) == [False] * 101


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
async def test_a_run_that_is_interrupted_gives_its_counts_and_status_2(engine, sent):
    engine.write(["endless", "good"])
    process = await engine.command(engine.output)
    assert b"Left: 2." in await process.stderr.readline()
    while not engine.errors:
        await asyncio.sleep(0.01)
    process.send_signal(sent)
    _, said = await process.communicate()
    assert b"Lines: 2. Done earlier: 0. Errors: 0. Left: 1." in said
    assert (process.returncode, said.splitlines()[-1]) == (2, b"Error: The run was interrupted.")


async def test_results_can_go_to_a_pipe(engine):
    engine.write(["good"] * 2)
    process = await engine.command("/dev/stdout")
    engine.output.write_bytes((await process.communicate())[0])
    assert (process.returncode, engine.errors) == (0, {0: False, 1: False})
