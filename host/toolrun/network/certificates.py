"""The certificate authority (CA) with which the proxy terminates a tool's TLS connections.

The CA is created on first use. Its key is never serialized, and ends with the process.
"""

import os
import ssl
import threading
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from toolrun.network.rules import LOCALHOST_ALIASES
from toolrun_runtimes.ip_addresses import IPAddress
from toolrun_worker.sandbox.syscalls import syscall

_MAX_CACHED_CONTEXTS = 128
_MFD_CLOEXEC = 1
_VALIDITY = timedelta(days=3650)
_authority_lock = threading.Lock()


class _CertificateAuthority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        # Clients look up an issuer by name, so the CAs of two processes must have different names.
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"toolrun proxy CA {os.urandom(8).hex()}")])
        self.certificate = self._sign_certificate(self._name, self._key.public_key(), None)

    def issue_certificate(self, host: IPAddress | str, public_key: ec.EllipticCurvePublicKey) -> x509.Certificate:
        """Return a server certificate for `host`."""
        alternative_names = [
            x509.DNSName(alias) if isinstance(alias, str) else x509.IPAddress(alias)
            for alias in (LOCALHOST_ALIASES if host in LOCALHOST_ALIASES else [host])
        ]
        # A common name has at most 64 characters. Clients verify the alternative names.
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, str(host)[-64:])])
        return self._sign_certificate(subject, public_key, x509.SubjectAlternativeName(alternative_names))

    def _sign_certificate(
        self,
        subject: x509.Name,
        public_key: ec.EllipticCurvePublicKey,
        alternative_names: x509.SubjectAlternativeName | None,
    ) -> x509.Certificate:
        """Without `alternative_names`, the certificate is the CA's own. Strict verification needs every extension."""
        is_ca, now = alternative_names is None, datetime.now(UTC)
        key_usage = x509.KeyUsage(
            digital_signature=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_ca,
            crl_sign=is_ca,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(subject)
            .public_key(public_key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + _VALIDITY)
            .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
            .add_extension(key_usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        if alternative_names is not None:
            builder = builder.add_extension(alternative_names, critical=False)
            builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        return builder.sign(self._key, hashes.SHA256())


_create_authority_once = cache(_CertificateAuthority)


def _get_authority() -> _CertificateAuthority:
    with _authority_lock:
        return _create_authority_once()


def get_ca_certificate_pem() -> bytes:
    """Return the certificate that a tool must trust in order to reach a host that has a secret or an HTTP rule."""
    return _get_authority().certificate.public_bytes(serialization.Encoding.PEM)


@lru_cache(_MAX_CACHED_CONTEXTS)
def get_server_context(host: IPAddress | str) -> ssl.SSLContext:
    """Return the context with which the proxy presents itself as `host`.

    A handshake stores the name that the client requested in the attribute `requested_name` of its `SSLObject`.
    """
    key, password = ec.generate_private_key(ec.SECP256R1()), os.urandom(32).hex().encode()
    certificate = _get_authority().issue_certificate(host, key.public_key())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    context.sni_callback = lambda ssl_object, name, _: setattr(ssl_object, "requested_name", name)
    # `ssl` loads a key only from a path. This one refers to anonymous memory, and the key in it is encrypted.
    with open(syscall("memfd_create", "toolrun-certificate", _MFD_CLOEXEC), "wb", buffering=0) as memory_file:
        encryption = serialization.BestAvailableEncryption(password)
        memory_file.write(certificate.public_bytes(serialization.Encoding.PEM))
        memory_file.write(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
        context.load_cert_chain(f"/proc/self/fd/{memory_file.fileno()}", password=password)
    return context
