"""The projects that a user's clients have been used in, each of which may have configs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from ecl_sidecar.admin.wrap import clients
from ecl_sidecar.admin.wrap.clients import Client
from ecl_sidecar.admin.wrap.documents import Document
from ecl_sidecar.admin.wrap.entries import config_files
from ecl_sidecar.admin.wrap.user import User, content_of
from ecl_sidecar.errors import Problem

_EDITORS_RECORDS = ".config/*/User/workspaceStorage/*/workspace.json"


def known_configs(user: User) -> dict[Path, Client]:
    return config_files(user, [Path.cwd(), *known_projects(user)])


def known_projects(user: User) -> list[Path]:
    def search() -> list[str]:
        named = dict.fromkeys(_named(user))
        return [each for each in named if os.path.isabs(each) and os.path.isdir(each)]

    return [Path(each) for each in user.does(search)]


def _named(user: User) -> Iterator[str]:
    """Claude Code and Codex list them in their configs. An editor keeps a file for each."""
    usual = clients.usual_files(user.home, user.environment)
    files = {path: each.toml for path, each in usual.items()}
    for path, toml in (files | dict.fromkeys(user.home.glob(_EDITORS_RECORDS), False)).items():
        with contextlib.suppress(OSError, ValueError, Problem):  # a bad config is reported later
            data = Document(path, content_of(path).decode(), toml).data
            if isinstance(projects := data.get("projects"), dict):
                yield from filter(str.isprintable, projects)
            if (folder := str(data.get("folder"))).startswith("file:///") and folder.isascii():
                yield unquote(folder.removeprefix("file://"))
