"""Scrubbing moved secrets out of backups, logs and comments, in a way that `unwrap` can reverse."""

import contextlib
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ecl_sidecar.admin.wrap import secret_copies
from ecl_sidecar.admin.wrap.configs import Configs
from ecl_sidecar.admin.wrap.documents import Document
from ecl_sidecar.admin.wrap.secret_copies import Secret
from ecl_sidecar.admin.wrap.undo import ScrubbedCopy, UndoLog
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.credentials import searchable_forms
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance


class Scrubber:
    """Replaces copies of secrets with marks, but only where that changes no program's settings."""

    def __init__(
        self, user: AgentUser, configs: Configs, more: Iterable[Path], secrets: list[Secret]
    ) -> None:
        self._user, self._files, self._secrets = user, [*configs, *more], secrets
        real = user.run(lambda: [Path(os.path.realpath(each)) for each in configs], list[Path])
        self._configs = dict(zip(real, configs.values(), strict=True))
        self._servers = {
            f: e.server for e in secrets for f in searchable_forms(e.variable, e.value)
        }
        self._marks = {
            form: f"moved-to-ecl-sidecar-{os.urandom(4).hex()}" for form in self._servers
        }

    def remaining(self) -> secret_copies.Copies:
        return secret_copies.find_copies(self._user, self._files, self._secrets)

    def preview(self) -> list[Path]:
        """The files that `scrub` would change."""

        def changes(path: Path) -> bool:
            with contextlib.suppress(Problem):
                return self._scrubbed(path, text := self._user.read(path)) != text
            return False

        def search() -> list[Path]:
            paths = {*secret_copies.history_files(self._user, self._files), *self._configs}
            return sorted(filter(changes, paths))

        return self._user.run(search, list[Path]) if self._marks else []

    def scrub(self, instance: Instance, undo_log: UndoLog) -> None:
        def record(path: Path, _: str, new: str) -> None:
            undo_log.scrubbed += (
                ScrubbedCopy(str(path), self._servers[form], mark, form)
                for form, mark in self._marks.items()
                if mark in new
            )
            undo_log.save(instance)

        for path in self.preview():
            with contextlib.suppress(Problem):  # `remaining` reports what could not be changed
                self._user.edit(path, partial(self._scrubbed, path), partial(record, path))

    def _scrubbed(self, path: Path, text: str) -> str:
        # The longest comes first, because one secret may be part of another.
        forms = re.compile("|".join(map(re.escape, sorted(self._marks, key=len, reverse=True))))
        replace = partial(forms.sub, lambda found: self._marks[found[0]])
        client = self._configs.get(path)
        return Document(path, text, client.toml).with_comments(replace) if client else replace(text)
