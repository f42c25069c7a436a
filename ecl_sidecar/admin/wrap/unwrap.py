"""Putting wrapped entries back, and taking out of the gateway what came with them."""

import contextlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.wrap import undo
from ecl_sidecar.admin.wrap.documents import Document, Key, at
from ecl_sidecar.admin.wrap.entries import Entry, entries_of
from ecl_sidecar.admin.wrap.migration import drop_disclosures
from ecl_sidecar.admin.wrap.projects import known_configs
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.admin.wrap.variables import with_line_back
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import Secrets


class Unwrapping:
    def __init__(self, review: Review, user: User) -> None:
        self.ledger = undo.read_ledger(review.instance)
        self._review, self._instance, self._user = review, review.instance, user
        self._restored: set[str] = set()
        self._files = self.ledger.configs()

    def restore(self, rewrite: undo.Rewrite) -> bool:
        """False if the entry is gone, or the user has made it something else."""
        path, found = Path(rewrite.path), False

        def change(text: str) -> str:
            nonlocal found
            document = Document(path, text, rewrite.toml)
            if key := self._key_now(rewrite, document):
                found = True
                return rewrite.undone(document, key).text
            entry = at(document.data, rewrite.key)
            found = isinstance(entry, dict) and entry == entry | rewrite.taken
            return text

        if self._user.exists(path):
            self._user.edit(path, change)
        if found:
            self._restored.add(rewrite.server)
        # Until its server is removed, an entry that comes back can still be restored.
        if found or rewrite.server not in self._review.draft.claim.servers:
            self._restore_lines(rewrite.server)
            self.ledger.rewrites.remove(rewrite)
            undo.write_ledger(self._instance, self.ledger)
        return found

    def _key_now(self, rewrite: undo.Rewrite, document: Document) -> Key | None:
        """The user may have renamed the entry."""
        table = rewrite.key[:-1]
        entries = at(document.data, table)
        others = {each.key for each in self.ledger.rewrites if each.path == rewrite.path}
        keys = [
            (*table, name)
            for name, members in (entries.items() if isinstance(entries, dict) else ())
            if isinstance(members, dict)
            and Entry(document.path, rewrite.dialect, members=members).connects_to == rewrite.server
        ]
        if rewrite.key in keys:
            return rewrite.key
        renamed = (
            key for key in keys if key not in others and at(document.data, rewrite.key) is None
        )
        return next(renamed, None)

    def _restore_lines(self, server: str) -> None:
        for moved in [each for each in self.ledger.lines if each.server == server]:
            if not self._user.exists(path := Path(moved.path)):
                raise Problem(
                    f"{path} is gone, so {moved.name} has nowhere to go back to.",
                    "Make that file, even empty, and run `unwrap` again.",
                )
            self._user.edit(path, partial(with_line_back, name=moved.name, line=moved.line))
            self.ledger.lines.remove(moved)

    def fill_blanks(self) -> None:
        """Comes after `restore`, since a comment in an entry may have one."""
        wrapped = {each.server for each in self.ledger.rewrites} - self._restored
        for blank in [each for each in self.ledger.blanks if each.server not in wrapped]:
            if self._user.exists(path := Path(blank.path)):
                self._user.edit(path, blank.filled)
            self.ledger.blanks.remove(blank)
            undo.write_ledger(self._instance, self.ledger)

    def unused_servers(self, all_added: bool) -> list[str]:
        """Those that no entry now reaches, of the restored ones or of all that `wrap` added."""
        entries = entries_of(self._user, known_configs(self._user) | self._files)
        used = {each.connects_to for each in entries} | {e.server for e in self.ledger.rewrites}
        added = (name for name in self.ledger.servers if all_added or name in self._restored)
        return sorted(name for name in added if name not in used)

    def keep_servers(self, names: Iterable[str]) -> None:
        """From now on they count as added by hand."""
        for name in names:
            del self.ledger.servers[name]
        undo.write_ledger(self._instance, self.ledger)

    def remove_servers(self, names: Iterable[str]) -> None:
        """A secret that was stored or changed by hand is kept, as no config has it."""
        store = Secrets(self._instance)
        for name in names:
            secrets = self.ledger.servers[name].secrets
            self._review.draft.drop("servers", name)
            drop_disclosures(self._review, self.ledger, name)
            self._review.remove(name)
            for variable, value in secrets.items():
                with contextlib.suppress(Problem):
                    if store.get(name, variable) == value:
                        store.remove(name, variable)
            undo.write_ledger(self._instance, self.ledger)
