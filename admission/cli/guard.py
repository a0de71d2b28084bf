"""`admission guard` and `admission envoy`, which take the same flags."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from admission.cli.options import host_and_port, optional_host_and_port, setting
from admission.cli.serve import run, serve
from admission.envoy import as_yaml, configuration
from admission.envoy.program import find_envoy
from admission.server.settings import DEFAULT_LISTEN, Settings, reachable

OF_THE_SAMPLER = {"sampler", "device", "dtype", "max_sequences", "cache_tokens", "sampler_timeout"}


def _guard_command(function: Callable[..., None]) -> click.Command:
    clients = setting(
        "--http-listen",
        "The clients' address.",
        default="127.0.0.1:8080",
        callback=host_and_port,
        metavar="HOST:PORT",
    )
    command = click.command()(clients(function))
    own = {*OF_THE_SAMPLER, *(each.name for each in command.params)}
    command.params += [each for each in serve.params if each.name not in own]
    return command


@_guard_command
# It has no variable. The images set ADMISSION_LISTEN for `serve`, and that must not open it.
@click.option(
    "--listen",
    help="Also open the gRPC port, which believes any caller's x-tenant.",
    callback=optional_host_and_port,
    metavar="HOST:PORT",
)
def guard(**flags: Any) -> None:
    """Guard an engine, with an Envoy of its own for the clients.

    It learns the model and its context from the engine, which is by default http://127.0.0.1:8000.
    """
    find_envoy()
    run(Settings(**flags, sampler="none", own_envoy=True))


@_guard_command
def envoy(**flags: Any) -> None:
    """Print an Envoy configuration for `admission serve --sampler none` with the same flags."""
    from admission.server.guard import load_policy
    from admission.server.own_envoy import envoy_options

    settings = Settings(**flags, sampler="none", own_envoy=True)
    # The configuration names files in this folder, so it must outlive the command.
    folder = Path(tempfile.mkdtemp(prefix="admission-"))
    if settings.tls_cert and not settings.tls_client_ca:
        click.echo("Envoy serves HTTPS. Run the guard without the --tls flags.", err=True)
    guard = reachable(settings.listen or DEFAULT_LISTEN)
    options = envoy_options(settings, policy := load_policy(settings).current, folder, guard)
    if not any(each.has_tls for each in policy.engines.values()):
        options = replace(options, engine_secrets=None)
    if not (options.engine_secrets or options.tls_secrets):
        shutil.rmtree(folder)
    click.echo(as_yaml(configuration(options)), nl=False)
