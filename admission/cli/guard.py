"""`admission guard` and `admission envoy`, which take the same flags."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from admission.cli.options import host_and_port, setting, usage_store
from admission.cli.serve import run, serve
from admission.envoy import as_yaml, configuration
from admission.server.settings import DEFAULT_USAGE_STORE, Settings


def _guard_command(function: Callable[..., None]) -> click.Command:
    for option in (
        usage_store(DEFAULT_USAGE_STORE),
        setting("--trust-headers", "Believe a caller's x-tenant and x-user.", is_flag=True),
        setting(
            "--http-listen",
            "The clients' address.",
            default="127.0.0.1:8080",
            callback=host_and_port,
            metavar="HOST:PORT",
        ),
    ):
        function = option(function)
    command = click.command()(function)
    own = {"sampler", *(each.name for each in command.params)}
    command.params += [each for each in serve.params if each.name not in own]
    return command


@_guard_command
def guard(**flags: Any) -> None:
    """Guard an engine, with an Envoy of its own for the clients.

    It learns the model and its context from the engine, which is by default http://127.0.0.1:8000.
    """
    # Imported here so that the other commands start quickly.
    from admission.server.own_envoy import find_envoy

    find_envoy()
    run(Settings(**flags, sampler="none", own_envoy=True))


@_guard_command
def envoy(**flags: Any) -> None:
    """Print the Envoy configuration that `guard` would run with the same flags."""
    from admission.server.guard import load_policy
    from admission.server.own_envoy import envoy_options

    settings = Settings(**flags, sampler="none", own_envoy=True)
    # The configuration names files in this folder, so it must outlive the command.
    folder = Path(tempfile.mkdtemp(prefix="admission-") if settings.tls_cert else "")
    options = envoy_options(settings, load_policy(settings).current, folder)
    click.echo(as_yaml(configuration(options)), nl=False)
