"""Files of variables that an entry names as its `envFile`: parsing them, and moving lines out."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ecl_sidecar.admin.wrap.variables import placeholder

MOVED_COMMENT = "# Moved to ecl-sidecar: "
"""With the variable's name after it, this replaces a line whose secret went to the broker."""
_ASSIGNMENT = re.compile(
    rf"^\ufeff?(?P<line>{MOVED_COMMENT}(?P<moved>\w+)"
    r"|[ \t]*+(?:export[ \t]++)?(?P<name>[\w.-]++)[ \t]*+=[ \t]*+"
    r"""(?:"(?P<double>(?:[^"\\]|\\.)*+)"|'(?P<single>[^']*+)'|(?P<bare>[^\r\n]*)))""",
    re.MULTILINE,
)


class Assignment(NamedTuple):
    name: str
    value: str
    line: str


def assignments(text: str) -> Iterator[Assignment]:
    for match in _ASSIGNMENT.finditer(text):
        if match["moved"]:
            value = placeholder(match["moved"])
        elif match["double"] is not None:
            value = match["double"].replace("\\n", "\n").replace("\\r", "\r").replace('\\"', '"')
        else:
            value = match["single"] or re.split(r"[ \t]#", match["bare"] or "")[0].strip()
        yield Assignment(match["moved"] or match["name"], value, match["line"])


def replace_lines(text: str, new: Mapping[str, str]) -> str:
    return _ASSIGNMENT.sub(
        lambda match: match[0].replace(match["line"], new.get(match["line"], match["line"])), text
    )


def restore_line(text: str, name: str, line: str) -> str:
    """Puts a line back where it was, or else at the end. A value that was set since then stays."""
    if any(each.name == name for each in assignments(text)):
        return replace_lines(text, {MOVED_COMMENT + name: line})
    newline = "\r\n" if "\r\n" in text else "\n"
    return text + newline * (text[-1:] not in "\n") + line + newline
