"""Taking moved secrets out of backups, logs and comments, in a way that `unwrap` can reverse."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ecl_sidecar.admin.wrap import secret_copies, undo
from ecl_sidecar.admin.wrap.clients import Client
from ecl_sidecar.admin.wrap.documents import Document
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance


class Secret(NamedTuple):
    server: str
    variable: str
    value: str

    @property
    def label(self) -> str:
        return f"{self.variable} of {self.server}"


class Blanking:
    """Only where no setting changes by it. `remaining` finds the copies that this leaves."""

    def __init__(self, user: User, configs: Mapping[Path, Client], more: Iterable[Path]) -> None:
        self._user, self._files = user, [*configs, *more]
        real = user.does(lambda: [os.path.realpath(each) for each in configs])
        self._configs = dict(zip(real, configs.values(), strict=True))

    def remaining(self, secrets: list[Secret]) -> dict[str, list[str]]:
        return secret_copies.copies(self._user, self._files, ((e.label, e.value) for e in secrets))

    def preview(self, secrets: list[Secret]) -> list[str]:
        """The files that `blank` would change."""
        found, changeable = [], {*secret_copies.records(self._user, self._files), *self._configs}
        for path in (each for each in self.remaining(secrets) if each in changeable):
            with contextlib.suppress(Problem):
                if self._blanked(path, self._user.read(Path(path)), secrets)[1]:
                    found.append(path)
        return found

    def blank(self, instance: Instance, ledger: undo.Ledger, secrets: list[Secret]) -> None:
        def change(path: str, text: str) -> str:
            text, blanks = self._blanked(path, text, secrets)
            ledger.blanks += blanks
            undo.write_ledger(instance, ledger)
            return text

        for path in self.preview(secrets):
            with contextlib.suppress(Problem):
                self._user.edit(Path(path), partial(change, path))

    def _blanked(self, path: str, text: str, secrets: list[Secret]) -> tuple[str, list[undo.Blank]]:
        blanks: dict[str, undo.Blank] = {}

        def mark(server: str, spelling: str) -> str:
            new = undo.Blank(path, server, f"moved-to-ecl-sidecar-{os.urandom(3).hex()}", spelling)
            return blanks.setdefault(spelling, new).mark

        def without_secrets(part: str) -> str:
            # One secret may be part of another.
            for each in sorted(secrets, key=lambda each: -len(each.value)):
                part = secret_copies.replaced(
                    part, each.label, each.value, partial(mark, each.server)
                )
            return part

        if client := self._configs.get(path):
            text = Document(Path(path), text, client.toml).with_comments(without_secrets)
        else:
            text = without_secrets(text)
        return text, list(blanks.values())
