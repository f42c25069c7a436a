"""Finding a user's agent configs, in the home folder and in projects, and scanning them."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec

from ecl_sidecar.admin.wrap import clients
from ecl_sidecar.admin.wrap.clients import CLIENTS, Client
from ecl_sidecar.admin.wrap.documents import Document
from ecl_sidecar.admin.wrap.entries import ServerEntry, parse_entries, plugin_paths
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.errors import Problem

Configs = dict[Path, Client]

_EDITOR_WORKSPACES = "{editor}/workspaceStorage/*/workspace.json"
_CLAUDE_PLUGINS = "{claude}/plugins/installed_plugins.json"
_GEMINI_SWITCHES = "{home}/.gemini/mcp-server-enablement.json"
_GEMINI_EXTENSIONS = "{home}/.gemini/extensions/*/.gemini-extension-install.json"


class ConfigScan(msgspec.Struct):
    """The entries of some configs, and an error for each config that could not be read whole."""

    entries: list[ServerEntry] = []
    errors: list[str] = []


def scan_configs(user: AgentUser, configs: Configs) -> ConfigScan:
    def scan() -> ConfigScan:
        found = ConfigScan()
        for path, client in configs.items():
            try:
                document = Document(path, user.read(path), client.toml)
                found.entries.extend(parse_entries(document, client, user.home))
            except Problem as problem:
                found.errors.append(str(problem))
            except RecursionError:
                found.errors.append(f"{path} is nested too deeply.")
        off = set(_disabled_in_gemini(user))
        for index, entry in enumerate(found.entries):
            if entry.client.id.startswith("gemini") and entry.name.lower().strip() in off:
                found.entries[index] = msgspec.structs.replace(entry, disabled=True)
        return found

    return user.run(scan, ConfigScan)


def _disabled_in_gemini(user: AgentUser) -> Iterator[str]:
    for path in user.glob(_GEMINI_SWITCHES):
        with contextlib.suppress(Problem):
            for name, state in Document(path, user.read(path), False).data.items():
                if isinstance(state, dict) and state.get("enabled") is False:
                    yield name


def find_configs(user: AgentUser, projects: Iterable[Path] = ()) -> Configs:
    """The user's own, and those of the current folder and these projects, each file once."""

    def search() -> list[tuple[Path, Client]]:
        configs = clients.usual_files(user.home, user.environment) | dict(_plugin_files(user))
        for folder in folders:
            configs |= clients.project_files(folder)
        found: dict[str, tuple[Path, Client]] = {}
        for path, client in configs.items():
            if os.path.lexists(path):
                found.setdefault(os.path.realpath(path), (path, client))
        return list(found.values())

    folders = [Path.cwd(), *projects]
    return dict(user.run(search, list[tuple[Path, Client]]))


def choose_configs(user: AgentUser, named: Iterable[str], client: Client | None) -> Configs:
    """The files named on the command line, or else the usual ones of one client or of all."""
    usual, chosen = find_configs(user), {}
    for path in (Path(os.path.abspath(each)) for each in named):
        if not (owner := client or usual.get(path) or clients.client_of(path)):
            raise Problem(
                f"The name of {path} does not say whose config it is.",
                "Say so with --client, since each client writes variables in its own way.",
            )
        chosen[path] = owner
    return chosen or {p: each for p, each in usual.items() if each.name == (client or each).name}


def known_projects(user: AgentUser) -> list[Path]:
    """The folders that the user's clients have been used in."""

    def search() -> list[Path]:
        named = dict.fromkeys(_listed_projects(user))
        return [Path(each) for each in named if os.path.isabs(each) and os.path.isdir(each)]

    return user.run(search, list[Path])


def _listed_projects(user: AgentUser) -> Iterator[str]:
    """Claude Code and Codex list them in their configs. An editor keeps a file for each."""
    usual = clients.usual_files(user.home, user.environment)
    files = {path: each.toml for path, each in usual.items()}
    for path, toml in (files | dict.fromkeys(user.glob(_EDITOR_WORKSPACES), False)).items():
        with contextlib.suppress(Problem):  # `scan_configs` reports a bad config
            data = Document(path, user.read(path), toml).data
            if isinstance(projects := data.get("projects"), dict):
                yield from filter(str.isprintable, projects)
            if (folder := str(data.get("folder"))).startswith("file:///") and folder.isascii():
                yield unquote(folder.removeprefix("file://"))


class _Installation(msgspec.Struct, rename="camel"):
    install_path: str


class _InstalledPlugins(msgspec.Struct):
    plugins: dict[str, list[_Installation] | _Installation] = {}


def _plugin_files(user: AgentUser) -> Iterator[tuple[Path, Client]]:
    """Those of Claude Code's installed plugins, and of Gemini's extensions that are links.

    A list that cannot be read is yielded itself, so that `scan_configs` reports it.
    """
    plugin = CLIENTS["claude-plugin"]
    for listing in user.glob(_CLAUDE_PLUGINS):
        try:
            installed = msgspec.json.decode(user.read(listing), type=_InstalledPlugins).plugins
        except (Problem, msgspec.DecodeError):
            yield listing, plugin
            continue
        for each in installed.values():
            for root in (
                Path(e.install_path) for e in (each if isinstance(each, list) else [each])
            ):
                yield (manifest := root / ".claude-plugin/plugin.json"), plugin
                yield root / ".mcp.json", plugin
                with contextlib.suppress(Problem):
                    named = Document(manifest, user.read(manifest), False).data.get("mcpServers")
                    for name in plugin_paths(named):
                        yield root / name.removeprefix("${CLAUDE_PLUGIN_ROOT}/"), plugin
    for record in user.glob(_GEMINI_EXTENSIONS):
        with contextlib.suppress(Problem):
            if (data := Document(record, user.read(record), False).data).get("type") == "link":
                source = Path(str(data.get("source")))
                yield source / "gemini-extension.json", CLIENTS["gemini-extension"]
