"""An HTTP/1.1 client over TLS that sends a request at most once (MG1-011).

It follows no redirect, and takes no proxy, certificate or key log from the environment. The caller
bounds the time, with a cancel scope.
"""

from ecl_sidecar.wire.https.client import Client, Headers, is_loopback
from ecl_sidecar.wire.https.failures import (
    AddressNotAllowed,
    Failure,
    NoResponse,
    NotSent,
    ProxyFailure,
    TooLarge,
    UnknownAuthority,
    UntrustedCertificate,
)
from ecl_sidecar.wire.https.response import Response

__all__ = [
    "AddressNotAllowed",
    "Client",
    "Failure",
    "Headers",
    "NoResponse",
    "NotSent",
    "ProxyFailure",
    "Response",
    "TooLarge",
    "UnknownAuthority",
    "UntrustedCertificate",
    "is_loopback",
]
