"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from admission.policy.amounts import exact_count

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Amount(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A number that may be written as the policy takes it, such as 10m or 32Ki."""

    name = "amount"

    def __init__(self, read: Callable[[Any], Any], kind: Any) -> None:
        self._read, self._kind = read, kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._kind.convert(self._read(value), param, ctx)
        except (ValueError, OverflowError) as error:
            self.fail(f"{error}.", param, ctx)


def setting(flag: str, help: str, **details: Any) -> Callable[[Command], Command]:
    """An option that an ADMISSION_* variable can set too."""
    variable = "ADMISSION_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, help=help, envvar=variable, show_envvar=True, show_default=True, **details
    )


def host_and_port(_context: click.Context, _option: click.Parameter, value: str) -> str:
    host, _, port = value.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise click.BadParameter("give HOST:PORT, such as 127.0.0.1:50051 or [::]:50051.")
    return value


def optional_host_and_port(
    context: click.Context, option: click.Parameter, value: str | None
) -> str | None:
    return host_and_port(context, option, value) if value else None


def _sampler_kind(_context: click.Context, _option: click.Parameter, value: str) -> str:
    if value in ("embedded", "none") or (value.startswith("unix:") and value != "unix:"):
        return value
    raise click.BadParameter("give embedded, none or unix:PATH.")


def sampler_option(default: str, help: str) -> Callable[[Command], Command]:
    metavar = "embedded|none|unix:PATH"
    return setting("--sampler", help, default=default, metavar=metavar, callback=_sampler_kind)


def usage_store(command: Command) -> Command:
    help = (
        "The record of usage: a SQLite file, or a postgresql:// URL. "
        "If unset, admission-usage.sqlite beside the policy."
    )
    return setting("--usage-store", help, metavar="FILE|URL")(command)


def model_and_policy(command: Command) -> Command:
    for option in (
        setting("--policy", "A YAML file of limits and tenants.", type=click.Path(path_type=Path)),
        setting(
            "--context-tokens",
            "The context length, where it is not the model's own.",
            type=Amount(exact_count, click.IntRange(min=2)),
            metavar="N",
        ),
        setting("--revision", "A branch, tag or commit of a hub model."),
        setting(
            "--model", "A hub name or a folder. A guard asks its engine, and loads no weights."
        ),
    ):
        command = option(command)
    return command
