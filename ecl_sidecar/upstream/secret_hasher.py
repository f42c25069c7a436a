"""The short-lived process that turns every brokered secret into hashes for the launcher.

The spawner forks it. It has read the secret store as root, and given up root, by the time that
this module is imported.
"""

from collections.abc import Iterator

import msgspec

from ecl_sidecar.claim.headers import SIGN_IN_KEY
from ecl_sidecar.instance import Instance
from ecl_sidecar.output.secret_hashes import hash_secret

Secret = tuple[str, str, str]
"""A server, a variable and its value."""


def write_hashes(instance: Instance, stored: list[Secret], descriptor: int) -> None:
    """Reads the URLs of the OAuth servers from the file, and writes the hashes in their place."""
    with open(descriptor, "r+b") as file:
        urls = msgspec.json.decode(file.read(), type=dict[str, str])
        secrets = [*stored, *_oauth_tokens(instance, stored, urls)]
        hashes = [each for secret in secrets for each in hash_secret(*secret)]
        file.seek(0)
        file.write(msgspec.json.encode(hashes))
        file.truncate()


def _oauth_tokens(
    instance: Instance, stored: list[Secret], urls: dict[str, str]
) -> Iterator[Secret]:
    for server, variable, key in stored:
        if variable == SIGN_IN_KEY and server in urls:
            from ecl_sidecar.upstream.oauth.token_store import TokenStore  # slow to import

            if sign_in := TokenStore(instance, server, urls[server], key).read():
                yield server, "ACCESS_TOKEN", sign_in.access_token
                yield server, "REFRESH_TOKEN", sign_in.refresh_token
                yield server, "CLIENT_SECRET", sign_in.client_secret
