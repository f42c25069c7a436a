"""What the operator can do about a host that could not be reached."""

from ecl_sidecar.wire import https


def network_advice(failure: https.Failure) -> str:
    if isinstance(failure, https.UnknownAuthority):
        return (
            "If it has a private authority, put that certificate in the file that --ca-file, or"
            " `ca_file` in the claim, names."
        )
    if isinstance(failure, https.UntrustedCertificate):
        return "Check its URL and this machine's clock. Otherwise its operator must replace it."
    if isinstance(failure, https.ProxyFailure):
        if failure.status == 407:
            return (
                "Give a valid user and password in `proxy`, as in 'http://USER:${VAR}@HOST:PORT'."
            )
        return "Check the `proxy` setting, and that the proxy lets this host through."
    return "Check its URL and the network. To use a proxy, give --proxy, or `proxy` in the claim."
