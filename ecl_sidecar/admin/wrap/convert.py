"""Converting an entry of an agent's config into a server of the claim and its secrets."""

import base64
import contextlib
import os
import re
import shlex
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import tomlkit

from ecl_sidecar import credentials
from ecl_sidecar.admin.packages.known_servers import KnownServer, known_server
from ecl_sidecar.admin.packages.programs import code_of
from ecl_sidecar.admin.packages.secret_arguments import with_prelude
from ecl_sidecar.admin.packages.sources import source_of
from ecl_sidecar.admin.wrap.bridges import Bridge, parse_bridge
from ecl_sidecar.admin.wrap.configs import known_projects
from ecl_sidecar.admin.wrap.containers import Container, parse_container
from ecl_sidecar.admin.wrap.entries import MAX_ENTRY_BYTES, ServerEntry
from ecl_sidecar.admin.wrap.env_files import Assignment, assignments
from ecl_sidecar.admin.wrap.folders import PathResolver
from ecl_sidecar.admin.wrap.networks import narrowest_network
from ecl_sidecar.admin.wrap.runners import SOURCE_KEYS, parse_download, without_uv_run
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.admin.wrap.variables import Variables, require_resolved, unresolved
from ecl_sidecar.claim.headers import fill
from ecl_sidecar.claim.launch import Network, split_share
from ecl_sidecar.claim.model import Grant, Server
from ecl_sidecar.claim.parser import parse_claim
from ecl_sidecar.errors import Problem
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief
from ecl_sidecar.wire.https import is_loopback

_ACCOUNT_VARIABLES = ("HOME", "PATH", "USER", "LOGNAME", "TMPDIR")
_STARTS_NOWHERE = "claude-desktop"
"""The client that has no project, so its servers get the whole folder of projects."""
_PASS_NO_VARIABLES = ("claude-desktop", "codex")
_PRIVILEGED_PROGRAMS = ("docker", "podman", "nerdctl", "sudo", "doas", "flatpak")


class Overrides(msgspec.Struct, frozen=True):
    """The operator's options for one server. They take the place of what the entry suggests."""

    share: list[str] | None = None
    projects: list[str] | None = None
    has_own_projects: bool = False
    """Whether `projects` was given for this very server. Otherwise it gets them only at need."""
    broker_files: bool = False
    network: Network | None = None
    hosts: dict[str, int] = {}
    grant: Grant | None = None
    plain_http_for_testing: bool = False
    plain: frozenset[str] = frozenset()
    """Names that are no secret."""
    values: dict[str, str] = {}


class Conversion(msgspec.Struct, frozen=True):
    """An entry as a server of the claim."""

    entry: ServerEntry
    name: str
    """The entry's name, in the characters that a claim allows."""
    server: Server
    secrets: dict[str, str]
    """A value may still hold placeholders."""
    notes: list[str]
    env_file: Path | None
    env_lines: list[Assignment]
    """The lines of `env_file` that hold a secret."""
    cwd: Path | None
    """The folder that the client started the server in, if that is known."""


def convert(entry: ServerEntry, user: AgentUser, overrides: Overrides) -> Conversion:
    return user.run(lambda: _Converter(entry, user, overrides).convert(), Conversion)


def claim_table(server: Server) -> dict[str, Any]:
    """The settings to write in the claim. A local server's network is always stated."""
    usual = msgspec.to_builtins(Server()) | ({} if server.url else {"network": None})
    return {
        key: value for key, value in msgspec.to_builtins(server).items() if value != usual.get(key)
    }


class _Converter:
    """Turns one entry of an agent's config into a server of the claim, and its secrets."""

    def __init__(self, entry: ServerEntry, user: AgentUser, overrides: Overrides) -> None:
        self._entry, self._definition = entry, entry.definition
        self._user, self._overrides = user, overrides
        self._variables = Variables(entry, user, overrides.values)
        self._secrets: dict[str, str] = {}
        self._notes: list[str] = []
        self._env_file: Path | None = None
        self._env_lines: list[Assignment] = []
        self._cwd = entry.project
        self._plain_option = ""
        """What `--plain` would take to leave the first secret argument as it is."""

    def convert(self) -> Conversion:
        entry, definition = self._entry, self._definition
        if definition.defect:
            raise Problem(definition.defect, "Correct the entry.")
        if definition.url and not definition.command:
            server = self._remote()
        elif bridge := parse_bridge(self._written_command()):
            server = self._bridged(bridge)
        elif container := parse_container(self._written_command()):
            server = self._in_image(container)
        else:
            server = self._local()
        server = msgspec.structs.replace(
            server, secrets=tuple(self._secrets), grant=self._overrides.grant
        )
        for name in sorted(self._variables.defaulted):
            self._notes.append(f"{name} has its default value. Give another with --set.")
        if entry.client.is_plugin:
            self._notes.append(
                "An update of its plugin brings the old entry back. Then `wrap` again."
            )
        name = _allowed_name(entry.name)
        text = tomlkit.dumps({"servers": {name: claim_table(server)}})
        server = parse_claim(text, "As a server of the claim").servers[name]
        return Conversion(
            entry,
            name,
            server,
            self._secrets,
            self._notes,
            self._env_file,
            self._env_lines,
            self._cwd,
        )

    def _expand(self, text: str, where: str) -> str:
        return require_resolved(self._variables.expand(text), where)

    def _names_secret(self, written: str) -> bool:
        names = (each.removeprefix("env:") for each in self._variables.named_in(written))
        return any(map(credentials.is_credential_name, set(names) - self._overrides.plain))

    def _is_secret(self, name: str, value: str, written: str = "") -> bool:
        if name in self._overrides.plain or not value:
            return False
        if unresolved(value):
            return self._names_secret(written) or not credentials.is_setting_name(name)
        return self._names_secret(written) or credentials.is_credential(name, value)

    def _add_secret(self, value: str, variable: str) -> str:
        while self._secrets.setdefault(variable, value) != value:
            variable += "_"
        return variable

    def _local(self) -> Server:
        definition, overrides = self._definition, self._overrides
        command = self._command()
        cwd = self._expand(definition.cwd, "`cwd`")
        if in_project := cwd == "." and not self._entry.project:
            cwd = ""
        if cwd:
            self._cwd = self._full_path(cwd, "`cwd`")
        env = self._environment()
        download = parse_download(command, env, [*self._secrets])
        if self._secrets and not download:
            command = without_uv_run(command, self._cwd) or command
        paths = PathResolver(self._user.home, self._cwd, overrides.share is not None)
        paths.needs_project = in_project
        paths.follows_client = not cwd and self._entry.client.id != _STARTS_NOWHERE
        files = self._secret_files(env, paths) if overrides.broker_files else {}
        search_path = env.get("PATH", self._user.environment.get("PATH", ""))
        program = "" if download else paths.program(command[0], search_path)
        if self._secrets and (project := program.partition("/.venv/bin/"))[1]:
            paths.code.append(project[0])  # its own package is installed as a link to there
        words = download.args if download else command[1:]
        found = [paths.argument(word, words[n - 1] if n else "") for n, word in enumerate(words)]
        args = tuple(new or old for new, old in zip(found, words, strict=True))
        env = {
            n: paths.variable(n, value) for n, value in env.items() if n not in _ACCOUNT_VARIABLES
        }
        start = None
        if self._cwd and (cwd or (paths.has_relative_code and not paths.needs_project)):
            start = paths.working_folder(self._cwd, [program, *words], env, bool(self._secrets))
        args = self._without_secrets(args, {n for n, each in enumerate(found) if each})
        self._notes += paths.notes
        self._notes += paths.left_out(overrides.share)
        if not self._secrets and self._entry.client.id not in _PASS_NO_VARIABLES:
            self._notes.append("It gets no variable of your shell. Put any token of its in `env`.")
        server = Server(
            env=env,
            cwd=start,
            secret_files=files,
            share=tuple(paths.shares if overrides.share is None else overrides.share),
            code=tuple(dict.fromkeys(paths.code)),
            hosts=overrides.hosts,
        )
        if download:
            source_of(download)
            source = {key: getattr(download, key) for key in SOURCE_KEYS}
            server = msgspec.structs.replace(server, args=args, **source)
        else:
            code_of((program, *args))  # fails if it needs files that this user cannot reach
            server = msgspec.structs.replace(server, command=(program, *args))
            self._check_secret_arguments(server.command)
        server = self._with_projects(server, paths)
        if (known := known_server(server)) and server.command:
            server = _with_helpers(server, known, paths, search_path)
        if overrides.network:
            return msgspec.structs.replace(server, network=overrides.network)
        network, hosts = narrowest_network(known, words, env | self._secrets)
        if network == "public":
            option = shlex.quote(f"{self._entry.name}=any")
            self._notes.append(
                "It will not reach localhost or a private network."
                f" If it should, add --network {option}."
            )
        return msgspec.structs.replace(server, network=network, hosts=hosts)

    def _secret_files(self, env: dict[str, str], paths: PathResolver) -> dict[str, str]:
        """Takes the variables that name a credential file out of `env`."""
        files = {}
        for name in [*env]:
            if found := paths.credential_file(name, env[name]):
                files[name], self._secrets[name] = found
                del env[name]
                self._notes.append(
                    f"The agent can read {found[0]} until you delete it. `unwrap` puts it back."
                )
        return files

    def _with_projects(self, server: Server, paths: PathResolver) -> Server:
        """A known server gets the project only if its entry names no folder of its own."""
        known, chosen = known_server(server) or KnownServer(), self._overrides.projects
        unplaced = not (server.share or server.cwd) and self._overrides.share is None
        needed = paths.needs_project or (unplaced and known.project)
        wanted = needed or (unplaced and known.saves_in_roots and paths.follows_client)
        if not (wanted or self._overrides.has_own_projects):
            return server
        if chosen is None:
            chosen = paths.projects([Path.cwd(), *known_projects(self._user)])
            if needed and not chosen:
                raise Problem(
                    "It works on the current project, and no folder of projects was found.",
                    "Name the folder that holds yours, as in --projects ~/src.",
                )
        if not paths.follows_client and not server.cwd:
            whole = (folder + ":ro" * read_only for folder, read_only in map(split_share, chosen))
            return msgspec.structs.replace(server, share=(*server.share, *whole))
        return msgspec.structs.replace(server, projects=tuple(chosen))

    def _written_command(self) -> list[str]:
        line = self._definition.command
        if not line:
            raise Problem("It has neither `command` nor `url`.", "Correct the entry.")
        written = [line, *self._definition.args]
        # Cursor takes a whole command line as `command`.
        if self._entry.client.id == "cursor" and not (written[1:] or os.path.isfile(line)):
            with contextlib.suppress(ValueError):
                written = (" " in line and shlex.split(line)) or written
        return written

    def _command(self) -> list[str]:
        written = self._written_command()
        if (program := os.path.basename(written[0])) in _PRIVILEGED_PROGRAMS:
            raise Problem(
                f"It runs {program}, which a server's unprivileged account cannot use.",
                "Add the server's own program, package, image or URL with `add`.",
            )
        return [self._expand(written[0], "Its command"), *self._arguments(written[1:])]

    def _arguments(self, written: list[str]) -> list[str]:
        """Expanded. One that takes a secret from a variable refers to the broker instead."""
        return [
            self._secret_argument(self._variables.expand(word), written[n - 1] if n else "")
            if self._names_secret(word)
            else self._expand(word, "Its command")
            for n, word in enumerate(written)
        ]

    def _without_secrets(self, args: Sequence[str], paths: set[int]) -> tuple[str, ...]:
        """`paths` are the positions of files and folders, whose names may look random."""
        args, plain = list(args), self._overrides.plain
        words = ["" if n in paths or "${ARG" in word else word for n, word in enumerate(args)]
        words = [word or "0" for word in words]  # which is no secret, and ends an option
        while "args" not in plain and (found := credentials.credential_argument(words, plain)):
            args[found[0]], words[found[0]] = self._secret_argument(args[found[0]], found[1]), "0"
        return tuple(args)

    def _secret_argument(self, word: str, before: str) -> str:
        prefix = named[0] if (named := re.match(r"--?[\w-]+=", word)) else ""
        option = prefix.rstrip("=") or (before if re.fullmatch(r"--?[\w-]+", before) else "")
        self._plain_option = self._plain_option or option or "args"
        name = option if credentials.is_credential_name(option) else "secret"
        return prefix + self._reference(f"arg-{name}", word.removeprefix(prefix))

    def _check_secret_arguments(self, command: tuple[str, ...]) -> None:
        try:
            with_prelude(command, [*self._secrets], look=True)
        except Problem as problem:
            hint = f"If it is no secret, add --plain={brief(self._plain_option or 'args')}."
            raise Problem(problem.cause, f"{problem.fix} {hint}") from None

    def _in_image(self, container: Container) -> Server:
        """Only the variables that the command passes on reach the server."""
        outer, overrides = self._definition, self._overrides
        if container.env_file and outer.env_file:
            raise Problem("It has two files of variables.", "Join them.")
        given = {n: outer.env.get(n) if v is None else v for n, v in container.env.items()}
        self._definition = msgspec.structs.replace(
            outer,
            env={name: text for name, text in given.items() if text is not None},
            env_file=container.env_file or outer.env_file,
            env_vars=[],
        )
        env = self._environment()
        for name in given.keys() - env.keys() - self._secrets.keys():
            if self._is_secret(name, value := self._variables.value(name)):
                self._add_secret(value, name)
            elif unresolved(value):
                self._notes.append(f"{brief(name)} is left out. Give it with --set NAME=VALUE.")
            else:
                env[name] = value
        for name in sorted(outer.env.keys() - given.keys()):
            self._notes.append(f"{brief(name)} is left out, as the container did not get it.")
        volumes = {}
        shares: dict[str, str] = {}
        for written in container.volumes:
            source, target, modes = [*self._expand(written, "A volume").split(":"), "", ""][:3]
            is_path = source.startswith(("/", "~", "."))
            if not (is_path and target and (path := self._full_path(source, "A volume")).is_dir()):
                raise Problem(
                    f"The volume {brief(source, 200)} is not a folder, and only one can be shared.",
                    "Copy what it holds to a folder, and name that in the entry.",
                )
            volumes[target.rstrip("/")] = folder = str(path.resolve())
            if not os.access(folder, os.R_OK | os.X_OK):
                raise Problem(f"{self._user.account.name} cannot read {folder}.", "Use `add`.")
            read_only = "ro" in modes.split(",") or not os.access(folder, os.W_OK)
            if shares.setdefault(folder, share := folder + ":ro" * read_only) != share:
                cause = f"{folder} is both read-only and writable, and a share is one of those."
                raise Problem(cause, "Give its volumes the same mode.")
        self._notes.append("The image is read-only. It can write to its volumes, home and /tmp.")
        return Server(
            image=self._expand(container.image, "Its image"),
            program=self._expand(container.entrypoint, "Its command") or None,
            args=self._without_secrets(self._arguments(container.args), set()),
            env={name: value for name, value in env.items() if name not in _ACCOUNT_VARIABLES},
            volumes=volumes or msgspec.UNSET,
            share=tuple(shares.values() if overrides.share is None else overrides.share),
            network=overrides.network or ("none" if container.offline else "any"),
            hosts=overrides.hosts,
        )

    def _full_path(self, text: str, where: str) -> Path:
        path = self._user.home / text[2:] if text == "~" or text.startswith("~/") else Path(text)
        if not (path.is_absolute() or self._entry.project):
            raise Problem(f"{where} is relative to no known project.", "Write the full path.")
        return (self._entry.project or Path()) / path

    def _environment(self) -> dict[str, str]:
        """Returns the variables that are settings, and adds the others to the secrets."""
        lines: list[Assignment] = []
        if file := self._expand(self._definition.env_file, "`envFile`"):
            self._env_file = self._full_path(file, "`envFile`")
            if "\0" in (text := self._user.read(self._env_file)) or text[MAX_ENTRY_BYTES:]:
                raise Problem(f"{self._env_file} is not a file of variables.", "Correct `envFile`.")
            lines = list(assignments(text))
        written = self._definition.env
        values = {name: self._variables.value(name) for name in self._definition.env_vars}
        values |= {line.name: line.value for line in lines}
        values |= {name: self._variables.expand(value) for name, value in written.items()}
        plain = {}
        for name, value in values.items():
            if name in _ACCOUNT_VARIABLES:
                plain[name] = "" if unresolved(value) else value
                self._notes.append(f"{name} is left out, as the server's account has its own.")
            elif self._is_secret(name, value, written.get(name, "")):
                self._add_secret(value, name)
            else:
                plain[name] = require_resolved(value, brief(name))
        self._env_lines = [each for each in lines if self._secrets.get(each.name) == each.value]
        self._env_lines = [each for each in self._env_lines if not unresolved(each.value)]
        return plain

    def _bridged(self, bridge: Bridge) -> Server:
        """The server behind a bridge, which fills in `${VAR}` from its own environment."""
        env = self._environment() | self._secrets
        secrets, self._secrets = self._secrets, {}
        headers, used = dict(bridge.headers), set()
        if bridge.program == "mcp-proxy" and "API_ACCESS_TOKEN" in env:
            headers["Authorization"] = "Bearer ${API_ACCESS_TOKEN}"

        def value_of(name: str) -> str:
            used.add(name)
            return env[name] if name in env else self._variables.value(name.removeprefix("env:"))

        for name, written in headers.items():
            value = self._variables.expand(fill(written, value_of))
            is_secret = any(each and each in value for each in secrets.values())
            headers[name] = self._header(name, value, written, is_secret)
        self._definition = msgspec.structs.replace(self._definition, url=bridge.url)
        server = self._remote()
        self._notes.append(f"The gateway reaches it directly, without {bridge.program}.")
        for name in sorted(env.keys() - used - {*_ACCOUNT_VARIABLES}):
            self._notes.append(f"{brief(name)} is left out, as only {bridge.program} got it.")
        self._env_lines = [each for each in self._env_lines if each.name in used]
        return msgspec.structs.replace(server, headers=server.headers | headers)

    def _remote(self) -> Server:
        definition, variables = self._definition, self._variables
        if definition.transport == "ws":
            raise Problem(
                "The gateway reaches remote servers over Streamable HTTP or SSE, not WebSocket.",
                'If the server offers Streamable HTTP, give that URL and "type": "http".',
            )
        if member := definition.sign_in_member:
            raise Problem(f"It signs in through `{member}`.", "Use `add --url URL --oauth`.")
        written, source = definition.headers, definition.bearer_token_env_var
        values = {name: variables.expand(value) for name, value in written.items()}
        values |= {name: variables.value(v) for name, v in definition.env_http_headers.items()}
        if token := variables.value(source) if source else definition.bearer_token:
            values["Authorization"] = f"Bearer {token}"
        url = self._url(variables.expand(definition.url), values)
        headers = {name: self._header(name, values[name], written.get(name, "")) for name in values}
        plain_http = self._overrides.plain_http_for_testing
        return Server(url=url, headers=headers, plain_http_for_testing=plain_http)

    def _header(self, name: str, value: str, written: str, is_secret: bool = False) -> str:
        if not (is_secret or self._is_secret(name, value, written)):
            return require_resolved(value, f"The header {brief(name)}")
        scheme = found[0] if (found := re.match(r"(?i)(bearer|basic|token) +", value)) else ""
        return scheme + self._reference(name, value.removeprefix(scheme))

    def _reference(self, name: str, value: str) -> str:
        variable = re.sub(r"^(?=[0-9]|$)|[^A-Za-z0-9]+", "_", name[:64]).upper()
        return f"${{{self._add_secret(value, variable)}}}"

    def _url(self, text: str, headers: dict[str, str]) -> str:
        try:
            url = urlsplit(text.strip())
        except ValueError:
            url = urlsplit("")
        userinfo, _, host = url.netloc.rpartition("@")
        if not (url.scheme and host):
            require_resolved(text, "Its URL")
            raise Problem("Its `url` is not a URL.", "Correct the entry.")
        if url.scheme == "http":
            if not is_loopback(f"http://{host}"):
                raise Problem("Its URL is not https.", "Give an https URL.")
            if not self._overrides.plain_http_for_testing:
                raise Problem(
                    "It is on plain HTTP, which the profile allows only if you ask for it.",
                    "To wrap it all the same, add --plain-http-for-testing.",
                )
            self._notes.append(
                f"The agent can reach {host} too, past the gateway. `verify-claim` will fail it."
            )
        if userinfo:
            pair = unquote(
                require_resolved(userinfo if ":" in userinfo else f"{userinfo}:", "Its URL")
            )
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        segments = url.path.split("/")
        for position, segment in enumerate(segments):
            tainted = (
                unresolved(segment) or credentials.looks_random(segment) or self._is_token(segment)
            )
            if tainted and "url" not in self._overrides.plain:
                segments[position] = self._reference("url", unquote(segment))
        parameters = []
        for parameter in url.query.split("&") if url.query else ():
            name, equals, value = parameter.partition("=")
            if not equals and self._is_secret("url", name):
                name = self._reference("url", unquote(name))
            elif self._is_secret(name, value) or self._is_token(value):
                value = self._reference(name, unquote(value.replace("+", " ")))
            parameters.append(name + equals + value)
        query = f"?{'&'.join(parameters)}" if parameters else ""
        return require_resolved(f"{url.scheme}://{host}{'/'.join(segments)}{query}", "Its URL")

    def _is_token(self, part: str) -> bool:
        """Whether a part of the URL came from a variable that is named like a secret."""
        names = filter(
            credentials.is_credential_name, self._variables.named_in(self._definition.url)
        )
        values = (self._variables.value(name.removeprefix("env:")) for name in names)
        return any(value and value in part for value in values)


def _with_helpers(server: Server, known: KnownServer, paths: PathResolver, path: str) -> Server:
    """A server that the user installed runs the user's own copy of each helper program."""
    found = []
    for helper in known.helpers:
        with contextlib.suppress(Problem):
            found.append(os.path.realpath(paths.program(helper, path)))
    if not found:
        return server
    folders = dict.fromkeys([*PATH.split(":"), *map(os.path.dirname, found)])
    env = server.env | {"PATH": ":".join(folders)}
    return msgspec.structs.replace(server, env=env, code=(*server.code, *found))


def _allowed_name(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name[:200]).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "-", letters).lstrip("_-")[:64].rstrip("-") or "server"
