"""The gRPC port's certificates, which may be renewed on disk while it serves."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from admission.errors import SetupError
from admission.server.settings import Settings

log = logging.getLogger(__name__)


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise SetupError("TLS needs both --tls-cert and --tls-key.")
    files = _Files(cert, key, client_ca)
    # gRPC's type stubs leave out that None means "unchanged".
    renewed: Any = files.if_renewed
    return grpc.dynamic_ssl_server_credentials(files.load(), renewed, bool(client_ca))


class _Files:
    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._seen: list[bytes] = []

    def load(self) -> grpc.ServerCertificateConfiguration:
        try:
            self._seen = self._read()
            # gRPC would report a bad file as a port that it can't bind.
            trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            trial.load_cert_chain(self._cert, self._key, password="")
            if self._client_ca:
                trial.load_verify_locations(self._client_ca)
        except OSError as error:
            raise SetupError(
                f"The TLS files are not PEM, or key and certificate differ: {error}"
            ) from error
        cert, key, *client_ca = self._seen
        return grpc.ssl_server_certificate_configuration([(key, cert)], *client_ca)

    def if_renewed(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks at each new connection."""
        with suppress(OSError):
            if self._read() != self._seen:
                try:
                    return self.load()
                except SetupError as error:
                    log.error("%s. The last good certificate stays in use.", error)
        return None

    def _read(self) -> list[bytes]:
        return [file.read_bytes() for file in (self._cert, self._key, self._client_ca) if file]
