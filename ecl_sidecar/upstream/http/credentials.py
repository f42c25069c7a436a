"""The headers that identify the gateway to one remote server (MG1-009).

They come from the lock and the broker alone. Nothing that the agent sends has a part in them.
"""

import contextlib
import math
import time
from urllib.parse import quote

import anyio
from msgspec.structs import replace

from ecl_sidecar.claim.headers import REFERENCE, SIGN_IN_KEY, fill
from ecl_sidecar.claim.lock import Launch, Remote
from ecl_sidecar.decision.remote import FetchSecrets
from ecl_sidecar.instance import Instance
from ecl_sidecar.upstream.oauth import protocol
from ecl_sidecar.upstream.oauth.protocol import SignIn
from ecl_sidecar.upstream.oauth.token_store import TokenStore
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https

_RETRY_SECONDS = 10
_MAX_SCOPES = 100


def filled(remote: Remote, secrets: dict[str, str]) -> tuple[str, dict[str, str], str | None]:
    """The URL, the headers and the proxy's URL, with their secrets in place."""

    def in_url(url: str) -> str:
        return fill(url, lambda name: quote(secrets[name], safe=""))

    headers = {
        name.lower(): fill(value, secrets.__getitem__).strip()
        for name, value in remote.headers.items()
    }
    return in_url(remote.url), headers, in_url(remote.proxy) if remote.proxy else None


class Credentials:
    """One server's URL, headers and proxy with their secrets in place, kept up to date."""

    def __init__(self, instance: Instance, launch: Launch, remote: Remote, fetch: FetchSecrets):
        self._instance, self._launch, self._remote, self._fetch = instance, launch, remote, fetch
        self.url = ""
        self.proxy: str | None = None
        self.headers: dict[str, str] = {}
        self._lock = anyio.Lock()
        self._store: TokenStore | None = None
        self._file_version: object = None
        self._good_until = 0.0
        self._rejected: str | None = None
        self._sign_in_again = f"Run `{instance.command('sign-in', launch.name)}`."

    def are_fresh(self) -> bool:
        unchanged = self._store is None or self._store.file_version() == self._file_version
        return unchanged and time.time() < self._good_until

    async def freshen(self) -> None:
        """Fetches the secrets and refreshes the token, if that is due. Raises `ServerFault`."""
        if self.are_fresh():
            return
        async with self._lock:
            if self.are_fresh():
                return
            secrets = await self._stored_secrets()
            self.url, headers, self.proxy = filled(self._remote, secrets)
            if self._remote.oauth:
                sign_in = await self._signed_in(secrets[SIGN_IN_KEY])
                headers["authorization"] = f"Bearer {sign_in.access_token}"
            else:
                self._good_until = math.inf
            self.headers = headers

    async def refused(self, response: https.Response, sent: https.Headers) -> str:
        """Takes note of a 401 or 403 for the next request, and says what the user can do."""
        name, command = self._launch.name, self._instance.command
        self._good_until = 0.0
        if response.status == 401:
            self._rejected = sent.get("authorization")
        if self._store:
            if response.status == 401:
                return f"Try again. If that fails too, run `{command('sign-in', name)}`."
            asked = protocol.bearer_challenge(response)
            if asked.error != "insufficient_scope":
                return "Check what the account that signed in may do."
            await self._remember_scopes(self._store, asked.scope.split())
            return f"It needs a wider scope. {self._sign_in_again}"
        if commands := self._set_secret(self._remote.url, *self._remote.headers.values()):
            if response.status == 401:
                return f"Store a valid one with {commands}."
            return f"Check what the credential may do. Another can be stored with {commands}."
        offers_oauth = protocol.bearer_challenge(response).resource_metadata
        options = "--oauth or --token" if offers_oauth else "--token"
        return f"Add the server with {options}. If it is in the claim already, `remove` it first."

    def proxy_refused(self) -> str:
        """Has the next request fetch the password again, and says how to replace it, if any."""
        self._good_until = 0.0
        commands = self._set_secret(self._remote.proxy or "")
        return commands and f"Store a valid one with {commands}."

    def _set_secret(self, *templates: str) -> str:
        """The command for each secret that they name."""
        return " or ".join(
            f"`{self._instance.command('secret', 'set', self._launch.name, variable)}`"
            for variable in dict.fromkeys(REFERENCE.findall(" ".join(templates)))
        )

    async def _stored_secrets(self) -> dict[str, str]:
        try:
            return await self._fetch(self._launch) if self._launch.secrets else {}
        except OSError as error:
            raise ServerFault(f"The server's secrets could not be had: {error.strerror}.") from None
        except ServerFault as fault:
            raise (self._signed_out() if SIGN_IN_KEY in fault.cause else fault) from None

    def _signed_out(self) -> ServerFault:
        return ServerFault("The gateway is not signed in to the server.", self._sign_in_again)

    async def _signed_in(self, key: str) -> SignIn:
        store = self._store = TokenStore(self._instance, self._launch.name, self._remote.url, key)
        self._good_until = 0.0
        try:
            async with store.lock():
                if (sign_in := store.read()) is None:
                    raise self._signed_out()
                if self._rejected == f"Bearer {sign_in.access_token}":
                    sign_in = replace(sign_in, renew_at=1, expires_at=1)
                if time.time() >= (sign_in.renew_at or math.inf):
                    with anyio.CancelScope(shield=True):  # or a rotated token would be lost
                        sign_in = await self._refreshed(store, sign_in)
                self._file_version = store.file_version()
                self._good_until = sign_in.renew_at or math.inf
                self._rejected = None
                return sign_in
        except FileNotFoundError:
            raise self._signed_out() from None
        except OSError as error:
            cause = f"The gateway cannot keep its sign-in: {error.strerror}."
            raise ServerFault(cause, f"Check {self._instance.sign_ins}.") from None

    async def _refreshed(self, store: TokenStore, old: SignIn) -> SignIn:
        """If it cannot be refreshed, the old token serves for as long as it is valid."""
        ends = old.expires_at or 0
        kept = replace(old, renew_at=min(time.time() + _RETRY_SECONDS, ends))
        fault = ServerFault("The gateway's sign-in to the server has ended.", self._sign_in_again)
        try:
            if old.refresh_token:
                await store.write(kept)  # a full disk shows before the refresh token is spent
                grant = {"grant_type": "refresh_token", "refresh_token": old.refresh_token}
                new = await protocol.get_tokens(self._remote, self.proxy, old, **grant)
                await store.write(new)
                return new
        except protocol.GrantRefused:
            await store.write(kept := replace(kept, refresh_token=""))
        except protocol.Unreachable as failure:
            fault = failure
        except ServerFault as failure:
            fix = f"If that lasts, run `{self._instance.command('sign-in', self._launch.name)}`."
            fault = ServerFault(failure.cause, fix, failure.detail)
        if time.time() >= ends:
            raise fault
        return kept

    async def _remember_scopes(self, store: TokenStore, scopes: list[str]) -> None:
        """The next sign-in asks for these too."""
        with contextlib.suppress(OSError):
            async with store.lock():
                if (sign_in := store.read()) and set(scopes) - set(sign_in.scopes):
                    wider = tuple(dict.fromkeys((*sign_in.scopes, *scopes)))[:_MAX_SCOPES]
                    await store.write(replace(sign_in, scopes=wider))
