"""The agent clients: where each keeps its servers, and how it writes a variable."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

_NAME = r"(?P<name>[A-Za-z_][A-Za-z0-9_]*)"
_DEFAULT = r"(?::-(?P<default>[^}$]*))?"
_EDITOR = r"\$\{(?P<name>[^}$]+)\}"


class Client(msgspec.Struct, frozen=True):
    """An agent program, and the dialect of its config."""

    name: str
    variable_syntax: str = "(?!)"
    """A pattern with the groups `name` and perhaps `default`. The default matches nothing."""
    project_file: str | None = None
    toml: bool = False


CLAUDE_DESKTOP = Client("Claude Desktop")
CLAUDE_CODE = Client("Claude Code", rf"\$\{{{_NAME}{_DEFAULT}\}}", ".mcp.json")
CURSOR = Client("Cursor", _EDITOR, ".cursor/mcp.json")
VS_CODE = Client("VS Code", _EDITOR, ".vscode/mcp.json")
VS_CODE_PORTABLE = Client("VS Code", CLAUDE_CODE.variable_syntax)
CODEX = Client("Codex", project_file=".codex/config.toml", toml=True)
GEMINI = Client("Gemini CLI", rf"\$(\{{)?{_NAME}(?(1){_DEFAULT}\}})", ".gemini/settings.json")
BY_OPTION = {
    "claude-desktop": CLAUDE_DESKTOP,
    "claude-code": CLAUDE_CODE,
    "cursor": CURSOR,
    "vscode": VS_CODE,
    "codex": CODEX,
    "gemini": GEMINI,
}
SERVER_TABLES = (("mcpServers",), ("servers",), ("mcp_servers",), ("mcp", "servers"))
_SYSTEM_FILES = {
    Path("/etc/claude-code/managed-mcp.json"): CLAUDE_CODE,
    Path("/etc/gemini-cli/settings.json"): GEMINI,
}
_BY_FILE_NAME = {
    "claude_desktop_config.json": CLAUDE_DESKTOP,
    ".claude.json": CLAUDE_CODE,
    "managed-mcp.json": CLAUDE_CODE,
    "mcp-config.json": VS_CODE_PORTABLE,
}


def usual_files(home: Path, environment: Mapping[str, str]) -> dict[Path, Client]:
    """Where a user's configs may be. It lists folders, so it runs as that user."""
    settings = Path(environment.get("XDG_CONFIG_HOME") or home / ".config")
    files = {
        settings / "Claude/claude_desktop_config.json": CLAUDE_DESKTOP,
        Path(environment.get("CLAUDE_CONFIG_DIR") or home, ".claude.json"): CLAUDE_CODE,
        home / ".cursor/mcp.json": CURSOR,
        home / ".copilot/mcp-config.json": VS_CODE_PORTABLE,
        Path(environment.get("CODEX_HOME") or home / ".codex", "config.toml"): CODEX,
        home / ".gemini/settings.json": GEMINI,
    }
    editors = [settings / each / "User" for each in ("Code", "Code - Insiders")]
    for editor in (*editors, home / ".vscode-server/data/User"):
        files[editor / "mcp.json"] = files[editor / "settings.json"] = VS_CODE
        files |= dict.fromkeys(sorted(editor.glob("profiles/*/mcp.json")), VS_CODE)
    return files | _SYSTEM_FILES


def project_files(folder: Path) -> dict[Path, Client]:
    return {folder / each.project_file: each for each in BY_OPTION.values() if each.project_file}


def project_of(path: Path, client: Client) -> Path | None:
    """The project that a file of this name would belong to."""
    if client.project_file and path.match(client.project_file):
        return path.parents[client.project_file.count("/")]
    return None


def client_of(path: Path) -> Client | None:
    """The client that a file belongs to, judging by its name."""
    by_place = (each for each in BY_OPTION.values() if project_of(path, each))
    by_suffix = CODEX if path.suffix.lower() == ".toml" else None
    return next(by_place, None) or _BY_FILE_NAME.get(path.name) or by_suffix
