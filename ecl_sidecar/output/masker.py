"""The masker, which keeps brokered secrets from the agent and out of the evidence (MG1-009)."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from ecl_sidecar.credentials import encoded_forms
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.output.secret_hashes import SecretHash, TooManyCandidates, find_secrets
from ecl_sidecar.wire import mcp, rpc

MASKED = "ecl-sidecar/masked"
"""In the `_meta` of a result: the secrets that were masked in it."""

# Members whose text the protocol reads, so that a mask in one would break the message.
_PROTOCOL_MEMBERS = {"id", "method", "type", "mimeType", "blob", "uri", "uriTemplate", "url"}
_PROTOCOL_MEMBERS |= {"taskId", "requestState", "nextCursor", "progressToken", "resultType"}
# Members that hold the server's own data, in which those names mean nothing.
_DATA_MEMBERS = {"structuredContent", "data", "_meta"}
_UNSEARCHABLE = "too much text that resembles a secret"


class Masked(NamedTuple):
    """A server's message, made safe to pass on."""

    message: Json
    note: str = ""
    """What was done to it, for the log. Empty if it is unchanged."""
    withheld: bool = False
    """A mask would have broken it, so `message` is an error in its place."""


class Masker:
    """Finds and masks a fixed set of secrets.

    A mask ends in a tag that is particular to this deployment. That tells a real mask, which must
    never be written over its secret, from text that only looks like one.
    """

    def __init__(self, deployment_id: str, hashes: Iterable[SecretHash] = ()) -> None:
        self._deployment_id = deployment_id
        self.hashes = tuple(dict.fromkeys(hashes))
        self.longest = max((each.length for each in self.hashes), default=0)
        self._tag = f"masked-{hashlib.sha256(deployment_id.encode()).hexdigest()[:8]}"
        self._tag_forms = [form.encode() for form in encoded_forms(self._tag)]

    def including(self, hashes: Iterable[SecretHash]) -> "Masker":
        return Masker(self._deployment_id, (*self.hashes, *hashes))

    def holds_mask(self, json_text: bytes) -> bool:
        return any(map(json_text.__contains__, self._tag_forms))

    def secrets_in(self, json_text: bytes) -> str:
        """Names the secrets that occur in what `verbatim` wrote. Empty if none does."""
        try:
            return _names(find_secrets(self.hashes, json_text)) if self.hashes else ""
        except TooManyCandidates:
            return _UNSEARCHABLE

    def text(self, text: str) -> str:
        """For the operator and the evidence. Nothing writes it back, so its masks have no tag."""
        try:
            return _replace(text, _masks(find_secrets(self.hashes, verbatim(text))))
        except TooManyCandidates:
            return f"[{_UNSEARCHABLE}]"

    def message(self, message: Json) -> Masked:
        """Only strings change, and of those none that the protocol reads."""
        try:
            found = find_secrets(self.hashes, verbatim(message)) if self.hashes else {}
        except TooManyCandidates:
            return _withheld(message, _UNSEARCHABLE)
        if not found:
            return Masked(message)
        masked = _mask_strings(message, _masks(found, f"[{self._tag}]"), is_data=False)
        written = verbatim(masked)
        if left := {form: each for form, each in found.items() if verbatim(form)[1:-1] in written}:
            place = "a member's name, a number, binary data or an identifier"
            return _withheld(message, f"{_names(left)} in {place}, where it cannot be masked")
        _add_notice(masked, found)
        return Masked(masked, f"masked {_names(found)}")


class ServerMasker:
    """The masker for one running server: every secret now in the broker, and its own old ones.

    A process keeps the secrets that it started with, and a call in flight the token that it was
    sent with, after they have been replaced or removed.
    """

    def __init__(self, server: str, first: Masker, source: Callable[[], Awaitable[Masker]]) -> None:
        self._server, self._source = server, source
        self.latest = self._shared = first
        self._at_start = self._previous = self._own(first)

    def _own(self, masker: Masker) -> set[SecretHash]:
        return {each for each in masker.hashes if each.server == self._server}

    async def current(self) -> Masker:
        """Brings `latest` up to date. Raises what the source raises."""
        if (shared := await self._source()) is not self._shared:
            self._previous = self._own(self._shared) - self._own(shared) or self._previous
            self._shared, self.latest = shared, shared.including(self._at_start | self._previous)
        return self.latest


def _masks(found: dict[str, SecretHash], tag: str = "") -> list[tuple[str, str]]:
    """Longest first, because one secret may be part of another."""
    forms = sorted(found, key=len, reverse=True)
    return [(form, f"[secret {found[form].variable}]{tag}") for form in forms]


def _labels(found: dict[str, SecretHash]) -> list[str]:
    return sorted({f"{each.variable} of {each.server}" for each in found.values()})


def _names(found: dict[str, SecretHash]) -> str:
    return " and ".join(f"the secret {label}" for label in _labels(found))


def _replace(text: str, masks: list[tuple[str, str]]) -> str:
    for form, mask in masks:
        text = text.replace(form, mask)
    return text


def _mask_strings(value: Any, masks: list[tuple[str, str]], is_data: bool) -> Any:
    if isinstance(value, str):
        return _replace(value, masks)
    if isinstance(value, list):
        return [_mask_strings(item, masks, is_data) for item in value]
    if not isinstance(value, dict):
        return value
    kept = set() if is_data else _PROTOCOL_MEMBERS
    if not is_data and value.get("type") in ("image", "audio"):
        kept = kept | {"data"}
    return {
        name: item if name in kept else _mask_strings(item, masks, is_data or name in _DATA_MEMBERS)
        for name, item in value.items()
    }


def _add_notice(response: Json, found: dict[str, SecretHash]) -> None:
    """A model often sees only a result's content or an error's message."""
    notice = (
        f"ecl-sidecar masked {_names(found)} in this answer. The original is unchanged."
        " A call that holds a mask is refused, so edit around it."
    )
    if isinstance(result := response.get("result"), dict):
        rpc.add_meta(result, MASKED, _labels(found))
        for outcome in (result, result.get("result")):  # a finished task holds its call's result
            if isinstance(blocks := rpc.member(outcome, "content"), list):
                blocks.append({"type": "text", "text": notice})
    elif isinstance(rpc.member(response, "error", "message"), str):
        response["error"]["message"] += f" ({notice})"


def _withheld(message: Json, held: str) -> Masked:
    why = f"ecl-sidecar: The server answered, and its answer is withheld: it holds {held}."
    error = rpc.error(rpc.id_of(message), mcp.INTERNAL_ERROR, f"{why} Tell the user.")
    return Masked(
        error, f"it ran, and the gateway withheld its answer, which held {held}", withheld=True
    )
