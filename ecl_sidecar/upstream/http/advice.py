"""What the operator can do about a host that could not be reached."""

from ecl_sidecar.wire import https


def network_advice(failure: https.Failure) -> str:
    if isinstance(failure, https.UnknownAuthority):
        return (
            "If it has a private authority, give that certificate as --ca-file, or set `ca_file` in"
            " the claim and run `review`."
        )
    if isinstance(failure, https.UntrustedCertificate):
        return "Check its URL and this machine's clock. Otherwise its operator must replace it."
    if isinstance(failure, https.ProxyFailure):
        if failure.status == 407:
            return (
                "Give a valid user and password in `proxy`, as in 'http://USER:${VAR}@HOST:PORT'."
            )
        return "Check the `proxy` setting, and that the proxy lets this host through."
    return (
        "Check its URL and the network. If it needs a proxy, give --proxy, or set `proxy` in the"
        " claim and run `review`."
    )
