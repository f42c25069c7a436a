"""The project that a connection's client says it was started in."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ecl_sidecar.claim.launch import Launch, split_share
from ecl_sidecar.instance import Instance
from ecl_sidecar.output.masker import Masker
from ecl_sidecar.spawner.project import MOST_FOLDERS, why_refused
from ecl_sidecar.spawner.sandbox import is_within, personal_homes
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp, rpc

_LONGEST_LINE = 1 << 17


class Project:
    """The folders that `connect` named, the working folder first. They are the agent's word."""

    def __init__(self, named: Sequence[str] = (), instance: Instance | None = None) -> None:
        self._named, self._instance = list(dict.fromkeys(named))[:MOST_FOLDERS], instance
        self._judged: tuple[Launch, list[str], str] | None = None

    @classmethod
    def named_in(cls, line: object, instance: Instance, masker: Masker) -> "Project | None":
        """None if the line is anything else, as the first from an older `connect` is."""
        if isinstance(line, bytes) and len(line) < _LONGEST_LINE:
            with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):
                message = json.loads(line)  # a folder's name need not be Unicode
                if rpc.member(message, "method") == mcp.PROJECT and "id" not in message:
                    named = msgspec.convert(rpc.member(message, "params", "folders"), list[str])
                    return cls(() if masker.secrets_in(line) else named, instance)
        return None

    def folders(self, launch: Launch) -> list[str]:
        """Those that the spawner will accept for this server. None count without the first."""
        return self._judge(launch)[0] if launch.projects else []

    def why_missing(self, launch: Launch) -> str:
        """Why the server cannot be called on this connection; empty if it can."""
        return self._judge(launch)[1] if launch.projects and launch.projects.required else ""

    def why_no_repository(self, launch: Launch) -> str:
        """Why git will fail in the project that the server was given; empty if it will not."""
        given = self.folders(launch)
        if not (given and self._instance) or (repository := self._named[-1]) == "/":
            return ""
        shares = (split_share(each)[0] for each in launch.share)
        if self._instance.same_account or is_within(repository, [*given, *shares]):
            return ""
        why = why_refused(launch, repository, _homes(self._instance))
        return (
            "git cannot work in this project, because the server was not given its repository"
            f" {brief(repository, 200)}, which {why}. If that is why the call failed, ask the user"
            " to share it with the server."
        )

    def _judge(self, launch: Launch) -> tuple[list[str], str]:
        if not (self._named and self._instance):
            return (
                [],
                "This server works on a project, and the client has named none. Reconnect it.",
            )
        if not self._judged or self._judged[0] is not launch:
            homes = _homes(self._instance)
            accepted = [each for each in self._named if not why_refused(launch, each, homes)]
            self._judged = launch, accepted, ""
            if why := why_refused(launch, self._named[0], homes):
                started = f"the client was started in {brief(self._named[0], 200)}, which {why}"
                self._judged = launch, [], f"This server works on a project, and {started}."
        return self._judged[1:]


def _homes(instance: Instance) -> set[str]:
    return personal_homes(instance) | ({str(Path.home())} if instance.same_account else set())
