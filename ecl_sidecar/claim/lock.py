"""The lock: the claim with everything that a review saw, signed. Only this is obeyed."""

import os
from pathlib import PurePosixPath
from typing import Literal

import msgspec
import orjson

from ecl_sidecar.claim.instance import Account, Instance
from ecl_sidecar.claim.keys import REVIEW, read_trust_policy, signer
from ecl_sidecar.claim.model import Claim, Network, Tool
from ecl_sidecar.ecl.canonical import Json, canonical, digest, digest_of
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem

LOCK_TYPE = "application/vnd.ecl-sidecar.lock+json"

Era = Literal["modern", "legacy"]


class Package(msgspec.Struct, frozen=True):
    """An installed copy of a server, with the digest that its files had at review."""

    folder: str
    digest: str
    version: str
    source: str
    """What the claim asked for, such as `npm:name@1`."""


class Remote(msgspec.Struct, frozen=True):
    """An HTTPS endpoint, with the trust anchors as they were at review."""

    url: str
    anchors: str | None
    headers: dict[str, str] = {}
    oauth: bool = False


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to reach a server. Without a command, the spawner gives only secrets."""

    name: str
    account: Account | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    secrets: tuple[str, ...] = ()
    share: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    """What the command needs from folders that servers do not otherwise see."""
    network: Network = "none"
    hosts: dict[str, int] = {}
    package: Package | None = None
    remote: Remote | None = None
    roots: tuple[str, ...] = ()
    sampling: bool = False

    def root_list(self) -> list[Json]:
        return [{"uri": PurePosixPath(folder).as_uri()} for folder in self.roots]

    def fingerprint(self) -> str:
        value: str = digest_of(msgspec.to_builtins(self))["value"]
        return value


class Mapped(msgspec.Struct, frozen=True):
    """A tool, or another method, that a review mapped (MG1-003)."""

    definition: str
    """Its RFC 8785 form, as text, because a definition may hold fractions."""
    mapping: Json
    controls: Tool
    builtin: bool = False
    """The gateway answers it itself."""


class LockedServer(msgspec.Struct, frozen=True, kw_only=True):
    launch: Launch
    era: Era
    identity: Json
    """The `id`, `name` and `version` that records give."""
    instructions: str | None
    features: tuple[str, ...]
    """Which of `resources`, `prompts`, `completions`, `logging` and `tasks` it declared."""
    tools: dict[str, Mapped]
    methods: dict[str, Mapped]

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
    register: Json | None = None
    """The Consequential Action Register. A lock that maps nothing has none."""

    def launches(self) -> list[Launch]:
        return [*(server.launch for server in self.servers.values()), *self.services.values()]


class _File(msgspec.Struct):
    format: Literal[1]
    signature: dict[str, str]
    lock: Json


def write_lock(instance: Instance, lock: Lock) -> None:
    body = msgspec.to_builtins(lock)
    key = signer(instance, read_trust_policy(instance), REVIEW)
    file = _File(1, key.signature(LOCK_TYPE, canonical(body)), body)
    text = orjson.dumps(msgspec.to_builtins(file), option=orjson.OPT_INDENT_2)
    instance.write_for_gateway(instance.lock_file, text + b"\n")


def read_lock(instance: Instance, trust: TrustPolicy, at: int) -> tuple[Lock, Json]:
    """The lock and its digest, once its signature has been verified."""
    try:
        file = msgspec.json.decode(instance.lock_file.read_bytes(), type=_File)
        body = canonical(file.lock)
        purpose = "ecl.purpose.control.v1"
        key = trust.verify_signature(file.signature, LOCK_TYPE, body, purpose=purpose, at=at)
        lock = msgspec.convert(file.lock, Lock)
        if key.principal != REVIEW.principal(instance)["id"] or lock.instance != instance.urn:
            raise ValueError("it belongs to another gateway")
    except (FileNotFoundError, ValueError, KeyError, RecursionError, Invalid) as error:
        raise Problem(
            f"{instance.lock_file} is not what a review signed: {str(error).rstrip('.')}.",
            f"Make your changes in claim.toml, then run `{instance.command('review')}`.",
        ) from None
    return lock, digest(body)


def files_stamp(instance: Instance) -> tuple[object, ...]:
    """Changes whenever the lock or the trust policy does."""
    try:
        lock, policy = os.stat(instance.lock_file), os.stat(instance.trust_policy_file)
    except OSError as error:
        return (error.errno,)
    return lock.st_ino, lock.st_ctime_ns, policy.st_ino, policy.st_ctime_ns
