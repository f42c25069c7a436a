"""Moving servers behind the gateway: plan, try each one, and once that is signed rewrite."""

import contextlib
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from ecl_sidecar.admin.packages.programs import connect_command
from ecl_sidecar.admin.review.validation import vet
from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.wrap import undo
from ecl_sidecar.admin.wrap.convert import MOVED_MEMBERS, Choices, Conversion
from ecl_sidecar.admin.wrap.documents import Document, at
from ecl_sidecar.admin.wrap.entries import Entry
from ecl_sidecar.admin.wrap.scrub import Blanking, Secret
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.admin.wrap.variables import assignments, filled, moved_line, unknowns, with_lines
from ecl_sidecar.claim.editor import declare_server, open_paths
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Server, split_share
from ecl_sidecar.claim.parser import parse_claim
from ecl_sidecar.claim.survey import Failure
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import Secrets, as_secret
from ecl_sidecar.text import brief

MAX_SERVERS = 200
_IDENTITY = ("command", "npm", "pypi", "program", "args", "url", "headers", "env")


@dataclass
class Plan:
    """One server of the gateway, and the entries that will reach it."""

    name: str
    server: Server
    is_new: bool
    conversions: list[Conversion] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return self.conversions[0].settings

    @property
    def secrets(self) -> dict[str, str]:
        return self.conversions[0].secrets


class Wrapping:
    def __init__(self, review: Review, user: User) -> None:
        self.plans: list[Plan] = []
        self.left: list[tuple[Entry, Failure]] = []
        self.done: list[Conversion] = []
        self.ledger = undo.read_ledger(review.instance)
        self._review, self._instance, self._user = review, review.instance, user
        self._store = Secrets(self._instance)
        self._stored = set(self._store.names())
        self._declared = review.draft.claim.servers
        self._in_force = review.before.claim.servers if review.before else {}
        self._provisional: set[tuple[str, str]] = set()
        self._unsigned: undo.Ledger | None = None
        """The ledger to go back to, from when a server is declared until the lock is signed."""

    def plan(self, entry: Entry, choices: Choices) -> None:
        """Changes nothing and runs nothing."""
        try:
            if sum(len(plan.conversions) for plan in self.plans) >= MAX_SERVERS:
                raise Problem(f"One run takes {MAX_SERVERS} entries.", "Run `wrap` again.")
            if not self._user.can_write(entry.path):
                who = self._user.account.name
                raise Problem(f"{who} cannot change that file.", "Use `add`, and edit it by hand.")
            if re.search("[\ud800-\udfff]", "".join(entry.key)):
                raise Problem("Its name is not valid Unicode.", "Rename it.")
            conversion = Conversion(entry, self._user, choices)
            self._plan_for(conversion).conversions.append(conversion)
        except Problem as problem:
            self._leave([entry], problem)

    def pass_over(self, entry: Entry, choices: Choices) -> None:
        """A disabled server is not run unasked, and its entry is a fault if it holds a secret."""
        with contextlib.suppress(Problem):
            if not all(map(unknowns, Conversion(entry, self._user, choices).secrets.values())):
                fix = f"Delete the entry, or wrap it with --only {shlex.quote(brief(entry.name))}."
                self._leave([entry], Problem("It holds a secret, though it is disabled.", fix))

    def _leave(self, entries: Iterable[Entry], why: Problem | Failure) -> None:
        failure = why if isinstance(why, Failure) else Failure(why.cause, why.fix, "")
        self.left += [(entry, failure) for entry in entries]

    def _plan_for(self, conversion: Conversion) -> Plan:
        base = _allowed_name(conversion.entry.name)
        text = tomlkit.dumps({"servers": {base: conversion.settings}})
        server = parse_claim(text, "As a server of the claim").servers[base]
        for plan in self.plans:
            if _serves_as(plan.server, server) and plan.secrets == conversion.secrets:
                return plan
        same = (
            Plan(name, other, is_new=False)
            for name, other in self._in_force.items()
            if name in self._declared
            and _serves_as(other, server)
            and self._has_secrets(name, conversion.secrets, named_alike=name == base)
        )
        plan = next(same, None) or Plan(self._free_name(base, server, conversion), server, True)
        self.plans.append(plan)
        return plan

    def _has_secrets(self, name: str, secrets: dict[str, str], named_alike: bool) -> bool:
        return all(
            self.is_stored(name, variable)
            and (named_alike if unknowns(value) else self._store.get(name, variable) == value)
            for variable, value in secrets.items()
        )

    def is_stored(self, name: str, variable: str) -> bool:
        return (name, variable) in self._stored

    def _free_name(self, base: str, server: Server, conversion: Conversion) -> str:
        """No stored secret is ever overwritten."""
        taken = {*self._in_force, *(plan.name for plan in self.plans)}
        for name, other in self._declared.items():
            # A run that was cut short may have declared it without signing.
            if not (name in self.ledger.servers and _serves_as(other, server)):
                taken.add(name)

        def is_free(name: str) -> bool:
            stored = {v: text for v, text in conversion.secrets.items() if self.is_stored(name, v)}
            return name not in taken and self._has_secrets(name, stored, named_alike=True)

        return next(filter(is_free, _names(base)))

    def try_servers(self, ask: Callable[[str, str], str | None]) -> None:
        """`ask` gives the value of a variable for a server, if anyone is there to type it."""
        review, ready = self._review, []
        for plan in (plan for plan in self.plans if plan.is_new):
            try:
                self._declare(plan, ask)
                ready.append(plan)
            except Problem as problem:
                self._give_up(plan, problem)
        review.examine(plan.name for plan in ready)
        for plan in ready:
            try:
                if plan.name in review.failures:
                    self._give_up(plan, review.failures[plan.name])
                else:
                    vet(lock_server(plan.server, *review.seen[plan.name]))
            except Problem as problem:
                del review.seen[plan.name]
                review.failures[plan.name] = Failure(problem.cause, problem.fix, "")
                self._give_up(plan, problem)

    def _declare(self, plan: Plan, ask: Callable[[str, str], str | None]) -> None:
        draft, values = self._review.draft, {}
        for variable, text in plan.secrets.items():

            def typed(unknown: str, variable: str = variable) -> str:
                if (value := ask(plan.name, unknown)) is None:
                    command = self._instance.command("secret", "set", plan.name, variable)
                    raise Problem(
                        f"{variable} comes from {brief(unknown)}, whose value is not known here.",
                        f"Run `wrap` in a terminal without --yes, or first run `{command}`.",
                    )
                return value

            if not self.is_stored(plan.name, variable):
                values[variable] = filled(text, typed)
                as_secret(values[variable].encode(errors="surrogateescape"), variable)
        before = draft.claim.disclosures
        declare_server(draft, plan.name, plan.settings)
        disclosed = [folder for folder in draft.claim.disclosures if folder not in before]
        self._unsigned = self._unsigned or undo.read_ledger(self._instance)
        added = self.ledger.servers.setdefault(plan.name, undo.Added({}, []))
        added.secrets.update(values)
        added.disclosures.extend(disclosed)
        undo.write_ledger(self._instance, self.ledger)
        for variable, value in values.items():
            self._provisional.add((plan.name, variable))
            self._store.set(plan.name, variable, value)

    def _give_up(self, plan: Plan, why: Problem | Failure) -> None:
        self.plans.remove(plan)
        self._leave((each.entry for each in plan.conversions), why)
        self._review.draft.drop("servers", plan.name)
        drop_disclosures(self._review, self.ledger, plan.name)

    def commit(self, blanking: Blanking) -> None:
        """Once the lock is signed. What undoes a change is on disk before the change is."""
        kept, self._unsigned = {plan.name for plan in self.plans}, None
        self._provisional = {each for each in self._provisional if each[0] not in kept}
        undo.write_ledger(self._instance, self.ledger)
        blanking.blank(self._instance, self.ledger, self.secrets())
        for plan in self.plans:
            command, *args = connect_command(self._instance, plan.name)
            for conversion in plan.conversions:
                try:
                    self._rewrite(conversion, plan.name, {"command": command, "args": args})
                    self.done.append(conversion)
                except Problem as problem:
                    self._leave([conversion.entry], problem)

    def _rewrite(self, conversion: Conversion, server: str, put: dict[str, Any]) -> None:
        """The ledger notes its `envFile` first, since the new entry no longer names that."""
        entry, file = conversion.entry, str(conversion.env_file)
        lines = [undo.MovedLine(file, server, e.name, e.line) for e in conversion.env_lines]

        def moved(members: Any) -> dict[str, Any]:
            pairs = members.items() if isinstance(members, dict) else ()
            return {name: value for name, value in pairs if name in MOVED_MEMBERS or name in put}

        kinds = (name for name in ("type", "transport") if isinstance(entry.members.get(name), str))
        put = {name: "stdio" for name in kinds if entry.members[name] != "stdio"} | put

        def change(before: Document) -> Document:
            if (taken := moved(at(before.data, entry.key))) != moved(entry.members):
                raise Problem("The entry was edited meanwhile.", "Run `wrap` again.")
            after = before.edited(entry.key, taken, put)
            place = str(entry.path), before.toml, entry.key
            rewrite = undo.Rewrite(
                *place, server, taken, put, *undo.difference(before.text, after.text)
            )
            others = (
                each for each in self.ledger.rewrites if (each.path, each.toml, each.key) != place
            )
            self.ledger.rewrites = [*others, rewrite]
            self.ledger.lines = list(dict.fromkeys([*self.ledger.lines, *lines]))
            undo.write_ledger(self._instance, self.ledger)
            return after

        toml = entry.dialect.toml
        self._user.edit(entry.path, lambda text: change(Document(entry.path, text, toml)).text)

    def unmoved_lines(self) -> dict[Path, list[undo.MovedLine]]:
        """The secrets that are still in the files from which wrapped entries had them."""
        found: dict[Path, list[undo.MovedLine]] = {}
        for moved in self.ledger.lines:
            with contextlib.suppress(Problem):
                text = self._user.read(path := Path(moved.path))
                if any(each.line == moved.line for each in assignments(text)):
                    found.setdefault(path, []).append(moved)
        return found

    def empty_env_file(self, path: Path, lines: list[undo.MovedLine]) -> None:
        new = {each.line: moved_line(each.name) for each in lines}
        self._user.edit(path, lambda text: with_lines(text, new))

    def secrets(self) -> list[Secret]:
        """Those that this run moves, and that earlier ones have moved."""
        servers = {each.server for each in self.ledger.rewrites} | {e.name for e in self.plans}
        stored = (each for each in self._store.names() if each[0] in servers)
        found = [Secret(*each, self._store.get(*each)) for each in stored]
        found += [Secret(plan.name, *each) for plan in self.plans for each in plan.secrets.items()]
        return [each for each in dict.fromkeys(found) if not unknowns(each.value)]

    def close(self) -> None:
        """Forgets the servers that were not signed, and their secrets."""
        for name, variable in self._provisional:
            self._store.remove(name, variable)
        if self._unsigned:
            undo.write_ledger(self._instance, self._unsigned)


def drop_disclosures(review: Review, ledger: undo.Ledger, name: str) -> None:
    """Those that came with a dropped server, unless another has come to rely on them."""
    added, servers = ledger.servers.pop(name, None), review.draft.claim.servers
    for path in added.disclosures if added else ():
        users = [other for other, server in servers.items() if path in open_paths(server)]
        if not users:
            review.draft.drop("disclosures", path)
        elif users[0] in ledger.servers:
            ledger.servers[users[0]].disclosures.append(path)


def _serves_as(server: Server, wanted: Server) -> bool:
    same = all(getattr(server, key) == getattr(wanted, key) for key in _IDENTITY)
    folders, needed = (dict(map(split_share, each.share)).keys() for each in (server, wanted))
    secrets = set(server.secrets) == set(wanted.secrets) or (server.oauth and not wanted.secrets)
    return same and secrets and needed <= folders


def _allowed_name(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name[:200]).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "-", letters).lstrip("_-")[:64].rstrip("-") or "server"


def _names(base: str) -> Iterator[str]:
    yield base
    yield from (f"{base[:56]}-{number}" for number in range(2, 10**6))
