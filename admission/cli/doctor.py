"""`admission doctor`."""

import os
import sys
from itertools import chain
from pathlib import Path

import click

from admission.accounts.keys import KeySource
from admission.cli.options import model_and_policy, setting
from admission.policy.schema import PolicyFile, parse
from admission.process.errors import SetupError
from admission.server.settings import DEFAULT_ENGINE


@click.command()
@model_and_policy
@setting("--engine", "In place of the policy's engine.url.", multiple=True, metavar="URL")
@setting("--keys", "The key file or folder.", type=click.Path(path_type=Path))
def doctor(
    policy: Path | None,
    model: str | None,
    revision: str | None,
    context_tokens: int | None,
    engine: tuple[str, ...],
    keys: Path | None,
) -> None:
    """Check a guard's set-up against its engines, and print each problem with its fix.

    Give it the guard's own flags. It sends each replica a few requests for one token, and an idle
    one a prompt of 30,000 tokens, if that fits. If a tenant has a target, it also times one short
    output.

    Exits with 1 on a fault, with 0 if it has only advice, and with 2 if it cannot run.
    """
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Imported here so that the other commands start quickly.
    from admission.doctor.examination import Examination, Expected

    file = _read_policy(policy, engine)
    if not any(each.url or each.metrics_url for each in file.engines.values()):
        file = _read_policy(policy, (DEFAULT_ENGINE,))
    examination = Examination(file, Expected("", (), model, revision, context_tokens))
    faults = advice = 0
    of_keys = examination.of_keys(KeySource(keys).current if keys else {})
    for where, what, fix, is_fault in chain(
        of_keys, examination.of_targets(), examination.of_engines(), examination.of_own_models()
    ):
        click.echo(f"{'Fault' if is_fault else 'Advice'}, {where}: {what}\n  Fix: {fix}")
        faults, advice = faults + is_fault, advice + (not is_fault)
    click.echo(f"Replicas checked: {examination.replicas}. Faults: {faults}. Advice: {advice}.")
    sys.exit(1 if faults else 0)


def _read_policy(path: Path | None, engine: tuple[str, ...]) -> PolicyFile:
    """Unlike a guard's, this asks no engine, since one that is down is a finding."""
    try:
        return parse(path.read_bytes() if path else b"", engine)
    except (SetupError, OSError) as error:
        raise SetupError(f"Bad policy {path}: {getattr(error, 'strerror', error)}.") from error
