"""`admission validate`."""

from pathlib import Path

import click

from admission.accounts.keys import KeySource
from admission.cli.options import FILE, sampler_option, setting
from admission.engines import External, Sampler
from admission.policy.policy import OTHER, read_policy, tenants_of
from admission.process.errors import SetupError
from admission.server.guard import vet_for_envoy


@click.command()
@click.argument("policy", type=FILE)
@click.option("--keys", type=click.Path(path_type=Path), help="Also check this key file.")
@setting("--engine", "As the guard is given it.", multiple=True, metavar="URL")
@sampler_option("none", "Read the policy as a guard does, or as a service with a sampler.")
def validate(policy: Path, keys: Path | None, engine: tuple[str, ...], sampler: str) -> None:
    """Check a policy, as in CI. It asks no engine, and opens none of the files that it names.

    Prints every error with its line, and then exits with 2.
    """
    kind = External if sampler == "none" else Sampler
    try:
        file = read_policy(policy.read_bytes(), kind, engine, opens_files=False)
        if kind is External:
            vet_for_envoy(tenants_of(file), file.engines)
    except SetupError as error:
        raise SetupError(f"Bad policy {policy}: {error}") from error
    tenants = {*file.tenants, OTHER}
    every = KeySource(keys).current.values() if keys else ()
    if lost := [k for k in every if k.tenant not in tenants and not (k.gateway or k.expired)]:
        named = ", ".join(f"{key.id} of {key.tenant!r}" for key in lost[:20])
        raise SetupError(f"The policy doesn't list the tenants of these keys: {named}.")
    click.echo(f"{policy} is valid. Tenants: {len(file.tenants)}. Models: {len(file.models)}.")
