"""Finding copies of secrets where clients, shells and developer tools are known to keep them."""

import contextlib
import glob
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import re2  # type: ignore[import-untyped]

from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.credentials import is_credential, searchable_forms

# Each is a pattern for `expand_pattern`. A folder stands for all the files below it.
_HISTORIES = """
    {home}/.*_history {data}/fish/fish_history {claude}/backups/* {config}/Claude/logs/*
    {editor}/History/*/* {config}/Code*/Backups/*/*/*
"""
_SETTINGS = """
    {home}/.*rc {home}/.*profile {home}/.zshenv {home}/.zlogin {home}/.bash_* {home}/.env*
    {home}/.bashrc.d {home}/.pam_environment {config}/fish {config}/environment.d
    {config}/systemd/user {claude}/settings*.json {claude}/.credentials.json {editor}/sync/mcp
    {home}/.gemini/.env {home}/.gemini/*.json {home}/.gemini/extensions/*/.env {codex}/.env
    {codex}/*.json {home}/.continue/.env {config}/goose {home}/.cline/data/*.json {home}/.mcp-auth
"""
_CREDENTIAL_FILES = """
    {config}/gh {config}/hub {config}/glab-cli {config}/github-copilot {config}/git
    {home}/.gitconfig* {home}/.git-credentials {home}/.authinfo {home}/.yarnrc.yml
    {home}/.bunfig.toml {config}/pnpm/rc {config}/pip {home}/.pip/pip.conf {config}/uv/uv.toml
    {data}/uv/credentials {config}/pypoetry/auth.toml {home}/.cargo/credentials*
    {home}/.gem/credentials {home}/.bundle/config {home}/.m2/settings.xml
    {home}/.gradle/gradle.properties {config}/composer/auth.json {home}/.composer/auth.json
    {home}/.nuget/NuGet/NuGet.Config {home}/.docker/config.json {config}/containers/auth.json
    {home}/.aws/credentials {home}/.aws/config {home}/.aws/*/cache {home}/.azure/*.json
    {config}/gcloud/*credentials* {config}/gcloud/access_tokens.db {home}/.kube/*config*
    {config}/helm {home}/.terraform.d/credentials* {home}/.vault-token {home}/.pgpass
    {home}/.pg_service.conf {home}/.my.cnf {home}/.cache/huggingface/*token* {home}/.databrickscfg
    {config}/stripe {config}/netlify {config}/doctl {config}/rclone {config}/.wrangler/config
    {data}/com.vercel.cli {home}/.supabase/access-token {home}/.fly/config.yml
"""
_TRANSCRIPTS = """
    {claude}/projects {claude}/history.jsonl {claude}/file-history {claude}/shell-snapshots
    {claude}/paste-cache {claude}/debug {home}/.cache/claude-cli-nodejs {codex}/*sessions
    {codex}/history.jsonl {codex}/log {codex}/shell_snapshots {codex}/*.sqlite* {home}/.gemini/tmp
    {home}/.cursor/chats {home}/.cursor/projects {home}/.copilot/*session-state
    {editor}/globalStorage/state.vscdb* {editor}/workspaceStorage/*/state.vscdb*
    {editor}/workspaceStorage/*/chat* {editor}/globalStorage/emptyWindowChatSessions
    {editor}/globalStorage/saoudrizwan.claude-dev/tasks {editor}/globalStorage/kiro.kiroagent
    {home}/.cline/data/tasks {home}/.cline/data/sessions {home}/.continue/sessions
    {data}/opencode/storage {data}/opencode/*.db* {data}/opencode/*auth.json {data}/goose/sessions
"""
_BACKUP = re.compile(
    r"(?i)[~#]$|[ ._(-](bak|backup|old|orig|save|tmp|copy|corrupted)(?![a-z])|\.(json|toml|env)\.\d"
)
_ASSIGNMENTS = ("=", '="', "='", ": ", ': "', ' = "', '": "', '":"', '\\": \\"', '\\":\\"')
_REPOSITORY_DEPTH = 4
_CHUNK_BYTES = 4 << 20
SEARCH_SECONDS = 60.0


class Secret(NamedTuple):
    server: str
    variable: str
    value: str

    @property
    def label(self) -> str:
        return f"{self.variable} of {self.server}"

    def needles(self) -> list[bytes]:
        """Each text that gives this secret away."""
        forms = searchable_forms(self.variable, self.value)
        if not forms and is_credential(self.variable, self.value):
            # A weak password, such as `postgres`, counts only where it is given as this variable.
            forms = [f"{self.variable}{each}{self.value}" for each in _ASSIGNMENTS]
        elif re.fullmatch(r"[\w.=+/-]{32,}", self.value):
            # `base64` breaks its lines, but leaves one half of any 64 characters whole.
            for tail in [form[-64:] for form in forms if form != self.value and "%" not in form]:
                forms += tail[: len(tail) // 2], tail[len(tail) // 2 :]
        return [each.encode() for each in forms]


class SecretMatcher:
    """Says which secrets some bytes hold, at a cost that hardly grows with their number."""

    def __init__(self, secrets: Iterable[Secret]) -> None:
        self._labels = [(needle, each.label) for each in secrets for needle in each.needles()]
        sizes = [len(needle) for needle, _ in self._labels] or [1]
        self.longest = max(sizes)
        # Every nth byte of a text includes every nth byte of any needle in it, from some offset.
        # So one pass over that sample rules out nearly every chunk.
        self._step = step = max(1, min(sizes) // 6)
        samples = {n[offset::step][-16:] for n, _ in self._labels for offset in range(step)}
        options = re2.Options()
        options.encoding, options.max_mem = re2.Options.Encoding.LATIN1, 256 << 20
        self._sample = re2.compile(b"|".join(map(re2.escape, sorted(samples))), options)

    def labels_in(self, data: bytes) -> set[str]:
        if not self._sample.search(data[:: self._step]):
            return set()
        return {label for needle, label in self._labels if needle in data}


class Copies(msgspec.Struct):
    found: list[tuple[Path, list[str]]] = []
    """Each file that holds a secret, with the labels of those that it holds."""
    unsearched: list[Path] = []
    """The files that were left when the time ran out."""

    @property
    def shortfall(self) -> str:
        count, first = len(self.unsearched), self.unsearched[0]
        return f"After {SEARCH_SECONDS:.0f} s, {count} files were not searched, such as {first}."


def find_copies(user: AgentUser, files: list[Path], secrets: list[Secret]) -> Copies:
    """Searches these files, those beside them and the usual places, as far as the user can read."""

    def search() -> Copies:
        matcher, copies = SecretMatcher(secrets), Copies()
        deadline = time.monotonic() + SEARCH_SECONDS
        places = [*user.glob(_SETTINGS + _CREDENTIAL_FILES + _HISTORIES + _TRANSCRIPTS)]
        folders = {folder for file in files for folder in file.parents}
        folders.update(_folders_below(user.home, _REPOSITORY_DEPTH, deadline))
        paths = [*_beside(files), *(each / ".git/config" for each in sorted(folders))]
        paths += (file for place in places for file in _files_at(place))
        for path in map(Path, dict.fromkeys(map(os.path.realpath, filter(os.path.isfile, paths)))):
            labels: set[str] = set()
            try:
                for chunk in _chunks(path, matcher.longest, deadline):
                    labels |= matcher.labels_in(chunk)
            except (PermissionError, FileNotFoundError):  # then the agent cannot read it either
                pass
            except OSError:  # which includes TimeoutError
                copies.unsearched.append(path)
            copies.found += [(path, sorted(labels))] if labels else []
        return copies

    return user.run(search, Copies) if any(each.needles() for each in secrets) else Copies()


def history_files(user: AgentUser, in_use: list[Path]) -> set[Path]:
    """The backups, logs and histories, which no program takes its settings from."""
    found = [each for each in _beside(in_use) if _BACKUP.search(each.name)]
    found += user.glob(_HISTORIES)
    # A link may lead to a file that is in use.
    kept = {os.path.realpath(each) for each in found if not each.is_symlink()}
    return set(map(Path, kept - {*map(os.path.realpath, in_use)}))


def repositories_of(user: AgentUser, path: Path) -> list[Path]:
    """The git repositories that hold the file, innermost first."""

    def search() -> list[Path]:
        return [e for e in Path(os.path.realpath(path)).parents if os.path.exists(e / ".git")]

    return user.run(search, list[Path])


def _chunks(path: Path, overlap: int, deadline: float) -> Iterator[bytes]:
    """They overlap, so that no needle is cut in two."""
    descriptor, offset = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), 0
    try:
        while time.monotonic() < deadline:
            yield (chunk := os.pread(descriptor, _CHUNK_BYTES + overlap, offset))
            if len(chunk) < _CHUNK_BYTES + overlap:
                return
            offset += _CHUNK_BYTES
        raise TimeoutError
    finally:
        os.close(descriptor)


def _files_at(place: Path) -> Iterator[Path]:
    yield place
    for folder, _, names in os.walk(place):
        yield from (Path(folder, name) for name in names)


def _folders_below(top: Path, depth: int, deadline: float) -> Iterator[Path]:
    """Those that may be repositories. Hidden folders and dependencies are not entered."""
    yield top
    if depth and not top.name.startswith(".") and time.monotonic() < deadline:
        with contextlib.suppress(OSError), os.scandir(top) as entries:
            for each in entries:
                if each.is_dir(follow_symlinks=False) and each.name != "node_modules":
                    yield from _folders_below(Path(each.path), depth - 1, deadline)


def _beside(files: Iterable[Path]) -> Iterator[Path]:
    for file in files:
        for each in (file, Path(os.path.realpath(file))):
            yield from each.parent.glob(f"*{glob.escape(each.stem)}*")
            yield from each.parent.glob(".env*")
        if file.parent.name.startswith("."):  # such as a project's .vscode
            yield from file.parent.parent.glob(".env*")
