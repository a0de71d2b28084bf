"""`admission generate`."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import grpc

from admission.bounds.table import NAMES
from admission.cli.options import FILE, setting
from admission.client import refusal_of
from admission.process.errors import SetupError
from admission.server.settings import DEFAULT_LISTEN
from admission.v1.admission_pb2 import GenerateRequest, GenerateResponse
from admission.v1.admission_pb2_grpc import AdmissionServiceStub
from admission.v1.generation_pb2 import Chat, ChatMessage, GenerationRequest, Prompt, SamplingParams
from admission.v1.verdict_pb2 import BOUND_CHAT_TEMPLATE, Refusal


@click.command()
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue the text itself, without the chat template.")
@click.option(
    "--max-tokens", type=int, default=256, show_default=True, help="The most to generate."
)
@click.option("--temperature", type=float, help="0 is greedy. 1 if unset.")
@click.option("--top-p", type=float, help="Sample from this share of the probability.")
@click.option("--top-k", type=int, help="Sample from this many tokens.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("-n", "--n", type=int, help="Choices to return.")
@click.option("--beam-width", type=int, help="Search with this many beams instead of sampling.")
@click.option("--stop", multiple=True, help="End at this text. May be repeated.")
@click.option("--bad-word", "bad_words", multiple=True, help="Never write this. May be repeated.")
@click.option("--tenant", help="Sent as x-tenant.")
@setting("--address", "The service.", default=DEFAULT_LISTEN, metavar="HOST:PORT")
@setting("--tls-ca", "Use TLS, and trust this CA.", type=FILE)
@click.option("--tls-cert", type=FILE, help="A client certificate, for mutual TLS.")
@click.option("--tls-key", type=FILE, help="Its private key.")
def generate(
    prompt: str,
    raw: bool,
    tenant: str | None,
    address: str,
    tls_ca: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    **params: Any,
) -> None:
    """Send PROMPT to a running service and stream the answer. With -, read standard input.

    Exits with 1 if the request is refused, and with 2 if the call fails.
    """
    request = _request(sys.stdin.read() if prompt == "-" else prompt, raw, params)
    if tenant and not (tenant.isascii() and tenant.isprintable()):
        raise SetupError("gRPC metadata allows only printable ASCII in --tenant.")
    with _channel(address, tls_ca, tls_cert, tls_key) as channel:
        metadata = (("x-tenant", tenant),) if tenant else ()
        try:
            responses = AdmissionServiceStub(channel).Generate(request, metadata=metadata)
            _print_choices(responses, several=(params["n"] or 1) > 1)
        except grpc.RpcError as error:
            if refusal := refusal_of(error):
                _print_refusal(refusal)
                sys.exit(1)
            advice = ""
            if "failed to connect" in (error.details() or ""):
                advice = " Is `admission serve` running there, with matching TLS flags?"
            cause = f"{error.code().name} ({error.details()})"
            raise SetupError(f"The call to {address} failed: {cause}.{advice}") from error


def _request(text: str, raw: bool, params: dict[str, Any]) -> GenerateRequest:
    try:
        chat = Chat(messages=[ChatMessage(role="user", content=text)])
        prompt = Prompt(text=text) if raw else Prompt(chat=chat)
        request = GenerationRequest(prompts=[prompt], params=SamplingParams(**params))
    except ValueError as error:
        raise SetupError(f"The request can't be sent: {error}.") from error
    return GenerateRequest(request=request)


def _channel(address: str, ca: Path | None, cert: Path | None, key: Path | None) -> grpc.Channel:
    if not (ca or cert or key):
        return grpc.insecure_channel(address)
    if bool(cert) != bool(key):
        raise SetupError("A client certificate needs both --tls-cert and --tls-key.")
    pems = [file.read_bytes() if file else None for file in (ca, key, cert)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems))


def _print_choices(responses: Iterable[GenerateResponse], several: bool) -> None:
    texts: defaultdict[int, str] = defaultdict(str)
    for response in responses:
        for adjustment in response.admission.adjustments:
            click.echo(f"Note: {adjustment.message}", err=True)
        for delta in response.choices:
            if several:
                texts[delta.index] += delta.text
            else:
                click.echo(delta.text, nl=False)
    click.echo("\n".join(f"[{index}] {texts[index]}" for index in sorted(texts)))


def _print_refusal(refusal: Refusal) -> None:
    for violation in refusal.violations:
        click.echo(f"Refused ({NAMES[violation.bound]}): {violation.message}", err=True)
        if violation.bound == BOUND_CHAT_TEMPLATE:
            click.echo("--raw sends it without a chat template.", err=True)
    if refusal.HasField("retry_after"):
        click.echo(
            f"Try again in {refusal.retry_after.ToMilliseconds() / 1000:g} seconds.", err=True
        )
