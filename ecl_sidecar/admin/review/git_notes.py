"""Telling the operator which of the user's git settings a server will have to do without."""

from collections.abc import Iterable
from pathlib import Path

from ecl_sidecar.admin.access import as_account
from ecl_sidecar.claim.launch import Launch, split_share
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.git_config import read_git_settings
from ecl_sidecar.spawner.supervisor import PATH


def git_notes(instance: Instance, launches: Iterable[Launch]) -> list[str]:
    """For each server that can write in a repository."""

    def in_repositories() -> list[str]:
        return [
            launch.name
            for launch in launches
            for folder, read_only in map(split_share, launch.folders())
            if not read_only and _has_repository(Path(folder))
        ]

    names = dict.fromkeys(as_account(instance.agent, in_repositories, list[str]))
    lost = " ".join(read_git_settings(instance.agent, PATH).lost) if names else ""
    return [f"If {name} uses git: {lost}" for name in names if lost]


def _has_repository(folder: Path) -> bool:
    return any(any(folder.glob(each)) for each in (".git", "*/.git", "*/*/.git"))
