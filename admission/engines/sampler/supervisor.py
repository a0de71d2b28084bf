"""Keeping a sampler connected: a child process that is restarted, or another's that is awaited."""

import asyncio
import logging
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from admission.engines.sampler.client import LinkBroken, SamplerClient
from admission.process.errors import SetupError

log = logging.getLogger(__name__)

FIRST_BACKOFF, LAST_BACKOFF = 0.5, 30.0
# A sampler that ran this long was healthy, and its successor starts without a long wait.
HEALTHY_SECONDS = 60.0
RECONNECT_SECONDS = 1.0


async def follow_sidecar(client: SamplerClient, socket: Path) -> None:
    log.info("Waiting for the sampler at %s.", socket)
    reported = None
    while True:
        try:
            await client.run(socket)
        except LinkBroken as error:
            if reported != (reported := (str(error), client.losses)):
                log.error("Not ready: the sampler %s.", error)
        await asyncio.sleep(RECONNECT_SECONDS)


async def supervise_embedded(client: SamplerClient, arguments: list[str]) -> None:
    """Runs until it is cancelled. Raises SetupError if the first sampler never comes up."""
    backoff = FIRST_BACKOFF
    # Mode 0700: the socket is the only way to reach the sampler, and it checks nothing.
    with tempfile.TemporaryDirectory(prefix="admission-") as private:
        while True:
            began = time.monotonic()
            cause = await _run_child(client, Path(private, "sampler.sock"), arguments)
            if not client.hello:
                raise SetupError(f"The sampler {cause}.")
            if time.monotonic() - began > HEALTHY_SECONDS:
                backoff = FIRST_BACKOFF
            log.error("Not ready: the sampler %s. Restarting it in %g seconds.", cause, backoff)
            client.expected_back = time.monotonic() + backoff + client.hello.load_seconds
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, LAST_BACKOFF)


async def _run_child(client: SamplerClient, socket: Path, arguments: list[str]) -> str:
    """Run one sampler to its end, and say what that was."""
    child = await asyncio.create_subprocess_exec(
        # -P: a folder named `sampler` in the working directory must not be taken for ours.
        *(sys.executable, "-P", "-m", "sampler", f"--socket={socket}", "--embedded", *arguments),
        # It exits when this pipe closes, which even our SIGKILL brings about.
        stdin=asyncio.subprocess.PIPE,
        # It writes here why it could not start.
        stdout=asyncio.subprocess.PIPE,
        # A terminal's Ctrl-C must reach us alone, so that the sampler stops last.
        start_new_session=True,
    )
    assert child.stdout
    link = asyncio.create_task(client.run(socket))
    last_words = asyncio.create_task(child.stdout.read())
    try:
        await asyncio.wait([link, last_words], return_when=asyncio.FIRST_COMPLETED)
        # A dying sampler breaks the link a moment before its exit shows.
        await asyncio.wait([last_words], timeout=0.5)
        if not last_words.done():
            return str(link.exception())
        said = last_words.result().decode(errors="replace").strip().rstrip(".")
        status = await child.wait()
        return (
            f"could not start: {said.splitlines()[-1]}" if said else f"exited with status {status}"
        )
    finally:
        link.cancel()
        # It has nothing to save, and a hung one would ignore anything gentler.
        with suppress(ProcessLookupError):
            child.kill()
        await asyncio.gather(link, last_words, child.wait(), return_exceptions=True)
