"""One deployment: whom it serves, which accounts it uses and where its files are."""

import contextlib
import grp
import os
import shlex
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from ecl_sidecar.errors import Problem
from ecl_sidecar.files import replace_file
from ecl_sidecar.paths import IDENTITY_FILE, LOCK_FILE, Layout

if TYPE_CHECKING:
    from ecl_sidecar.ecl.models.common import Principal


class Account(msgspec.Struct, frozen=True):
    name: str
    uid: int
    gid: int


class Identity(msgspec.Struct, frozen=True):
    format: Literal[1]
    id: str
    agent: Account
    gateway: Account
    same_account: bool
    operator_group: str | None = None


class Instance:
    """One gateway on this host: its identity, and the paths of its files."""

    def __init__(self, layout: Layout, identity: Identity) -> None:
        self.layout, self.identity = layout, identity
        self.agent, self.gateway = identity.agent, identity.gateway
        self.same_account = identity.same_account
        self.urn = f"urn:ecl-sidecar:{identity.id}"
        self.config, self.state = Path(layout.config), Path(layout.state)
        self.run = Path(layout.run)
        self.claim_file = self.config / "claim.toml"
        self.lock_file = self.config / LOCK_FILE
        self.trust_policy_file = self.config / "trust-policy.json"
        self.earlier_policies = self.config / "earlier-policies"
        self.keys = self.config / "keys"
        self.secrets = self.config / "secrets"
        self.evidence = self.state / "evidence"
        self.sign_ins = self.state / "sign-ins"
        self.late_tools = self.state / "late-tools"
        self.server_homes = self.state / "servers"
        self.desktops_file = self.config / "desktops.json"
        self.packages = self.state / "packages"

    @classmethod
    def open(cls, layout: Layout) -> "Instance":
        path = Path(layout.config, IDENTITY_FILE)
        try:
            return cls(layout, msgspec.json.decode(path.read_bytes(), type=Identity))
        except FileNotFoundError:
            raise Problem(
                f"There is no gateway in {layout.config}.",
                "Make one with `sudo ecl-sidecar init --agent USER`, or name another with --home.",
            ) from None
        except msgspec.DecodeError as error:
            raise Problem(
                f"{path} is damaged or from a later release: {error}.",
                "Restore it from a backup, or upgrade ecl-sidecar.",
            ) from None

    @cached_property
    def actor(self) -> "Principal":
        """The governed AI system, as evidence names it."""
        from ecl_sidecar.ecl.models.common import Principal  # root has no need to load this

        return Principal(f"{self.urn}:agent:{self.agent.uid}", "ecl.principal.workload.v1")

    def command(self, *words: str) -> str:
        """The command line by which the operator does something to this instance."""
        sudo = [] if self.same_account else ["sudo"]
        return shlex.join([*sudo, "ecl-sidecar", *self.home_options, *words])

    @property
    def home_options(self) -> list[str]:
        usual = self.same_account and self.layout.config == Layout.of_trial().config
        return self.layout.options if "--home" in self.layout.options and not usual else []

    @property
    def unit_instance(self) -> str:
        """What follows the `@` in the names of its systemd units."""
        return self.agent.name + (f"-{self.identity.id[:8]}" if self.home_options else "")

    @property
    def credentials(self) -> Path | None:
        """Where a review, which runs outside the service, finds the service's credentials."""
        service = f"ecl-sidecar@{self.unit_instance}.service"
        return None if self.same_account else Path("/run/credentials", service)

    def require_owner(self, doing: str) -> None:
        """Changes are root's to make, or in a trial the one account's."""
        owner = self.agent if self.same_account else Account("root", 0, 0)
        if os.geteuid() != owner.uid:
            fix = f"Run it as {owner.name}." if self.same_account else "Run it again with sudo."
            raise Problem(f"Only {owner.name} can {doing}.", fix)

    def operator_gid(self) -> int | None:
        """The group whose members may operate the gateway besides root, if there is one."""
        with contextlib.suppress(KeyError):
            return grp.getgrnam(self.identity.operator_group or "").gr_gid
        return None

    def write_for_gateway(self, path: Path, data: bytes) -> None:
        """Writes a file that the launcher can read and cannot change."""
        mode = 0o600 if self.same_account else 0o640
        replace_file(path, data, mode, gid=self.gateway.gid)


def files_stamp(instance: Instance) -> tuple[object, ...]:
    return change_stamp(instance.lock_file, instance.trust_policy_file)


def change_stamp(*paths: Path) -> tuple[object, ...]:
    """A value that changes whenever one of the files does."""
    try:
        return tuple([(found.st_ino, found.st_ctime_ns) for found in map(os.stat, paths)])
    except OSError as error:
        return (error.errno,)
