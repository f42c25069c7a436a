"""Choosing the narrowest network with which a wrapped server still works."""

import re
from collections.abc import Sequence

from ecl_sidecar.admin.packages.known_servers import KnownServer
from ecl_sidecar.claim.hosts import USUAL_RATE, entries_in_urls
from ecl_sidecar.claim.launch import Network

# These URLs reach a host that they do not spell out.
_INDIRECT = re.compile(r"(?i)\+srv://|://\S*[?&](host|hostaddr|port|service)=")
_ENDPOINT = re.compile(r"(HOST|PGPORT|URL|URI|ENDPOINT)$")


def narrowest_network(
    known: KnownServer | None, words: Sequence[str], env: dict[str, str]
) -> tuple[Network, dict[str, int]]:
    """`words` and `env` are as the entry gave them. Of a secret, only a URL's host is used."""
    if known and known.offline:
        return "none", {}
    if not (known and (known.hosts or known.public or known.database)):
        return "any", {}
    texts = [*words, *env.values()]
    # With its port, a host of the user's own may be private.
    named = [entry for text in texts for entry in entries_in_urls(text, with_port=True)]
    is_unclear = not all(named) or any(map(_INDIRECT.search, texts))
    is_unclear |= any("proxy" in each.lower() for each in (*env, *words))
    is_unclear |= any(_ENDPOINT.search(name) and "://" not in env[name] for name in env)
    if known.public:
        return "any" if is_unclear or named else "public", {}
    if is_unclear or (known.database and not named):
        return "any", {}
    own = [each for each in named if each.removesuffix(":443") not in known.hosts]
    return "hosts", dict.fromkeys([*known.hosts, *own], USUAL_RATE)
