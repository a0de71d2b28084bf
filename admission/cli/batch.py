"""`admission batch`."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

import click

from admission.batching.files import Results, read_requests
from admission.cli.options import FILE
from admission.process.errors import SetupError

# How often the counts are printed where standard error can't show a progress bar.
PROGRESS_SECONDS = 10.0


@click.command()
@click.argument("file", type=FILE)
@click.option("--output", "-o", required=True, type=Path, help="Results are added to this file.")
@click.option(
    "--base-url", envvar="OPENAI_BASE_URL", default="http://127.0.0.1:8080/v1", show_envvar=True,
    show_default=True, help="The guard.",
)  # fmt: skip
@click.option(
    "--parallel", default=900, type=click.IntRange(1), show_default=True,
    help="The most requests at once. Fewer are sent where fewer fill the engine.",
)  # fmt: skip
def batch(file: Path, output: Path, base_url: str, parallel: int) -> None:
    """Run a file in OpenAI's batch format as flex, with the key in OPENAI_API_KEY.

    Results are written as they come. Run again, it goes on where it was. A line that is bad, or is
    refused for good, gets an error in its result. Exits with 0 once every line has a result, and
    with 2 if it had to stop.
    """
    # Imported here so that the other commands start quickly.
    from admission.batching.sending import Sender

    if not base_url.startswith(("http://", "https://")):
        raise SetupError(f"The base URL must begin with http:// or https://, and is {base_url}.")
    if not file.is_file():
        raise SetupError(f"{file} must be a file, since it is read twice.")
    try:
        with closing(Results(output)) as results:
            known = [line.id in results.done for line in read_requests(file)]
            left = (line for line in read_requests(file) if line.id not in results.done)
            sender = Sender(base_url, os.environ.get("OPENAI_API_KEY", ""), parallel, results)
            lines, earlier = len(known), sum(known)

            def counts() -> str:
                done = f"Done earlier: {earlier}. Errors: {results.errors}."
                return f"Lines: {lines}. {done} Left: {lines - earlier - results.written}."

            bar = click.progressbar(
                length=lines - earlier,
                show_pos=True,
                file=sys.stderr,
                hidden=not sys.stderr.isatty(),
            )
            try:
                with bar:
                    asyncio.run(_watch(sender.run(left, lambda: bar.update(1)), counts))
            finally:
                click.echo(f"{counts()} The results are in {output}.", err=True)
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise SetupError("The run was interrupted.") from None
    except OSError as error:
        cause = error.strerror or error
        raise SetupError(f"Cannot use {error.filename or output}: {cause}.") from error
    except UnicodeError as error:
        raise SetupError(f"Cannot read {file}: {error}.") from error


async def _watch(run: Awaitable[None], counts: Callable[[], str]) -> None:
    task = asyncio.ensure_future(run)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    while not task.done():
        if not sys.stderr.isatty():
            click.echo(counts(), err=True)
        await asyncio.wait([task], timeout=PROGRESS_SECONDS)
    task.result()
