"""Finds the folders and hosts that a failed call names, and that its server was not given.

The words are the agent's and the server's, so a hint is never more than a question to the operator.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.hosts import entries_in_urls, entry_of, is_local, rules_of
from ecl_sidecar.claim.launch import Launch, split_share
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.sandbox import is_within

_MOST_NAMES, _MOST_HINTS, _LONGEST_TEXT, _LONGEST_PATH = 200, 3, 1 << 16, 512
_PATH = re.compile(r"""(?<=["'])~?/[^"'\n\0]+|(?<![\w/:.~"'])~?/[^\s"':,)\0]+""")
_READ_ONLY = re.compile(r"(?i)read-only file system|EROFS")
_HOST = r"(?P<host>[A-Za-z0-9.-]{1,253})"
_FAILED_HOSTS = [
    re.compile(
        rf"(?:ENOTFOUND|EAI_AGAIN|ECONNREFUSED|ENETUNREACH) {_HOST}(?::(?P<port>\d{{1,5}}))?"
    ),
    re.compile(rf"host='{_HOST}', port=(?P<port>\d{{1,5}})"),
    re.compile(rf'server at "{_HOST}"[^,\n]{{0,50}}, port (?P<port>\d{{1,5}})'),
    re.compile(rf"^{_HOST}(?::(?P<port>\d+))? was refused: (?:it is not in|that address is)"),
]


class Hint(NamedTuple):
    missing: str
    command: str
    """The command that grants it. Empty for what should not be granted on a call's word."""


def missing_access(
    instance: Instance, launch: Launch, asked: Sequence[str], said: Sequence[str]
) -> list[Hint]:
    """`asked` has the call's strings, and `said` those of the server and of the proxy."""
    if instance.same_account or not launch.command:
        return []
    asked, said = ([each[:_LONGEST_TEXT] for each in texts] for texts in (asked, said))
    hints = (*_folders(instance, launch, asked, said), *_hosts(instance, launch, asked, said))
    return list(dict.fromkeys(hints))[:_MOST_HINTS]


def _folders(
    instance: Instance, launch: Launch, asked: Sequence[str], said: Sequence[str]
) -> Iterator[Hint]:
    home, shares = AgentUser(instance.agent).home.resolve(), dict(map(split_share, launch.share))
    writable = [folder for folder, read_only in shares.items() if not read_only]
    tried_to_write = any(map(_READ_ONLY.search, said))
    paths = [unquote(e[7:]) if e.startswith("file:///") else e for e in asked]
    paths = [each for each in paths if each.startswith(("/", "~/"))]
    paths += [path for text in said for path in _PATH.findall(text)]
    for written in islice(dict.fromkeys(paths), _MOST_NAMES):
        with contextlib.suppress(OSError, ValueError):
            full = f"{home}{written[1:]}" if written[0] == "~" else written
            path = Path(os.path.realpath(full[:_LONGEST_PATH]))
            folder = next(each for each in (path, *path.parents) if each.is_dir())
            given = is_within(str(path), (*writable, *launch.code))
            if given or folder.stat().st_uid != instance.agent.uid:
                continue
            if share := next((each for each in shares if is_within(str(path), [each])), None):
                if tried_to_write:
                    command = instance.command("share", launch.name, share)
                    yield Hint(f"It may only read {share}.", command)
                continue
            is_private = folder == home or any(part[0] == "." for part in folder.parts)
            command = "" if is_private else instance.command("share", launch.name, str(folder))
            yield Hint(f"It was not given {path if is_private else folder}.", command)


def _hosts(
    instance: Instance, launch: Launch, asked: Sequence[str], said: Sequence[str]
) -> Iterator[Hint]:
    failures = (found for text in said for each in _FAILED_HOSTS for found in each.finditer(text))
    entries = [entry for text in asked if " " not in text for entry in entries_in_urls(text)]
    entries += [entry_of(e["host"], int(e["port"] or 443)) for e in islice(failures, _MOST_NAMES)]
    listed, named = rules_of(launch.hosts), set()  # a failed lookup does not tell the port
    for wanted in rules_of(dict.fromkeys(filter(None, entries[:_MOST_NAMES]), 0)):
        if launch.network == "any" or (":" not in wanted.entry and wanted.host in named):
            continue
        named.add(wanted.host)
        if launch.network == "public":
            if is_local(wanted.host):
                command = instance.command("network", launch.name, "any")
                yield Hint(f"It may reach only public hosts, not {wanted.entry}.", command)
        elif not any(e.covers(wanted.host) and wanted.ports[-1] in e.ports for e in listed):
            hosts = ",".join([*launch.hosts, wanted.entry])
            command = instance.command("network", launch.name, hosts)
            yield Hint(f"It may not reach {wanted.entry}.", command)
