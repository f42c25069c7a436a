"""Moving servers behind the gateway: plan, try each server, sign, and then rewrite the configs."""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ecl_sidecar.admin.packages.known_servers import package_name
from ecl_sidecar.admin.packages.programs import connect_command
from ecl_sidecar.admin.review.launch_plan import rehearse
from ecl_sidecar.admin.review.validation import vet
from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.wrap import env_files, undo
from ecl_sidecar.admin.wrap.convert import Conversion, Overrides, claim_table, convert
from ecl_sidecar.admin.wrap.documents import Document, at
from ecl_sidecar.admin.wrap.entries import TRANSPORT_MEMBERS, ServerEntry, replaceable_members
from ecl_sidecar.admin.wrap.runners import SOURCE_KEYS
from ecl_sidecar.admin.wrap.scrub import Scrubber
from ecl_sidecar.admin.wrap.secret_copies import Secret
from ecl_sidecar.admin.wrap.server_data import DataLink, DataMover, find_data
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.admin.wrap.variables import resolve, unresolved
from ecl_sidecar.claim.editor import declare_server, open_paths
from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Server
from ecl_sidecar.claim.survey import Failure
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import Secrets, as_secret
from ecl_sidecar.text import brief

MAX_SERVERS = 200
_IDENTITY = ("command", *SOURCE_KEYS, "image", "volumes", "args", "url", "headers", "env", "cwd")


@dataclass
class ServerPlan:
    """One server of the gateway, and the entries that will reach it."""

    name: str
    server: Server
    secrets: dict[str, str]
    is_new: bool
    conversions: list[Conversion] = field(default_factory=list)
    data: list[DataLink] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Migration:
    """One run of `wrap`. Its steps are `plan`, `try_servers`, the review's signature, `commit`."""

    def __init__(self, review: Review, user: AgentUser) -> None:
        self.plans: list[ServerPlan] = []
        self.failures: list[tuple[ServerEntry, Failure]] = []
        self.wrapped: list[ServerEntry] = []
        self.data_notes: list[str] = []
        self._started_ns = time.time_ns()
        self.undo_log = undo.UndoLog.load(review.instance)
        self._review, self._instance, self._user = review, review.instance, user
        self._store = Secrets(self._instance)
        self._stored = set(self._store.names())
        self._declared = review.draft.claim.servers
        self._in_force = review.before.claim.servers if review.before else {}
        self._provisional: set[tuple[str, str]] = set()
        self._unsigned: undo.UndoLog | None = None
        """The undo log to go back to if the run ends before the lock is signed."""

    def plan(self, entry: ServerEntry, overrides: Overrides) -> None:
        """Changes nothing and runs nothing."""
        try:
            if sum(len(plan.conversions) for plan in self.plans) >= MAX_SERVERS:
                raise Problem(f"One run takes {MAX_SERVERS} entries.", "Run `wrap` again.")
            if not self._user.can_write(entry.path):
                who = self._user.account.name
                raise Problem(f"{who} cannot change that file.", "Use `add`, and edit it by hand.")
            if re.search("[\ud800-\udfff]", "".join(entry.key)):
                raise Problem("Its name is not valid Unicode.", "Rename it.")
            conversion = convert(entry, self._user, overrides)
            checked = rehearse(self._instance, conversion.name, conversion.server)
            if checked.copy:
                conversion.notes.append(
                    "It has secrets, so an edit to its code takes `review --upgrade`."
                )
            conversion = replace(conversion, server=checked)
            trial = self._instance.same_account
            data = find_data(self._user, conversion.server, conversion.cwd, trial)
            (plan := self._plan_for(conversion)).conversions.append(conversion)
            plan.data += [each for each in data if each.exists and each not in plan.data]
        except Problem as problem:
            self._fail([entry], problem)

    def skip_disabled(self, entry: ServerEntry, overrides: Overrides) -> None:
        """A disabled server is not run unasked, but its entry is a failure if it holds a secret."""
        with contextlib.suppress(Problem):
            if not all(map(unresolved, convert(entry, self._user, overrides).secrets.values())):
                fix = f"Delete the entry, or wrap it with --only {shlex.quote(brief(entry.name))}."
                self._fail([entry], Problem("It holds a secret, though it is disabled.", fix))

    def _fail(self, entries: Iterable[ServerEntry], why: Problem | Failure) -> None:
        failure = why if isinstance(why, Failure) else Failure(why.cause, why.fix, "")
        self.failures += [(entry, failure) for entry in entries]

    def _plan_for(self, conversion: Conversion) -> ServerPlan:
        """Reuses a plan of this run, or a server of the gateway, that is the same server."""
        server, secrets = conversion.server, conversion.secrets
        for plan in self.plans:
            if _serves_as(plan.server, server) and plan.secrets == secrets:
                return plan
        same = (
            ServerPlan(name, other, secrets, is_new=False)
            for name, other in self._in_force.items()
            if name in self._declared
            and _serves_as(other, _as_added(server, other) if name == conversion.name else server)
            and self._has_secrets(name, secrets, named_alike=name == conversion.name)
        )
        plan = next(same, None) or ServerPlan(self._free_name(conversion), server, secrets, True)
        if plan.is_new and conversion.name in self._in_force:
            other = self._in_force[conversion.name]
            keys = [key for key in _IDENTITY if getattr(other, key) != getattr(server, key)]
            differs = ", ".join(keys) or "folders or secrets"
            plan.notes.append(f"The gateway's {conversion.name} differs in its {differs}.")
        elif (plan.server.args, plan.server.projects) != (server.args, server.projects):
            folders = ", ".join((*plan.server.share, *plan.server.projects))
            plan.notes.append(f"It keeps the arguments and folders that it was given: {folders}.")
        self.plans.append(plan)
        return plan

    def _has_secrets(self, name: str, secrets: dict[str, str], named_alike: bool) -> bool:
        return all(
            self.is_stored(name, variable)
            and (named_alike if unresolved(value) else self._store.get(name, variable) == value)
            for variable, value in secrets.items()
        )

    def is_stored(self, name: str, variable: str) -> bool:
        return (name, variable) in self._stored

    def _free_name(self, conversion: Conversion) -> str:
        """A name under which no server is replaced and no stored secret is overwritten."""
        taken = {*self._in_force, *(plan.name for plan in self.plans)}
        for name, other in self._declared.items():
            # A run that was cut short may have declared it without signing.
            if not (name in self.undo_log.servers and _serves_as(other, conversion.server)):
                taken.add(name)

        def is_free(name: str) -> bool:
            stored = {v: text for v, text in conversion.secrets.items() if self.is_stored(name, v)}
            return name not in taken and self._has_secrets(name, stored, named_alike=True)

        return next(filter(is_free, _names(conversion.name)))

    def try_servers(self, ask: Callable[[str, str], str | None]) -> None:
        """Declares and starts each new server. `ask(server, variable)` prompts for a value."""
        review, ready = self._review, []
        for plan in (plan for plan in self.plans if plan.is_new):
            try:
                self._declare(plan, ask)
                ready.append(plan)
            except Problem as problem:
                self._drop_plan(plan, problem)
        review.examine(plan.name for plan in ready)
        for plan in ready:
            try:
                if plan.name in review.failures:
                    self._drop_plan(plan, review.failures[plan.name])
                else:
                    vet(lock_server(plan.server, *review.seen[plan.name]))
            except Problem as problem:
                del review.seen[plan.name]
                review.failures[plan.name] = Failure(problem.cause, problem.fix, "")
                self._drop_plan(plan, problem)

    def _declare(self, plan: ServerPlan, ask: Callable[[str, str], str | None]) -> None:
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
                values[variable] = resolve(text, typed)
                as_secret(values[variable].encode(errors="surrogateescape"), variable)
        before = draft.claim.disclosures
        declare_server(draft, plan.name, claim_table(plan.server))
        disclosed = [folder for folder in draft.claim.disclosures if folder not in before]
        self._unsigned = self._unsigned or undo.UndoLog.load(self._instance)
        added = self.undo_log.servers.setdefault(plan.name, undo.AddedServer({}, []))
        added.secrets.update(values)
        added.disclosures.extend(disclosed)
        self.undo_log.save(self._instance)
        for variable, value in values.items():
            self._provisional.add((plan.name, variable))
            self._store.set(plan.name, variable, value)

    def _drop_plan(self, plan: ServerPlan, why: Problem | Failure) -> None:
        self.plans.remove(plan)
        self._fail((each.entry for each in plan.conversions), why)
        self._review.draft.drop("servers", plan.name)
        drop_disclosures(self._review, self.undo_log, plan.name)

    def commit(self, scrubber: Scrubber) -> None:
        """Rewrites the configs, once the lock is signed. Each undo record is written first."""
        kept, self._unsigned = {plan.name for plan in self.plans}, None
        self._provisional = {each for each in self._provisional if each[0] not in kept}
        self.undo_log.save(self._instance)
        scrubber.scrub(self._instance, self.undo_log)
        for plan in self.plans:
            try:  # an entry is left as it is if its data cannot follow it
                for link in plan.data:
                    mover = DataMover(self._instance, self._user, plan.name)
                    self.data_notes += mover.copy_in(link, self._started_ns)
            except Problem as problem:
                self._fail((each.entry for each in plan.conversions), problem)
                continue
            for conversion in plan.conversions:
                try:
                    self._rewrite(conversion, plan.name)
                    self.wrapped.append(conversion.entry)
                except Problem as problem:
                    self._fail([conversion.entry], problem)

    def _rewrite(self, conversion: Conversion, server: str) -> None:
        entry = conversion.entry
        original, client = entry.original, entry.client
        kinds = (name for name in TRANSPORT_MEMBERS if isinstance(original.get(name), str))
        put: dict[str, object] = {
            n: client.stdio_type for n in kinds if original[n] != client.stdio_type
        }
        put |= client.launch_members(connect_command(self._instance, server))
        taken = {n: v for n, v in original.items() if n in put or n not in TRANSPORT_MEMBERS}

        def change(text: str) -> str:
            document = Document(entry.path, text, client.toml)
            if replaceable_members(at(document.data, entry.key), client) != original:
                raise Problem("The entry was edited meanwhile.", "Run `wrap` again.")
            return document.edited(entry.key, taken, put).text

        def record(old: str, new: str) -> None:
            """The `envFile` is recorded now, since the new entry no longer names it."""
            place, file = (str(entry.path), client.toml, entry.key), str(conversion.env_file)
            others = (e for e in self.undo_log.entries if (e.path, e.toml, e.key) != place)
            texts, cwd = undo.changed_lines(old, new), str(conversion.cwd or "")
            wrapped = undo.WrappedEntry(*place, server, taken, put, *texts, client.id, cwd)
            lines = (undo.MovedLine(file, server, e.name, e.line) for e in conversion.env_lines)
            self.undo_log.entries = [*others, wrapped]
            self.undo_log.lines = list(dict.fromkeys([*self.undo_log.lines, *lines]))
            self.undo_log.save(self._instance)

        self._user.edit(entry.path, change, record)

    def env_lines_to_move(self) -> dict[Path, list[undo.MovedLine]]:
        """The secrets that are still in the `envFile` of a wrapped entry."""

        def is_there(moved: undo.MovedLine) -> bool:
            text = self._user.read(Path(moved.path))
            return any(each.line == moved.line for each in env_files.assignments(text))

        found: dict[Path, list[undo.MovedLine]] = {}
        for moved in self.undo_log.lines:
            with contextlib.suppress(Problem):
                if self._user.run(partial(is_there, moved), bool):
                    found.setdefault(Path(moved.path), []).append(moved)
        return found

    def still_reads(self, entries: Iterable[ServerEntry], env_file: Path) -> bool:
        """Compares only the file's name, since its folder may be written with variables."""
        others = (each.definition.env_file for each in entries if each not in self.wrapped)
        return env_file.name in map(os.path.basename, others)

    def move_env_lines(self, path: Path, lines: list[undo.MovedLine]) -> None:
        new = {each.line: env_files.MOVED_COMMENT + each.name for each in lines}
        self._user.edit(path, partial(env_files.replace_lines, new=new))

    def secrets(self) -> list[Secret]:
        """The secrets that this run moves, and those that earlier runs have moved."""
        servers = {each.server for each in self.undo_log.entries} | {e.name for e in self.plans}
        stored = (each for each in self._store.names() if each[0] in servers)
        found = [Secret(*each, self._store.get(*each)) for each in stored]
        found += [Secret(plan.name, *each) for plan in self.plans for each in plan.secrets.items()]
        return [each for each in dict.fromkeys(found) if not unresolved(each.value)]

    def close(self) -> None:
        """Forgets the servers that were not signed, and their secrets."""
        for name, variable in self._provisional:
            self._store.remove(name, variable)
        if self._unsigned:
            self._unsigned.save(self._instance)


def drop_disclosures(review: Review, undo_log: undo.UndoLog, name: str) -> None:
    """Drops the disclosures added with a server, unless another server now relies on them."""
    added, servers = undo_log.servers.pop(name, None), review.draft.claim.servers
    for path in added.disclosures if added else ():
        users = [other for other, server in servers.items() if path in open_paths(server)]
        if not users:
            review.draft.drop("disclosures", path)
        elif users[0] in undo_log.servers:
            undo_log.servers[users[0]].disclosures.append(path)


def _as_added(wanted: Server, added: Server) -> Server:
    """An entry, less what only chooses a version or folders for a namesake that has its own."""
    for kind in "npm", "pypi":
        spec, theirs = getattr(wanted, kind), getattr(added, kind)
        if spec and theirs and spec.removesuffix("@latest") == package_name(theirs):
            wanted = replace(wanted, **{kind: theirs})
    folders = {split_share(each)[0] for each in added.share}
    is_folder_option = wanted.args[:1] == ("--repository",) and {*wanted.args[1:]} <= {
        ".",
        *folders,
    }
    if folders and not added.args and is_folder_option:
        wanted = replace(wanted, args=())
    if folders or added.projects:
        wanted = replace(wanted, projects=added.projects)
    return wanted


def _serves_as(server: Server, wanted: Server) -> bool:
    same = all(getattr(server, key) == getattr(wanted, key) for key in _IDENTITY)
    folders, needed = (dict(map(split_share, each.share)).keys() for each in (server, wanted))
    same &= {*wanted.projects} <= {*server.projects} and bool(
        wanted.projects or not server.projects
    )
    secrets = set(server.secrets) == set(wanted.secrets) or (server.oauth and not wanted.secrets)
    return same and secrets and needed <= folders


def _names(base: str) -> Iterator[str]:
    yield base
    yield from (f"{base[:56]}-{number}" for number in range(2, 10**6))
