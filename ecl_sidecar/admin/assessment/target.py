"""What is assessed: a claim file, and perhaps the deployment that it belongs to."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ecl_sidecar.admin.review.survey import survey_all
from ecl_sidecar.claim.lock import Lock, read_lock
from ecl_sidecar.claim.model import Claim
from ecl_sidecar.claim.parser import read_claim
from ecl_sidecar.claim.survey import Failure, Survey
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.keystore.keys import read_trust_policy

Faults = Iterator[Problem]

USE_SEPARATE_ACCOUNTS = (
    "Make a gateway with its own accounts: `sudo ecl-sidecar init --agent USER`."
)


class NotCheckable(Exception):
    """Says why a check cannot be made here."""


class Target:
    """A part that cannot be read raises `NotCheckable`, so that no check passes without it."""

    def __init__(self, claim_file: Path, instance: Instance | None, at: int) -> None:
        self.claim_file, self.deployed, self.at = claim_file, instance, at

    @property
    def instance(self) -> Instance:
        if self.deployed is None:
            raise NotCheckable("Only a claim file was given.")
        return self.deployed

    @property
    def agent(self) -> Account:
        """The account to probe as. Probes prove nothing where there is only one account."""
        if self.instance.same_account:
            raise NotCheckable("Everything runs under one account.")
        return self.instance.agent

    @cached_property
    def claim(self) -> Claim:
        try:
            return read_claim(self.claim_file)
        except (Problem, OSError):
            raise NotCheckable("The claim cannot be read.") from None

    @cached_property
    def trust(self) -> TrustPolicy:
        try:
            return read_trust_policy(self.instance)
        except (Problem, OSError):
            raise NotCheckable("The trust policy cannot be read.") from None

    @cached_property
    def lock(self) -> Lock:
        try:
            return read_lock(self.instance, self.trust, self.at)[0]
        except (Problem, OSError):
            raise NotCheckable("The lock does not verify.") from None

    @cached_property
    def surveys(self) -> dict[str, Survey | Failure]:
        """Each server, run just as the lock says."""
        launches = [server.launch for server in self.lock.servers.values() if server.runs]
        return {
            name: each.continuing(self.lock.servers[name], self.lock.claim.servers[name])
            if isinstance(each, Survey)
            else each
            for name, each in survey_all(self.instance, launches, self.lock.claim.limits).items()
        }

    def fix_by_running(self, *words: str) -> str:
        return f"Run `{self.instance.command(*words)}`."
