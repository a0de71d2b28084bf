"""The gRPC server's options, and taking a port."""

import os
import socket

import grpc

from admission.bounds.table import TRANSPORT_BYTES
from admission.gateway.intake import FLOW_CONTROL_OPTIONS
from admission.process.errors import SetupError
from admission.server.settings import Settings
from admission.server.tls import server_credentials

OPTIONS = [
    ("grpc.max_receive_message_length", TRANSPORT_BYTES),
    # On by default, which lets a second server share a busy port in silence.
    ("grpc.so_reuseport", 0),
    # Clients of a headless Service look for new replicas only when a connection ends.
    # Streams that are running by then go on to their end.
    ("grpc.max_connection_age_ms", 120_000),
    # Finds callers that vanished without closing, and so frees their room.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Past these, gRPC cancels the calls of a burst before any handler has seen them.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 50_000),
    # It also cancels any call that it has not handed to a handler in this many seconds. The
    # default of 30 is too short for a burst on a slow machine.
    ("grpc.server_max_unrequested_time_in_server", 3600),
    *FLOW_CONTROL_OPTIONS,
]


def bind(server: grpc.aio.Server, settings: Settings) -> str:
    """Take the port, and return the address with its real port number."""
    credentials = server_credentials(settings)
    if not (address := settings.listen):
        return ""
    host = address.rpartition(":")[0]
    # gRPC would log its own paragraph, and raise without the cause.
    listen(address, "--listen").close()
    try:
        if credentials:
            return f"{host}:{server.add_secure_port(address, credentials)}"
        return f"{host}:{server.add_insecure_port(address)}"
    except RuntimeError as error:
        raise SetupError(f"Cannot listen on {address}. Change --listen.") from error


def listen(address: str, flag: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host.strip("[]"), int(port)), family=family, dualstack_ipv6=host == "[::]"
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0) if (error.errno or 0) > 0 else "no such address here"
        raise SetupError(f"Cannot listen on {address}: {cause}. Change {flag}.") from error
