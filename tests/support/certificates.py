"""Certificates for localhost that trustme doesn't issue."""

import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

YESTERDAY, TOMORROW = (datetime.now(UTC) + timedelta(days) for days in (-1, 1))


class Certificate:
    def __init__(self, authority, key=None, has_san=True, signs=True):
        key = key or ec.generate_private_key(ec.SECP256R1())
        self.serial = x509.random_serial_number()
        names = _name_of(authority), x509.Name.from_rfc4514_string("CN=localhost")
        draft = x509.CertificateBuilder(*names, key.public_key(), self.serial, YESTERDAY, TOMORROW)
        draft = draft.add_extension(x509.KeyUsage(signs, False, True, *[False] * 6), True)
        if has_san:
            san = x509.SubjectAlternativeName([x509.DNSName("localhost")])
            draft = draft.add_extension(san, False)
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        self._pem = _signed(draft, authority) + secret

    def configure_cert(self, context):
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self._pem)
            context.load_cert_chain(file.name)


def revocations(authority, certificate):
    draft = x509.CertificateRevocationListBuilder(_name_of(authority), YESTERDAY, TOMORROW)
    entry = x509.RevokedCertificateBuilder(certificate.serial, YESTERDAY).build()
    return _signed(draft.add_revoked_certificate(entry), authority)


def _name_of(authority):
    return x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject


def _signed(draft, authority):
    key = load_pem_private_key(authority.private_key_pem.bytes(), None)
    return draft.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
