"""Reads the trust anchors of a `ca_file` (MG1-011), and names them for a reviewer."""

import hashlib
import re
import ssl
import warnings
from pathlib import Path

from cryptography import x509

from ecl_sidecar.admin.wrap.user import read_regular_file
from ecl_sidecar.errors import Problem

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----\n[\w+/=\s]+-----END CERTIFICATE-----", re.A)


def read_anchors(path: str) -> str:
    """Only the certificates, since the file may also hold a private key."""
    try:
        text = read_regular_file(Path(path)).decode(errors="replace").replace("\r\n", "\n")
        anchors = "".join(f"{each}\n" for each in _CERTIFICATE.findall(text))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=anchors)
    except (ValueError, ssl.SSLError):
        raise Problem(f"{path} holds no certificate.", "Give a file in PEM format.") from None
    except OSError as error:
        raise Problem(f"{path} cannot be read: {error.strerror}.", "Correct `ca_file`.") from None
    return anchors


def subjects_of(anchors: str) -> dict[str, str]:
    """Each certificate's subject, by its fingerprint."""
    encoded = map(ssl.PEM_cert_to_DER_cert, _CERTIFICATE.findall(anchors))
    return {f"sha256:{hashlib.sha256(each).hexdigest()}": _subject(each) for each in encoded}


def _subject(certificate: bytes) -> str:
    """Some old roots that OpenSSL accepts are too irregular for this parser."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return x509.load_der_x509_certificate(certificate).subject.rfc4514_string()
    except (ValueError, x509.InvalidVersion):
        return "an unreadable subject"
