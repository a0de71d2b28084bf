"""`admission check`."""

import json
import os
import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, BinaryIO

import click
from rich.console import Console
from rich.progress import Progress

from admission.bounds.config import ValidationConfig
from admission.bounds.findings import NOTHING, Findings
from admission.bounds.table import DEFAULTS, NAMES, OF_TRAFFIC
from admission.bounds.validation import measure, screen
from admission.cli.offline import Offline, require_tenant
from admission.cli.options import model_and_policy, sampler_option
from admission.cli.report import Report
from admission.cli.request_log import Entry, read_log
from admission.cli.tables import print_table
from admission.dialects.table import is_barred, unknown_path
from admission.policy.policy import OTHER, Policy
from admission.v1 import verdict_pb2 as pb

LONG_FILE_BYTES = 1 << 20


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@model_and_policy
@sampler_option("none", "Judge as a guard does, or as a service with a sampler.")
@click.option(
    "--against",
    type=click.Path(path_type=Path),
    metavar="OLD_POLICY",
    help="Show what --policy refuses that this one admits.",
)
@click.option("--tenant", default=OTHER, show_default=True, help="For lines that name none.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def check(
    file: BinaryIO,
    policy: Path | None,
    against: Path | None,
    tenant: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Judge recorded HTTP requests. Needs no server.

    FILE, or standard input, holds one JSON body, or a log as JSON Lines or an array: bare bodies,
    {"path", "body"} or OpenAI batch lines. Quotas and queues play no part, and observe is read as
    enforce.

    Exits with 1 if anything is refused (with --against, newly refused), and 2 if it cannot run.
    """
    offline = Offline(**flags)
    new, old = offline.load(policy), offline.load(against) if against else None
    require_tenant(new.tenants, tenant)
    report = Report(compares=bool(old))
    for entry in _with_progress(file):
        name = entry.tenant or tenant
        judged = _judge(deepcopy(entry) if old else entry, offline.config(new, name))
        before = old and _judge(entry, offline.config(old, name))
        if not (judged or before):
            report.totals["unchecked"] += 1
            continue
        findings, without_model = judged or (NOTHING, False)
        report.add(entry.line, findings, bool(before and before[0].violations))
        report.totals["without_model"] += without_model
        if malformed := findings.violations.get(pb.BOUND_REQUEST_FORMAT):
            print(f"line {entry.line}: {malformed.message}", file=sys.stderr)

    unjudged = _not_judged(new, *([old] if old else []))
    if as_json:
        whole = {**report.summary(), "bounds": report.rows(), "examples": report.examples()}
        click.echo(json.dumps(whole | {"not_judged": unjudged}, indent=2))
    else:
        _print_report(report, unjudged)
    sys.exit(1 if report.totals["newly_refused"] else 0)


def _judge(entry: Entry, config: ValidationConfig) -> tuple[Findings, bool] | None:
    """The findings, and whether they were reached without knowing the model. None if unchecked."""
    barred = bool(entry.path) and is_barred(entry.method, entry.path, config.limits)
    submission = (
        unknown_path(entry.method, entry.path, config.limits) if barred else entry.submission
    )
    if not submission:
        return None
    findings, screened = screen(submission, config)
    return (
        (findings | measure(screened)[0], not (screened.model or screened.free))
        if screened
        else (findings, False)
    )


def _not_judged(*policies: Policy) -> list[str]:
    """The bounds that these policies set and that depend on when requests came."""
    return sorted(
        {
            NAMES[bound]
            for policy in policies
            for tenant in policy.tenants.values()
            for limits in (
                tenant.limits.enforced,
                tenant.limits.audited,
                tenant.user_limits.enforced,
            )
            for bound in OF_TRAFFIC & limits.keys()
            if limits[bound] != DEFAULTS.get(bound)
        }
    )


def _with_progress(file: BinaryIO) -> Iterator[Entry]:
    size = os.fstat(file.fileno()).st_size if sys.stderr.isatty() else 0
    if size < LONG_FILE_BYTES:
        yield from read_log(file)
        return
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Checking", total=size)
        for count, entry in enumerate(read_log(file)):
            if count % 100 == 0:
                progress.update(task, completed=file.tell())
            yield entry


def _print_report(report: Report, unjudged: list[str]) -> None:
    if rows := report.rows():
        print_table(rows)
        click.echo()
    for example in report.examples():
        click.echo("First under {bound}, line {line}: {message}".format(**example))
    totals = report.summary()
    click.echo(
        "Of {requests}: {admitted} admitted, {refused} refused, {unchecked} to other paths.".format(
            **totals
        )
    )
    if report.compares:
        click.echo(
            "The change newly refuses {newly_refused} and newly admits {newly_admitted}.".format(
                **totals
            )
        )
    if unjudged:
        click.echo(
            f"Not judged: {', '.join(unjudged)}. Quotas, budgets and queues depend on when "
            "requests come, so they may refuse more. Try them under audit_limits."
        )
    if totals["without_model"]:
        click.echo(
            f"{totals['without_model']} named no known model, so the context and token ids went "
            "unchecked. Give --model, or list the name under the policy's models."
        )
