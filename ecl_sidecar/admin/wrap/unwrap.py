"""Reversing `wrap`: restoring the entries, and removing the servers that it added."""

import contextlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.wrap import undo
from ecl_sidecar.admin.wrap.clients import project_of
from ecl_sidecar.admin.wrap.configs import find_configs, known_projects, scan_configs
from ecl_sidecar.admin.wrap.documents import Document, Key, at
from ecl_sidecar.admin.wrap.entries import Definition
from ecl_sidecar.admin.wrap.env_files import restore_line
from ecl_sidecar.admin.wrap.migration import drop_disclosures
from ecl_sidecar.admin.wrap.server_data import DataMover, find_data
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import Secrets
from ecl_sidecar.spawner.git_config import is_git_copy


class Rollback:
    """One run of `unwrap`. The undo log is saved after each step, so a run can be repeated."""

    def __init__(self, review: Review, user: AgentUser) -> None:
        self.undo_log = undo.UndoLog.load(review.instance)
        self._review, self._instance, self._user = review, review.instance, user
        self._restored: set[str] = set()
        self._returned: set[str] = set()
        self._files = self.undo_log.configs()

    def select(self, paths: set[str], names: set[str]) -> list[undo.WrappedEntry]:
        entries = (each for each in self.undo_log.entries if not paths or each.path in paths)
        return [each for each in entries if not names or {each.key[-1], each.server} & names]

    def restore(self, rewrite: undo.WrappedEntry) -> bool:
        """Returns False if the entry is gone, or no longer connects to its server."""
        path = Path(rewrite.path)

        def change(text: str) -> str:
            document = Document(path, text, rewrite.toml)
            key = self._current_key(rewrite, document)
            return rewrite.undone(document, key).text if key else text

        def is_restored() -> bool:
            entry = at(Document(path, self._user.read(path), rewrite.toml).data, rewrite.key)
            return isinstance(entry, dict) and entry == entry | rewrite.taken

        found = self._user.exists(path) and (
            self._user.edit(path, change) or self._user.run(is_restored, bool)
        )
        if found:
            self._restored.add(rewrite.server)
        # Until its server is removed, an entry that comes back can still be restored.
        if found or rewrite.server not in self._review.draft.claim.servers:
            self._restore_lines(rewrite.server)
            self.undo_log.entries.remove(rewrite)
            self.undo_log.save(self._instance)
        return found

    def return_data(self, rewrite: undo.WrappedEntry) -> list[str]:
        """Must come before `restore`, so that an entry stays wrapped if its data cannot follow."""
        name, instance = rewrite.server, self._instance
        server, home = self._review.draft.claim.servers.get(name), instance.server_homes / name
        if name in self._returned or not home.is_dir() or all(map(is_git_copy, home.iterdir())):
            return []
        cwd = Path(rewrite.cwd) if rewrite.cwd else project_of(Path(rewrite.path), rewrite.client)
        links = []
        with contextlib.suppress(Problem):  # an earlier release wrapped what is now refused
            links = find_data(self._user, server, cwd, instance.same_account) if server else []
        notes = [n for each in links for n in DataMover(instance, self._user, name).copy_out(each)]
        self._returned.add(name)
        return notes or [
            f"What {name} stored while it was wrapped is in {home}."
            f" From now on it uses {self._user.home} and its own package's folder again."
        ]

    def _current_key(self, rewrite: undo.WrappedEntry, document: Document) -> Key | None:
        """Where the entry is now, since the user may have renamed it."""
        table = rewrite.key[:-1]
        entries = at(document.data, table)
        others = {each.key for each in self.undo_log.entries if each.path == rewrite.path}
        keys = [
            (*table, name)
            for name, members in (entries.items() if isinstance(entries, dict) else ())
            if isinstance(members, dict)
            and Definition.parse(members, rewrite.client).connects_to == rewrite.server
        ]
        if rewrite.key in keys:
            return rewrite.key
        renamed = (
            key for key in keys if key not in others and at(document.data, rewrite.key) is None
        )
        return next(renamed, None)

    def _restore_lines(self, server: str) -> None:
        for moved in [each for each in self.undo_log.lines if each.server == server]:
            if not self._user.exists(path := Path(moved.path)):
                raise Problem(
                    f"{path} is gone, so {moved.name} has nowhere to go back to.",
                    "Make that file, even empty, and run `unwrap` again.",
                )
            self._user.edit(path, partial(restore_line, name=moved.name, line=moved.line))
            self.undo_log.lines.remove(moved)

    def restore_scrubbed(self) -> None:
        """Must follow `restore`, since a comment inside an entry may have been scrubbed."""
        wrapped = {each.server for each in self.undo_log.entries} - self._restored
        for copy in [each for each in self.undo_log.scrubbed if each.server not in wrapped]:
            if self._user.exists(path := Path(copy.path)):
                self._user.edit(path, copy.restore)
            self.undo_log.scrubbed.remove(copy)
            self.undo_log.save(self._instance)

    def unused_servers(self, all_added: bool) -> list[str]:
        """Of the restored servers, or of all that `wrap` added, those that no entry uses."""
        configs = find_configs(self._user, known_projects(self._user)) | self._files
        used = {each.definition.connects_to for each in scan_configs(self._user, configs).entries}
        used |= {each.server for each in self.undo_log.entries}
        added = (name for name in self.undo_log.servers if all_added or name in self._restored)
        return sorted(name for name in added if name not in used)

    def keep_servers(self, names: Iterable[str]) -> None:
        """From now on they count as added by hand."""
        for name in names:
            del self.undo_log.servers[name]
        self.undo_log.save(self._instance)

    def remove_servers(self, names: Iterable[str]) -> None:
        """A secret that was stored or changed by hand is kept, as no config has it."""
        store = Secrets(self._instance)
        for name in names:
            secrets = self.undo_log.servers[name].secrets
            self._review.draft.drop("servers", name)
            drop_disclosures(self._review, self.undo_log, name)
            if self._review.before and name in self._review.before.servers:
                self._review.remove(name)
            else:  # it was removed by hand, or never signed
                self._review.draft.save()
            for variable, value in secrets.items():
                with contextlib.suppress(Problem):
                    if store.get(name, variable) == value:
                        store.remove(name, variable)
            self.undo_log.save(self._instance)
