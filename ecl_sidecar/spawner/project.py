"""The checks on a project: the one thing that root takes on the agent's word.

Root reads nothing in a project. It judges each path as text, here, and `sandbox` then opens it
through no link, checks the owner of what it opened, and mounts that same descriptor.
"""

import os

from ecl_sidecar.claim.launch import ITSELF, Launch, marks_of, split_share
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.sandbox import is_within, personal_homes

MOST_FOLDERS, LONGEST_PATH = 3, 1024


def why_refused(launch: Launch, folder: str, homes: set[str]) -> str | None:
    """What is wrong with the folder as a project of this server, as the end of a sentence."""
    plain = folder.isprintable() and len(folder.encode()) <= LONGEST_PATH
    if not plain or folder != os.path.normpath(folder) or split_share(folder)[0] != folder:
        return "has a name that cannot be shared"
    entries = launch.projects.within if launch.projects else ()
    reviewed = [split_share(each)[0] for each in entries]
    themselves = [split_share(each)[0] for each in entries if ITSELF in marks_of(each)]
    if any(is_within(home, [folder]) or folder.startswith(f"{home}/.") for home in homes):
        return "is a home, or hidden in one"
    if not (folder in themselves or is_within(os.path.dirname(folder), reviewed)):
        return f"is not beneath {' or '.join(reviewed) or 'a reviewed folder'}"
    return None


def with_project(instance: Instance, launch: Launch, folders: list[str]) -> Launch:
    """The launcher has made these checks too, but it is not trusted with them."""
    if launch.projects and folders == [launch.projects.empty]:
        return launch.in_project(folders)
    if len(folders) > MOST_FOLDERS:
        raise Problem(f"A project has at most {MOST_FOLDERS} folders.")
    for folder in folders:
        if why := why_refused(launch, folder, personal_homes(instance)):
            raise Problem(f"The project {folder!a} {why}.")
    return launch.in_project(folders)
