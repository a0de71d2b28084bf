"""The service's certificates, which may be renewed on disk while it serves."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from admission.process.errors import SetupError
from admission.server.settings import Settings

log = logging.getLogger(__name__)


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (files := _files(settings)):
        return None

    def configuration() -> grpc.ServerCertificateConfiguration:
        cert, key, *client_ca = files.contents
        return grpc.ssl_server_certificate_configuration([(key, cert)], *client_ca)

    # gRPC's type stubs leave out that None means "unchanged".
    def if_renewed() -> Any:
        return configuration() if files.renew() else None

    demands = bool(settings.tls_client_ca)
    return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed, demands)


def server_context(settings: Settings) -> ssl.SSLContext | None:
    if not (files := _files(settings)):
        return None

    def use_newest(connection: Any, *_: object) -> None:
        files.renew()
        connection.context = files.context

    # Called in every handshake, whether or not the client names a server.
    files.context.sni_callback = use_newest
    return files.context


def _files(settings: Settings) -> "_Files | None":
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise SetupError("TLS needs both --tls-cert and --tls-key.")
    return _Files(cert, key, client_ca)


class _Files:
    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._load()

    def renew(self) -> bool:
        """Asked at each new connection. True if there is a new certificate."""
        with suppress(OSError):
            if self._read() != self.contents:
                try:
                    self._load()
                    return True
                except SetupError as error:
                    log.error("%s. The last good certificate stays in use.", error)
        return False

    def _load(self) -> None:
        try:
            self.contents = self._read()
            # For gRPC too, which would report a bad file as a port that it can't bind.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._cert, self._key, password="")
            if self._client_ca:
                context.load_verify_locations(self._client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise SetupError(
                f"The TLS files are not PEM, or key and certificate differ: {error}"
            ) from error
        self.context = context

    def _read(self) -> list[bytes]:
        return [file.read_bytes() for file in (self._cert, self._key, self._client_ca) if file]
