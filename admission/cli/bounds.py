"""`admission bounds`."""

import json
from pathlib import Path
from typing import Any

import click

from admission.bounds.table import TABLE
from admission.cli.offline import Offline, require_tenant
from admission.cli.options import model_and_policy, sampler_option
from admission.cli.tables import print_table
from admission.policy.policy import OTHER


@click.command()
@model_and_policy
@sampler_option("none", "Read the policy as a guard does, or as a service with a sampler.")
@click.option("--tenant", default=OTHER, show_default=True, help="Whose limits to show.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def bounds(policy: Path | None, tenant: str, as_json: bool, **flags: Any) -> None:
    """Show the limits that a policy gives. Needs no server.

    A sampler's room lowers sequences and cache_tokens further; ListBounds shows by how much.
    """
    offline = Offline(**flags)
    loaded = offline.load(policy)
    require_tenant(loaded.tenants, tenant)
    terms = offline.terms(loaded, tenant)
    limits = terms.limits_for(terms.models.default)
    rows = [
        {
            "bound": rule.name,
            "limit": limits.enforced.get(rule.bound),
            "audit_limit": limits.audited.get(rule.bound),
            "unit": rule.unit,
            "description": rule.description,
        }
        for rule in TABLE
    ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        print_table(rows)
