"""Parsing a config file, and editing one entry with a check that nothing else changes."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from ecl_sidecar.admin.wrap import jsonc, yaml_edit
from ecl_sidecar.claim.parser import syntax_fix
from ecl_sidecar.credentials import contains_credential
from ecl_sidecar.errors import Problem

Key = tuple[str, ...]
_BOM = "\ufeff"
_TOML_COMMENT = re.compile(
    r'"""(?:[^\\]|\\.)*?"{3,5}|"(?:[^"\\]|\\.)*+"' r"|'''.*?'{3,5}|'[^']*+'|(#[^\r\n]*)",
    re.DOTALL,
)


def at(data: Any, key: Key) -> Any:
    for name in key:
        data = data.get(name) if isinstance(data, dict) else None
    return data


def common_prefix_length(one: Iterable[str], other: Iterable[str]) -> int:
    """How many lines are the same before the first that differs."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


class Document:
    """The text of a JSON, JSONC, TOML or YAML config, with its parsed data."""

    def __init__(self, path: Path, text: str, toml: bool) -> None:
        self.path, self.text, self.toml = path, text, toml
        self._body = text.removeprefix(_BOM)
        is_yaml = str(path).lower().endswith((".yaml", ".yml"))
        syntax = "TOML" if toml else "YAML" if is_yaml else "JSON"
        loads, self._edit, self._comment = _SYNTAXES[syntax]
        try:
            self.data = loads(self._body)
        except (ValueError, RecursionError) as error:
            raise Problem(
                f"{path} is not valid {syntax}: {error}.",
                syntax_fix(self._body, error) or "Correct it.",
            ) from None
        if not isinstance(self.data, dict):
            raise Problem(f"{path} does not hold settings by name.", "Check that it is a config.")

    def edited(self, key: Key, drop: Collection[str], put: Mapping[str, Any]) -> "Document":
        """A copy with `put` in the place of the entry's members that `drop` names."""
        mark = _BOM if self.text.startswith(_BOM) else ""
        try:
            body = self._keep_comments(self._edit(self._body, key, drop, put))
            after = Document(self.path, mark + body, self.toml)
            if self.differs_only_by(after, key, drop, put):
                return after
            cause = "other settings would change"
        except (ValueError, TOMLKitError, Problem) as error:
            cause = str(error)
        raise Problem(
            f"{self.path} cannot be edited safely: {cause}.", "Simplify that entry's layout."
        )

    def _keep_comments(self, body: str) -> str:
        """Moves the comments of dropped members above the change, unless they hold a secret."""
        had, has = (Counter(self._comment.findall(each)) for each in (self._body, body))
        lost = [each for each in (had - has).elements() if each and not contains_credential(each)]
        old, lines = (each.split("\n") for each in (self._body, body))
        first = min(common_prefix_length(old, lines), len(lines) - 1)
        indent = lines[first].removesuffix(lines[first].lstrip(" \t"))
        lines[first:first] = [indent + each + "\r" * ("\r\n" in body) for each in lost]
        return "\n".join(lines)

    def with_comments(self, change: Callable[[str], str]) -> str:
        """The text, with `change` applied to each comment."""
        return self._comment.sub(lambda each: change(each[1]) if each[1] else each[0], self.text)

    def differs_only_by(
        self, after: "Document", key: Key, drop: Collection[str], put: Mapping[str, Any]
    ) -> bool:
        """Whether `after` is this document with that one edit."""
        entry = {name: value for name, value in at(self.data, key).items() if name not in drop}
        expected = entry | dict(put)
        for depth in reversed(range(len(key))):
            expected = at(self.data, key[:depth]) | {key[depth]: expected}
        return expected == after.data or _as_json(expected) == _as_json(after.data)


def _as_json(data: Any) -> str:
    """NaN is equal to itself only as text."""
    return json.dumps(data, sort_keys=True, default=str)


def _edited_toml(text: str, key: Key, drop: Collection[str], put: Mapping[str, Any]) -> str:
    crlf = text.count("\r\n") == text.count("\n") > 0
    document = tomlkit.parse(text.replace("\r\n", "\n") if crlf else text)

    def entry() -> Any:
        table: Any = document
        for name in key:
            table = table[name]
        return table

    for name, value in put.items():
        if isinstance(value, dict):
            members, value = value, tomlkit.inline_table()
            value.update(members)
        entry()[name] = value
    for name in [name for name in entry() if name in drop and name not in put]:
        comments = _trailing_comments(entry()[name])
        del entry()[name]
        for comment in comments if isinstance(entry(), tomlkit.items.Table) else ():
            entry().value.append(None, comment)
    return document.as_string().replace("\n", "\r\n" if crlf else "\n")


def _trailing_comments(table: Any) -> list[Any]:
    """tomlkit counts the comments above the next table as part of the one before."""
    body = table.value.body if isinstance(table, tomlkit.items.Table) else []
    last = max((number for number, (key, _) in enumerate(body) if key), default=-1)
    return [item for _, item in body[last + 1 :]]


_Edit = Callable[[str, Key, Collection[str], Mapping[str, Any]], str]
_SYNTAXES: dict[str, tuple[Callable[[str], Any], _Edit, re.Pattern[str]]] = {
    "JSON": (jsonc.loads, jsonc.edited, jsonc.COMMENT),
    "TOML": (tomllib.loads, _edited_toml, _TOML_COMMENT),
    "YAML": (yaml_edit.loads, yaml_edit.edited, yaml_edit.COMMENT),
}
