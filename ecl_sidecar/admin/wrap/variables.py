"""Expanding the variables in an entry, such as `${TOKEN}`.

A variable whose value is not known here becomes a placeholder, to be asked for later.
"""

import os
import re
from collections.abc import Callable, Mapping

from ecl_sidecar.admin.wrap.entries import ServerEntry
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_PLACEHOLDER = re.compile(r"\0([^\0]*)\0")  # no entry may hold NUL, so none can forge this


def placeholder(name: str) -> str:
    return f"\0{name}\0"


def unresolved(text: str) -> list[str]:
    """The names of the placeholders in the text."""
    return _PLACEHOLDER.findall(text)


def resolve(text: str, value_of: Callable[[str], str]) -> str:
    return _PLACEHOLDER.sub(lambda match: value_of(match[1]), text)


def require_resolved(text: str, where: str) -> str:
    for name in map(brief, unresolved(text)):
        raise Problem(
            f"{where} uses the variable {name}, whose value is not known here.",
            f"If it is no secret, give it with --set {name}=VALUE.",
        )
    return text


class Variables:
    """The variables of one entry, expanded as its own client would expand them."""

    def __init__(self, entry: ServerEntry, user: AgentUser, given: Mapping[str, str]) -> None:
        self._syntax, self._given, self._user = entry.client.variable_syntax, given, user
        self._builtin = {"userHome": str(user.home), "pathSeparator": os.sep, "/": os.sep}
        folders = ("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR")
        if entry.project or not entry.definition.url:  # each connection starts in its own project
            self._builtin |= dict.fromkeys(folders, str(entry.project or "."))
        if project := entry.project:
            self._builtin["workspaceFolderBasename"] = project.name
        if entry.client.is_plugin:
            roots = (each for each in entry.path.parents if os.path.isdir(each / ".claude-plugin"))
            self._builtin["CLAUDE_PLUGIN_ROOT"] = str(next(roots, entry.path.parent))
            self._builtin["extensionPath"] = str(entry.path.parent)
        if entry.definition.url:  # Goose fills in a remote server's headers from its `envs`
            self._builtin |= entry.definition.env
        self.defaulted: set[str] = set()

    def value(self, name: str, default: str | None = None) -> str:
        for source in (self._given, self._builtin, self._user.environment):
            if name in source and (source[name] or default is None):
                return source[name]
        if default is None:
            return placeholder(name)
        self.defaulted.add(name)
        return default

    def named_in(self, text: str) -> list[str]:
        return [match["name"] for match in re.finditer(self._syntax, text)]

    def expand(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            return self.value(match["name"].removeprefix("env:"), match.groupdict().get("default"))

        return re.sub(self._syntax, value, text)
