"""The command `sign-in`, and the options of `add` that concern remote servers."""

import sys
from typing import Any

import click

from ecl_sidecar.admin.review.workflow import require_server
from ecl_sidecar.admin.sign_in import sign_in_to
from ecl_sidecar.claim.headers import REFERENCE
from ecl_sidecar.claim.parser import read_claim
from ecl_sidecar.cli.common import on_instance
from ecl_sidecar.cli.secret import read_secret, store_secret
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.secrets import as_secret

_TOKEN = "TOKEN"


@click.command("sign-in")
@click.argument("name")
@on_instance
def sign_in(instance: Instance, name: str) -> None:
    """Sign in to the remote server NAME with OAuth. The gateway needs no restart."""
    instance.require_owner("sign in")
    servers = read_claim(instance.claim_file).servers
    require_server(name, servers)
    if not servers[name].oauth:
        raise Problem(f"{name} does not use OAuth.", "Give it a `url` and `oauth = true`.")
    if not sign_in_to(instance, name, servers[name]):
        sys.exit(1)


def add_implied_settings(settings: dict[str, Any], token: bool) -> None:
    """Adds to a server's table what its other options imply."""
    if "oauth_scopes" in settings:
        settings["oauth_scopes"] = " ".join(settings["oauth_scopes"]).split()
    if any(key.startswith("oauth_") for key in settings):
        settings["oauth"] = True
    if token:
        headers = settings.setdefault("headers", {})
        has_other = "oauth" in settings or "authorization" in map(str.lower, headers)
        if "url" not in settings or has_other:
            raise click.UsageError("--token goes with --url, and with no other way to authorize.")
        headers["Authorization"] = f"Bearer ${{{_TOKEN}}}"
    texts = [settings.get(key, "") for key in ("url", "proxy")]
    texts += settings.get("headers", {}).values()
    if named := REFERENCE.findall(" ".join(texts)):
        settings["secrets"] = list(dict.fromkeys((*settings.get("secrets", ()), *named)))


def store_token(instance: Instance, name: str) -> None:
    """With nothing on standard input, a token that is already stored stays."""
    if data := read_secret("Token"):
        token = as_secret(data, _TOKEN).strip().removeprefix("Bearer ")
        store_secret(instance, name, _TOKEN, token.encode())
