"""From an entry of an agent's config to a server of the claim and its secrets."""

import base64
import json
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ecl_sidecar.admin.wrap import clients, credentials
from ecl_sidecar.admin.wrap.entries import URL_KEYS, Entry
from ecl_sidecar.admin.wrap.folders import Needs, Search
from ecl_sidecar.admin.wrap.runners import download_in, works_offline
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.admin.wrap.variables import Assignment, Variables, assignments, known, unknowns
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import MIN_LENGTH
from ecl_sidecar.text import brief

_TEXT, _LIST, _TABLE = "text", "a list of texts", "a table of texts"
MOVED_MEMBERS = {
    **dict.fromkeys(("command", "cwd", "envFile", *URL_KEYS), _TEXT),
    **dict.fromkeys(("bearer_token", "bearer_token_env_var"), _TEXT),
    **dict.fromkeys(("args", "env_vars"), _LIST),
    **dict.fromkeys(("env", "headers", "http_headers", "env_http_headers"), _TABLE),
}
"""What the gateway takes over from an entry. Its other members stay."""
_SIGN_IN_MEMBERS = ("headersHelper", "http_headers_helper", "oauth", "auth", "authProviderType")
_OF_THE_ACCOUNT = ("HOME", "PATH", "USER", "LOGNAME", "TMPDIR")
_NEED_PRIVILEGE = ("docker", "podman", "nerdctl", "sudo", "doas", "flatpak")
_MAX_ENTRY = 256 << 10


@dataclass(frozen=True)
class Choices:
    """What the operator said of one server."""

    settings: dict[str, Any] = field(default_factory=dict)
    """These take the place of what the entry suggests."""
    plain: frozenset[str] = frozenset()
    values: dict[str, str] = field(default_factory=dict)


class Conversion:
    def __init__(self, entry: Entry, user: User, choices: Choices) -> None:
        self.entry = entry
        self.secrets: dict[str, str] = {}
        """A value may still hold `variables.unknowns`."""
        self.notes: list[str] = []
        self.env_file: Path | None = None
        self.env_lines: list[Assignment] = []
        """Those of `env_file` that hold a secret."""
        self._user, self._choices = user, choices
        self._variables = Variables(entry, user, choices.values)
        _check_shape(entry.members)
        settings = self._remote() if entry.url and not entry.command else self._local()
        settings["secrets"] = list(self.secrets)
        self.settings = {key: value for key, value in settings.items() if value}
        for name in sorted(self._variables.defaulted):
            self.notes.append(f"{name} has its default value. Give another with --set.")

    def _member(self, name: str, default: Any) -> Any:
        return self.entry.members.get(name) or default

    def _table(self, name: str) -> dict[str, str]:
        pairs = self._member(name, {}).items()
        return {key: _as_text(value) for key, value in pairs if value is not None}

    def _names_secret(self, written: str) -> bool:
        names = (each.removeprefix("env:") for each in self._variables.named_in(written))
        return any(map(credentials.is_secret_name, set(names) - self._choices.plain))

    def _is_secret(self, name: str, value: str, written: str = "") -> bool:
        if name in self._choices.plain or not value:
            return False
        if unknowns(value):
            return self._names_secret(written) or not credentials.is_setting_name(name)
        return self._names_secret(written) or credentials.is_secret(name, value)

    def _keep(self, name: str, value: str, variable: str) -> str:
        if len(value) < MIN_LENGTH and not unknowns(value):
            raise Problem(
                f"{brief(name)} may be a secret, and is too short to be masked in answers.",
                f"Use {MIN_LENGTH} characters or more. If it is none, add --plain {brief(name)}.",
            )
        while self.secrets.setdefault(variable, value) != value:
            variable += "_"
        return variable

    def _local(self) -> dict[str, Any]:
        entry, expand = self.entry, self._variables.expand
        if not entry.command:
            raise Problem("It has neither `command` nor `url`.", "Correct the entry.")
        written = [entry.command, *map(_as_text, self._member("args", []))]
        if len(written) == 1 and " " in entry.command and entry.dialect == clients.CURSOR:
            written = self._split(entry.command)
        if (program := os.path.basename(written[0])) in _NEED_PRIVILEGE:
            raise Problem(
                f"It runs {program}, which a server's unprivileged account cannot use.",
                "Add the server's own program, package or URL with `add`.",
            )
        for position in (n for n, word in enumerate(written) if self._names_secret(word)):
            raise _secret_in_command(position, "")
        command = [known(expand(word), "Its command") for word in written]
        start = entry.project
        if cwd := known(expand(self._member("cwd", "")), "`cwd`"):
            start = self._full_path(cwd, "`cwd`")
        env = self._environment()
        path = env.get("PATH", self._user.environment.get("PATH", ""))
        download = download_in(command, [*env, *self.secrets])
        args = download.args if download else command[1:]
        search = Search(self._user.home, start, "share" in self._choices.settings)
        env = {name: value for name, value in env.items() if name not in _OF_THE_ACCOUNT}
        needs: Needs = self._user.does(
            lambda: search.needs("" if download else command[0], args, env, path, bool(cwd))
        )
        offset = len(command) - len(args)
        self._check_command(command, {offset + position for position in needs["existing"]})
        self.notes += needs["notes"]
        settings: dict[str, Any] = {"command": [needs["program"], *needs["args"]]}
        if download:
            settings = {download.kind: download.package, "program": download.program}
            settings["args"] = needs["args"]
        offline = works_offline(download.package if download else program)
        settings |= {"env": needs["env"], "share": needs["share"], "code": needs["code"]}
        settings |= {"network": "none" if offline else "any"} | self._choices.settings
        return settings | {"plain_http_for_testing": False}

    def _split(self, line: str) -> list[str]:
        """Cursor takes a whole command line as `command`."""
        try:
            return (
                [line]
                if self._user.does(lambda: os.path.isfile(line))
                else shlex.split(line) or [line]
            )
        except ValueError:
            return [line]

    def _check_command(self, command: list[str], paths: set[int]) -> None:
        if "args" not in self._choices.plain:
            # A folder's name may look random, and is no secret.
            paths |= {0} if " " not in command[0] else set()
            words = ["" if n in paths else word for n, word in enumerate(command)]
            if found := credentials.secret_argument(words, self._choices.plain):
                raise _secret_in_command(*found)

    def _full_path(self, text: str, where: str) -> Path:
        path = self._user.home / text[2:] if text == "~" or text.startswith("~/") else Path(text)
        if not (path.is_absolute() or self.entry.project):
            raise Problem(f"{where} is relative to no known project.", "Write the full path.")
        return (self.entry.project or Path()) / path

    def _environment(self) -> dict[str, str]:
        """The variables that are no secret."""
        lines: list[Assignment] = []
        if file := known(self._variables.expand(self._member("envFile", "")), "`envFile`"):
            self.env_file = self._full_path(file, "`envFile`")
            if "\0" in (text := self._user.read(self.env_file)) or len(text) > _MAX_ENTRY:
                raise Problem(f"{self.env_file} is not a file of variables.", "Correct `envFile`.")
            lines = list(assignments(text))
        written = self._table("env")
        values = {name: self._variables.value(name) for name in self._member("env_vars", [])}
        values |= {line.name: line.value for line in lines}
        values |= {name: self._variables.expand(value) for name, value in written.items()}
        plain = {}
        for name, value in values.items():
            if name in _OF_THE_ACCOUNT:
                plain[name] = "" if unknowns(value) else value
                self.notes.append(f"{name} is left out, as the server's account has its own.")
            elif self._is_secret(name, value, written.get(name, "")):
                self._keep(name, value, name)
            else:
                plain[name] = known(value, brief(name))
        self.env_lines = [each for each in lines if self.secrets.get(each.name) == each.value]
        self.env_lines = [each for each in self.env_lines if not unknowns(each.value)]
        return plain

    def _remote(self) -> dict[str, Any]:
        entry, variables = self.entry, self._variables
        if str(self._member("type", self._member("transport", ""))).lower() in ("sse", "ws"):
            raise Problem(
                "The gateway reaches remote servers only over Streamable HTTP.",
                'If the server offers that, give its URL and "type": "http".',
            )
        for name in (name for name in _SIGN_IN_MEMBERS if entry.members.get(name)):
            raise Problem(f"It signs in through `{name}`.", "Use `add --url URL --oauth`.")
        written = self._table("headers") | self._table("http_headers")
        values = {name: variables.expand(value) for name, value in written.items()}
        values |= {name: variables.value(v) for name, v in self._table("env_http_headers").items()}
        source = self._member("bearer_token_env_var", "")
        if token := variables.value(source) if source else self._member("bearer_token", ""):
            values["Authorization"] = f"Bearer {token}"
        url = self._url(variables.expand(entry.url), values)
        headers = {name: self._header(name, values[name], written.get(name, "")) for name in values}
        chosen = {
            key: self._choices.settings.get(key) for key in ("grant", "plain_http_for_testing")
        }
        return {"url": url, "headers": headers} | chosen

    def _header(self, name: str, value: str, written: str) -> str:
        if not self._is_secret(name, value, written):
            return known(value, f"The header {brief(name)}")
        scheme = found[0] if (found := re.match(r"(?i)(bearer|basic|token) +", value)) else ""
        return scheme + self._reference(name, value.removeprefix(scheme))

    def _reference(self, name: str, value: str) -> str:
        variable = re.sub(r"^(?=[0-9]|$)|[^A-Za-z0-9]+", "_", name[:64]).upper()
        return f"${{{self._keep(name, value, variable)}}}"

    def _url(self, text: str, headers: dict[str, str]) -> str:
        try:
            url = urlsplit(text.strip())
        except ValueError:
            url = urlsplit("")
        person, _, host = url.netloc.rpartition("@")
        if not (url.scheme and host):
            known(text, "Its URL")
            raise Problem("Its `url` is not a URL.", "Correct the entry.")
        if url.scheme == "http" and not self._choices.settings.get("plain_http_for_testing"):
            raise Problem(
                "Its URL is not https, and the agent could reach a local port by itself.",
                "Have the gateway run the server over stdio, or give an https URL.",
            )
        if person:
            pair = unquote(known(person if ":" in person else f"{person}:", "Its URL"))
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        steps = url.path.split("/")
        for position, step in enumerate(steps):
            tainted = unknowns(step) or credentials.looks_random(step) or self._is_token(step)
            if tainted and "url" not in self._choices.plain:
                steps[position] = self._reference("url", unquote(step))
        parameters = []
        for parameter in url.query.split("&") if url.query else ():
            name, equals, value = parameter.partition("=")
            if not equals and self._is_secret("url", name):
                name = self._reference("url", unquote(name))
            elif self._is_secret(name, value) or self._is_token(value):
                value = self._reference(name, unquote(value.replace("+", " ")))
            parameters.append(name + equals + value)
        query = f"?{'&'.join(parameters)}" if parameters else ""
        return known(f"{url.scheme}://{host}{'/'.join(steps)}{query}", "Its URL")

    def _is_token(self, part: str) -> bool:
        """Whether a part of the URL came from a variable that is named like a secret."""
        names = filter(credentials.is_secret_name, self._variables.named_in(self.entry.url))
        values = (self._variables.value(name.removeprefix("env:")) for name in names)
        return any(value and value in part for value in values)


def _secret_in_command(position: int, option: str) -> Problem:
    which = f"The value of {brief(option)}" if option else f"Argument {position}"
    return Problem(
        f"{which} may be a secret, and any account can read a command line.",
        "Pass it in `env` if the server allows that."
        f" If it is no secret, add --plain={brief(option) or 'args'}.",
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _check_shape(members: dict[str, Any]) -> None:
    size = 0
    for name, shape in MOVED_MEMBERS.items():
        if (value := members.get(name)) is None:
            continue
        items = [value] if shape == _TEXT else value
        fits = isinstance(value, {_TEXT: str, _LIST: list, _TABLE: dict}[shape])
        if fits and shape == _TABLE:
            items = [*value, *(each for each in value.values() if each is not None)]
        if not fits or not all(isinstance(each, str | int | float) for each in items):
            raise Problem(f"`{name}` must be {shape}.", "Correct the entry.")
        text = " ".join(map(_as_text, items))
        if re.search("[\0\ud800-\udfff]", text):
            raise Problem(f"`{name}` holds a character that no program can be given.", "Remove it.")
        size += len(text)
    if size > _MAX_ENTRY:
        raise Problem(f"The entry is larger than {_MAX_ENTRY >> 10} KiB.", "Shorten it.")
