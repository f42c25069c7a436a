"""The table of agent clients: where each keeps its servers, and how it writes them."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

_NAME = r"(?P<name>[A-Za-z_][A-Za-z0-9_]*)"
_DEFAULT = r"(?::-(?P<default>[^}$]*))?"
_BRACES = rf"\$\{{{_NAME}{_DEFAULT}\}}"
_SHELL = rf"\$(\{{)?{_NAME}(?(1){_DEFAULT}\}})"
_EDITOR = r"\$\{(?P<name>[^}$]+)\}"
_USUAL_TABLES = (("mcpServers",), ("servers",), ("mcp_servers",), ("mcp", "servers"))


class Client(msgspec.Struct, frozen=True):
    """An agent program, or its plugins, with the places and the dialect of its configs."""

    id: str
    name: str
    user_files: tuple[str, ...] = ()
    """Glob patterns that start with one of the folders of `expand_pattern`, or with a slash."""
    project_files: tuple[str, ...] = ()
    variable_syntax: str = "(?!)"
    """A pattern with the groups `name` and perhaps `default`. The default matches nothing."""
    tables: tuple[tuple[str, ...], ...] = _USUAL_TABLES
    """Where in a file the servers are, by name."""
    members: dict[str, str] = {}
    """Its own names for the fields of a `Definition`. A member with no field is just dropped."""
    builtin_types: tuple[str, ...] | None = None
    """If set, only an entry with a `type`, and none of these, is a server."""
    stdio_type: str = "stdio"
    command_member: str = "command"
    command_is_list: bool = False
    is_plugin: bool = False
    toml: bool = False

    def launch_members(self, command: list[str]) -> dict[str, str | list[str]]:
        if self.command_is_list:
            return {self.command_member: command}
        return {self.command_member: command[0], "args": command[1:]}


CLIENTS = {
    each.id: each
    for each in (
        Client("claude-desktop", "Claude Desktop", ("{config}/Claude/claude_desktop_config.json",)),
        Client(
            "claude-code",
            "Claude Code",
            ("{claude_json}/.claude.json", "/etc/claude-code/managed-mcp.json"),
            (".mcp.json",),
            _BRACES,
        ),
        # Its files are those that Claude Code's list of installed plugins leads to.
        Client("claude-plugin", "Claude Code", variable_syntax=_BRACES, is_plugin=True),
        Client("cursor", "Cursor", ("{home}/.cursor/mcp.json",), (".cursor/mcp.json",), _EDITOR),
        Client(
            "vscode",
            "VS Code",
            (
                "{editor}/mcp.json",
                "{editor}/settings.json",
                "{editor}/profiles/*/mcp.json",
                "{editor}/profiles/*/settings.json",
                "{home}/.*-server*/data/Machine/settings.json",
            ),
            (".vscode/mcp.json", ".vscode/settings.json", "*.code-workspace"),
            _EDITOR,
            (*_USUAL_TABLES, ("settings", "mcp", "servers")),
        ),
        Client("copilot", "VS Code", ("{home}/.copilot/mcp-config.json",), (), _BRACES),
        Client("codex", "Codex", ("{codex}/config.toml",), (".codex/config.toml",), toml=True),
        Client(
            "gemini",
            "Gemini CLI",
            ("{home}/.gemini/settings.json", "/etc/gemini-cli/settings.json"),
            (".gemini/settings.json",),
            _SHELL,
        ),
        Client(
            "gemini-extension",
            "Gemini CLI",
            ("{home}/.gemini/extensions/*/gemini-extension.json",),
            variable_syntax=rf"\$(\{{)?(?P<name>[A-Za-z_]\w*|(?<=\{{)/)(?(1){_DEFAULT}\}})",
            is_plugin=True,
        ),
        Client(
            "windsurf",
            "Windsurf",
            (
                "{home}/.codeium/windsurf*/mcp_config.json",
                "{home}/.codeium/mcp_config.json",
                "{config}/devin/mcp_config.json",
            ),
            (".devin/mcp_config.json", ".devin/mcp_config.local.json"),
            _EDITOR,
        ),
        Client(
            "zed",
            "Zed",
            ("{config}/zed/settings.json",),
            (".zed/settings.json",),
            tables=(("context_servers",),),
        ),
        Client(
            "cline",
            "Cline",
            (
                "{editor}/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
                "{home}/.cline/data/settings/cline_mcp_settings.json",
                "{home}/.cline/mcp.json",
            ),
            (".cline/mcp.json",),
            r"\$\{(?P<name>env:[^}$]+)\}",
        ),
        Client(
            "continue",
            "Continue",
            ("{home}/.continue/config.*", "{home}/.continue/mcpServers/**/*"),
            (".continue/mcpServers/*.json", ".continue/mcpServers/*.y*ml"),
            rf"\$\{{(\{{ *(?:secrets|inputs)\.)?{_NAME} *\}}(?(1)\}})",
            (("mcpServers",), ("experimental", "modelContextProtocolServers")),
            {"apiKey": "bearer_token", "requestOptions": "headers"},
        ),
        Client(
            "opencode",
            "OpenCode",
            ("{config}/opencode/opencode.json*", "{config}/opencode/config.json"),
            (".opencode/opencode.json*", "opencode.json*"),
            r"\{(?P<name>(?:env|file):[^}]+)\}",
            (("mcp",), ("mcp", "servers")),
            {"environment": "env", "oauth": ""},
            builtin_types=(),
            stdio_type="local",
            command_is_list=True,
        ),
        Client(
            "goose",
            "Goose",
            ("{config}/goose/config.yaml",),
            variable_syntax=_BRACES,
            tables=(("extensions",),),
            members={"cmd": "command", "envs": "env", "env_keys": "env_vars", "uri": "url"},
            builtin_types=("builtin", "platform", "frontend"),
            command_member="cmd",
        ),
        Client(
            "kiro",
            "Kiro",
            ("{home}/.kiro/settings/mcp.json", "{home}/.kiro/agents/*.json"),
            (".kiro/settings/mcp.json", ".kiro/agents/*.json"),
            _EDITOR,
            (("mcpServers",), ("powers", "mcpServers")),
        ),
    )
}
_CONFIG_SUFFIXES = (".json", ".jsonc", ".toml", ".yaml", ".yml", ".code-workspace")
_AMBIGUOUS_NAME = r"(mcp|settings|config|\*)(\..*)?"


def expand_pattern(pattern: str, home: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """The paths that match a pattern such as `{config}/zed/*`. Runs as the user."""

    def folder(variable: str, default: str) -> str:
        return glob.escape(environment.get(variable) or str(home / default))

    top = glob.escape(str(home))
    configs = [folder("XDG_CONFIG_HOME", ".config"), f"{top}/.var/app/*/config"]  # and Flatpak's
    editors = [*(f"{each}/*" for each in configs), f"{top}/.*-server*/data"]
    folders = {
        "{home}": [top],
        "{config}": configs,
        "{data}": [folder("XDG_DATA_HOME", ".local/share")],
        "{editor}": [f"{each}/User" for each in (*editors, f"{top}/.local/share/code-server")],
        "{claude}": [folder("CLAUDE_CONFIG_DIR", ".claude")],
        "{claude_json}": [folder("CLAUDE_CONFIG_DIR", "")],
        "{codex}": [folder("CODEX_HOME", ".codex")],
        "": [""],
    }
    start, _, rest = pattern.partition("/")
    for each in folders[start]:
        yield from map(
            Path, sorted(glob.glob(f"{each}/{rest}", recursive=True, include_hidden=True))
        )


def usual_files(home: Path, environment: Mapping[str, str]) -> dict[Path, Client]:
    return {
        path: client
        for client in CLIENTS.values()
        for pattern in client.user_files
        for path in expand_pattern(pattern, home, environment)
        if path.suffix in _CONFIG_SUFFIXES
    }


def project_files(folder: Path) -> dict[Path, Client]:
    return {
        folder / name: client
        for client in CLIENTS.values()
        for pattern in client.project_files
        for name in sorted(glob.glob(pattern, root_dir=os.fspath(folder)))
        if name.endswith(_CONFIG_SUFFIXES)
    }


def project_of(path: Path, client: Client) -> Path | None:
    """The project that a file of this name would belong to."""
    matching = (each for each in client.project_files if path.match(each))
    return next((path.parents[each.count("/")] for each in matching), None)


def client_of(path: Path) -> Client | None:
    """The client that a file belongs to, judging by its name."""
    for client in CLIENTS.values():
        tails = [each.partition("/")[2] for each in client.user_files]
        names = [*tails, *map(os.path.basename, tails)]
        patterns = (e for e in names if "/" in e or not re.fullmatch(_AMBIGUOUS_NAME, e))
        if project_of(path, client) or any(map(path.match, patterns)):
            return client
    return CLIENTS["codex"] if path.suffix.lower() == ".toml" else None
