"""Variables in an entry, and files of them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ecl_sidecar.admin.wrap.entries import Entry
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

# No config may hold NUL, so it can mark a variable whose value must still be asked for.
_UNKNOWN = re.compile(r"\0([^\0]*)\0")
_MOVED = "# Moved to ecl-sidecar: "
_ASSIGNMENT = re.compile(
    rf"^\ufeff?(?P<line>{_MOVED}(?P<moved>\w+)"
    r"|[ \t]*+(?:export[ \t]++)?(?P<name>[\w.-]++)[ \t]*+=[ \t]*+"
    r"""(?:"(?P<double>(?:[^"\\]|\\.)*+)"|'(?P<single>[^']*+)'|(?P<bare>[^\r\n]*)))""",
    re.MULTILINE,
)


class Assignment(NamedTuple):
    name: str
    value: str
    line: str


def unknowns(text: str) -> list[str]:
    return _UNKNOWN.findall(text)


def filled(text: str, value_of: Callable[[str], str]) -> str:
    return _UNKNOWN.sub(lambda match: value_of(match[1]), text)


def known(text: str, where: str) -> str:
    for name in map(brief, unknowns(text)):
        raise Problem(
            f"{where} uses the variable {name}, whose value is not known here.",
            f"If it is no secret, give it with --set {name}=VALUE.",
        )
    return text


def moved_line(name: str) -> str:
    """What stands in a file of variables where a secret was."""
    return _MOVED + name


def assignments(text: str) -> Iterator[Assignment]:
    for match in _ASSIGNMENT.finditer(text):
        if match["moved"]:
            value = f"\0{match['moved']}\0"
        elif match["double"] is not None:
            value = match["double"].replace("\\n", "\n").replace("\\r", "\r").replace('\\"', '"')
        else:
            value = match["single"] or re.split(r"[ \t]#", match["bare"] or "")[0].strip()
        yield Assignment(match["moved"] or match["name"], value, match["line"])


def with_lines(text: str, new: Mapping[str, str]) -> str:
    """A file of variables in which some assignments have been replaced."""
    return _ASSIGNMENT.sub(
        lambda match: match[0].replace(match["line"], new.get(match["line"], match["line"])), text
    )


def with_line_back(text: str, name: str, line: str) -> str:
    """Where it was, or else at the end. A value that was set since then stays."""
    if any(each.name == name for each in assignments(text)):
        return with_lines(text, {moved_line(name): line})
    newline = "\r\n" if "\r\n" in text else "\n"
    return text + newline * (text[-1:] not in "\n") + line + newline


class Variables:
    """As the entry's own client would expand them."""

    def __init__(self, entry: Entry, user: User, given: Mapping[str, str]) -> None:
        self._syntax, self._given, self._user = entry.dialect.variable, given, user
        self._builtin = {"userHome": str(user.home), "pathSeparator": os.sep, "/": os.sep}
        if project := entry.project:
            folders = ("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR")
            self._builtin |= dict.fromkeys(folders, str(project))
            self._builtin["workspaceFolderBasename"] = project.name
        self.defaulted: set[str] = set()

    def value(self, name: str, default: str | None = None) -> str:
        for source in (self._given, self._builtin, self._user.environment):
            if name in source and (source[name] or default is None):
                return source[name]
        if default is None:
            return f"\0{name}\0"
        self.defaulted.add(name)
        return default

    def named_in(self, text: str) -> list[str]:
        return [match["name"] for match in self._syntax.finditer(text)] if self._syntax else []

    def expand(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            return self.value(match["name"].removeprefix("env:"), match.groupdict().get("default"))

        return self._syntax.sub(value, text) if self._syntax else text
