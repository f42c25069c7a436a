"""A throwaway certificate authority, and certificates for servers on loopback."""

import datetime
import ipaddress
import secrets
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    """`pem` is its certificate as text, for `Remote.anchors`; `ca_file` holds the same."""

    def __init__(self, folder):
        self._folder, self._id = Path(folder), secrets.token_hex(4)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN=Test authority {self._id}")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        own = self._sign(self._name, self._key, 2, x509.BasicConstraints(True, 0), usage)
        self.pem = own.decode()
        self.ca_file = self._folder / f"ca-{self._id}.pem"
        self.ca_file.write_text(self.pem)

    def issue(self, *hosts, days=1):
        """A file with a key and its certificate. With `days=-1` it has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(map(_general_name, hosts or ("localhost", "127.0.0.1")))
        subject = x509.Name.from_rfc4514_string("CN=Test server")
        private = key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        path = self._folder / f"server-{secrets.token_hex(4)}.pem"
        path.write_bytes(private + self._sign(subject, key, days, names))
        return path

    def server_context(self, *hosts, days=1):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue(*hosts, days=days))
        return context

    def client_context(self):
        return ssl.create_default_context(cadata=self.pem)

    def _sign(self, subject, key, days, *critical):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=2),
            not_valid_after=now + datetime.timedelta(days=days),
        )
        for extension in critical:
            builder = builder.add_extension(extension, critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def _general_name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
