"""The lock: the claim with everything that a review saw, signed. The gateway enforces only this."""

from typing import Literal

import msgspec
import orjson

from ecl_sidecar.claim.launch import Launch as Launch
from ecl_sidecar.claim.launch import Package as Package
from ecl_sidecar.claim.launch import Remote as Remote
from ecl_sidecar.claim.model import Claim, Tool
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models import decode_text, record
from ecl_sidecar.ecl.models.integrity import Signature
from ecl_sidecar.ecl.models.register import Register
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import REVIEW, read_trust_policy, signer

LOCK_TYPE = "application/vnd.ecl-sidecar.lock+json"
UNPINNED = "(not pinned)"
"""The version that mappings and records give for a server with `pin_version = false`."""

Era = Literal["modern", "legacy"]


class Mapped(msgspec.Struct, frozen=True):
    """A tool, or another method, that a review mapped (MG1-003)."""

    definition: str
    """Its RFC 8785 form, as text, because a definition may hold fractions."""
    mapping: record.Mapping
    controls: Tool
    builtin: bool = False
    """The gateway answers it itself."""
    listed: str | msgspec.UnsetType = msgspec.UNSET
    """The definition with its server's own order and digits, if those differ."""
    late: bool | msgspec.UnsetType = msgspec.UNSET
    """A new session lists it only after a while, or after some call."""

    @property
    def as_listed(self) -> str:
        return self.listed or self.definition


class LockedServer(msgspec.Struct, frozen=True, kw_only=True):
    """One server as it was reviewed."""

    launch: Launch
    era: Era
    identity: record.Server
    instructions: str | None
    features: tuple[str, ...]
    """Which of `resources`, `prompts`, `completions`, `logging` and `tasks` it declared, and
    `apps` if it uses MCP Apps."""
    tools: dict[str, Mapped]
    methods: dict[str, Mapped]
    offered_apps: bool | msgspec.UnsetType = msgspec.UNSET
    """Its review offered it MCP Apps, and so its sessions do. Those of 0.1.0 did not."""

    def all_mapped(self) -> list[Mapped]:
        """The tools, then the methods. A list, because a tool may be named as a method is."""
        return [*self.tools.values(), *self.methods.values()]

    def find(self, name: str) -> Mapped | None:
        """The tool or method that the operator means by a name."""
        return self.methods.get(name) or self.tools.get(name)

    def is_tool(self, mapped: Mapped) -> bool:
        return self.tools.get(mapped.mapping.tool) is mapped

    @property
    def runs(self) -> bool:
        """False for the built-in server, which has nothing to start or reach."""
        return bool(self.launch.command or self.launch.remote)


class Lock(msgspec.Struct, frozen=True, kw_only=True):
    instance: str
    version: int
    reviewed_at: str
    reviewed_by: str
    claim: Claim
    servers: dict[str, LockedServer] = {}
    services: dict[str, Launch] = {}
    """The decision service, under `decision`, and proof sources, under their obligation type."""
    rules: str | None = None
    register: Register | None = None
    """The Consequential Action Register. A lock that maps nothing has none."""

    def launches(self) -> list[Launch]:
        return [*(server.launch for server in self.servers.values()), *self.services.values()]


class _File(msgspec.Struct):
    format: Literal[1]
    signature: Signature
    lock: Json


def write_lock(instance: Instance, lock: Lock | Json) -> None:
    body = msgspec.to_builtins(lock)
    key = signer(instance, read_trust_policy(instance), REVIEW)
    file = _File(1, key.signature(LOCK_TYPE, canonical(body)), body)
    text = orjson.dumps(msgspec.to_builtins(file), option=orjson.OPT_INDENT_2)
    instance.write_for_gateway(instance.lock_file, text + b"\n")


def read_lock(instance: Instance, trust: TrustPolicy, at: int) -> tuple[Lock, Json]:
    """The verified lock, and its JSON as signed, which lacks any claim key of a later release."""
    try:
        text = instance.lock_file.read_bytes()
        file = msgspec.json.decode(text, type=_File, dec_hook=decode_text)
        body, purpose = canonical(file.lock), "ecl.purpose.control.v1"
        key = trust.verify_signature(file.signature, LOCK_TYPE, body, purpose=purpose, at=at)
        lock = msgspec.convert(file.lock, Lock, dec_hook=decode_text)
        if key.principal != REVIEW.principal(instance).id or lock.instance != instance.urn:
            raise ValueError("it belongs to another gateway")
    except (FileNotFoundError, ValueError, KeyError, RecursionError, Invalid) as error:
        raise Problem(
            f"{instance.lock_file} is not what a review signed: {str(error).rstrip('.')}.",
            f"Make your changes in claim.toml, then run `{instance.command('review')}`.",
        ) from None
    return lock, file.lock
