"""How a request can fail. Each kind says whether the request may have been sent."""


class Failure(Exception):
    """A failed request. Its text follows a subject, "The server", and never quotes the server."""


class NotSent(Failure):
    """No byte of the request was written."""


class UntrustedCertificate(NotSent):
    """The certificate is not valid for the host under the trust anchors."""


class UnknownAuthority(UntrustedCertificate):
    """No trust anchor vouches for the certificate."""


class ProxyFailure(NotSent):
    """The proxy opened no tunnel. `status` is its answer, or 0 if it gave none."""

    def __init__(self, why: str, status: int = 0) -> None:
        super().__init__(f"could not be reached, because the proxy {why}")
        self.status = status


class AddressNotAllowed(NotSent):
    """The host has no address that the caller allows."""

    def __init__(self) -> None:
        super().__init__("is on a private network or on this machine")


class NoResponse(Failure):
    """The request may have been sent, and no whole answer came."""


class TooLarge(NoResponse):
    """The answer is over a limit."""
