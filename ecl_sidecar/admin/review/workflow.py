"""The review workflow: run the servers, build the lock that the claim gives, and sign it."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from ecl_sidecar.admin.accounts import forget_unused_account
from ecl_sidecar.admin.packages.build_sandbox import StepFailed
from ecl_sidecar.admin.packages.installer import remove_unused
from ecl_sidecar.admin.review.launch_plan import plan_launch, plan_services
from ecl_sidecar.admin.review.pins import check_parties, check_telemetry, pinned_rules
from ecl_sidecar.admin.review.survey import survey_all
from ecl_sidecar.admin.review.validation import vet
from ecl_sidecar.admin.second_operator import confirm_lock
from ecl_sidecar.claim.editor import Draft
from ecl_sidecar.claim.lock import Launch, Lock, read_lock, write_lock
from ecl_sidecar.claim.lock_builder import builtin_survey, lock_server, next_lock
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.claim.survey import Failure, Survey
from ecl_sidecar.clock import Clock
from ecl_sidecar.control.client import record_change
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import file_lock
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.paths import invoking_user
from ecl_sidecar.text import brief


def lock_in_force(instance: Instance) -> Lock | None:
    trust = read_trust_policy(instance)
    with contextlib.suppress(Problem):
        return read_lock(instance, trust, Clock().wall())[0]
    return None


def changing(instance: Instance) -> contextlib.AbstractContextManager[None]:
    """The file lock held by whatever writes the claim, the lock or the trust policy."""
    instance.require_owner("change the gateway")
    return file_lock(instance.config / "review.lock")


def require_server(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise Problem(f"The claim has no server {brief(name)}.", suggestion(name, known))


class Review:
    """A draft of the claim and what its servers offer. Nothing takes effect before `accept`."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.draft = Draft(instance)
        self.before = lock_in_force(instance)
        self.seen: dict[str, tuple[Launch, Survey]] = {}
        self.failures: dict[str, Failure] = {}
        self.unrecorded: str | None = None
        """Why the lock that was signed is not yet in the chain."""
        self._reviewed = dict(self.before.servers) if self.before else {}
        self._in_force = set(self._reviewed)

    @classmethod
    @contextlib.contextmanager
    def opened(cls, instance: Instance) -> Iterator["Review"]:
        with changing(instance):
            review = cls(instance)
            try:
                yield review
            finally:
                review._remove_unused()

    def examine(self, names: Iterable[str], upgrade: bool = False) -> None:
        """Runs these servers. One that fails stays as its last review left it."""
        claim, launches = self.draft.claim, {}
        for name in names:
            require_server(name, claim.servers)
            last = None if upgrade else self._reviewed.get(name)
            earlier = last.launch if last else None
            try:
                launches[name] = plan_launch(self.instance, name, claim.servers[name], earlier)
            except Problem as problem:
                output = problem.output if isinstance(problem, StepFailed) else ""
                self.failures[name] = Failure(problem.cause, problem.fix, output)
        running = [each for name, each in launches.items() if not claim.servers[name].scopes]
        surveys = survey_all(self.instance, running, claim.limits)
        for name, launch in launches.items():
            outcome = surveys.get(name) or builtin_survey(claim.servers[name])
            if isinstance(outcome, Failure):
                self.failures[name] = outcome
            else:
                known = self._reviewed.get(name)
                self.seen[name] = launch, outcome.continuing(known, claim.servers[name])

    def proposal(self) -> Lock:
        """Servers that were not examined keep their last review, whatever the claim now says."""
        claim, servers, declared = self.draft.claim, {}, {}
        for name, server in claim.servers.items():
            if name in self.seen:
                servers[name] = lock_server(server, *self.seen[name], self._reviewed.get(name))
                declared[name] = server
                vet(servers[name])
            elif self.before and name in self._reviewed:
                servers[name] = self._reviewed[name]
                declared[name] = self.before.claim.servers[name]
        claim = replace(claim, servers=declared)
        check_parties(self.instance, claim)
        if claim.telemetry and not (self.before and self.before.claim.telemetry == claim.telemetry):
            check_telemetry(self.instance, claim.telemetry)
        services = plan_services(claim)
        rules = pinned_rules(self.instance, claim, servers, self.draft.claim.servers)
        by, now = invoking_user(), Clock().wall()
        return next_lock(self.instance, self.before, claim, servers, services, rules, by, now)

    def differs(self, lock: Lock) -> bool:
        content = attrgetter("claim", "servers", "services", "rules")
        return self.before is None or content(self.before) != content(lock)

    def remove(self, name: str) -> None:
        """Signs the lock in force less that server, and no other edit to the claim."""
        require_server(name, {*self.draft.claim.servers, *self._reviewed})
        self.draft.drop("servers", name)
        if old := self.before:
            servers = {other: each for other, each in old.servers.items() if other != name}
            rest = old.claim, servers, old.services, old.rules
            lock = next_lock(self.instance, old, *rest, invoking_user(), Clock().wall())
            self.accept(lock)
            self.before = lock
        self.draft.save()

    def accept(self, lock: Lock) -> None:
        confirm_lock(self.instance, self.before, lock)
        self.draft.save()
        write_lock(self.instance, lock)
        self._in_force = set(lock.servers)
        self.unrecorded = record_change(self.instance)

    def _remove_unused(self) -> None:
        if lock := lock_in_force(self.instance):
            remove_unused(self.instance, lock.launches())
        for name in {*self.seen, *self.failures, *self._reviewed} - self._in_force:
            with contextlib.suppress(Problem):  # its server may still be ending
                forget_unused_account(self.instance, name)
