"""A copy of the user's git identity, ignore rules and other inert settings, for a server's home.

It is made anew at each start. The user's files are read under the user's account and the copy is
written under the server's, so root parses none of it. Includes keep their conditions, so that
git and its libraries choose an identity for each repository just as they do for the user.
"""

import os
import pwd
import re
import subprocess
from pathlib import Path

import msgspec

from ecl_sidecar import linux
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account
from ecl_sidecar.process import call_in_child

# An allowlist, because git keeps gaining settings that run a program or hold a credential.
_INERT = re.compile(
    r"(user|author|committer)\.(name|email|useconfigonly)|i18n\.\w+|init\.default\w+"
    r"|core\.(autocrlf|eol|safecrlf|checkroundtripencoding|filemode|symlinks|ignorecase"
    r"|precomposeunicode|quotepath|whitespace|comment(char|string)|abbrev)|commit\.cleanup"
    r"|add\.ignore-?errors|apply\.(whitespace|ignorewhitespace)|status\.showuntrackedfiles"
    r"|diff\.(renames|algorithm|context|noprefix)|log\.date|fetch\.prune|pull\.(rebase|ff)"
    r"|merge\.(ff|log|conflictstyle|renormalize)|rebase\.(autostash|autosquash|updaterefs)"
    r"|push\.(default|autosetupremote|followtags)|branch\.autosetup(merge|rebase)"
)
_RULE_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_LOST = {
    r"(commit|tag)\.gpgsign": "Its commits and tags will not be signed.",
    r"core\.hookspath|init\.templatedir|hook\..+\.command": "Your global hooks will not run.",
    r"merge\..+\.driver": "Your merge drivers will not run.",
}
_NAME = ".gitconfig"
_HEADER = "# Written by ecl-sidecar at each start, from the user's git config.\n"
_MAX_BYTES, _MAX_FILES, _TIMEOUT_SECONDS = 1 << 20, 100, 5


class GitSettings(msgspec.Struct):
    files: dict[str, str] = {}
    """The text of each file for the server's home, by its name."""
    lost: list[str] = []
    """What will differ for a server, because a setting runs a program."""


def read_git_settings(user: Account, search_path: str) -> GitSettings:
    """A broken config gives a copy that git rejects too, so nothing is committed wrongly."""

    def read() -> GitSettings:
        home = Path.home() if os.geteuid() == user.uid else Path(pwd.getpwuid(user.uid).pw_dir)
        if os.geteuid() != user.uid:
            linux.drop_privileges(user.uid, user.gid)
        return _Copier(home, search_path).copy()

    try:
        return call_in_child(read, GitSettings)
    except Problem as problem:
        why = f"The user's git config cannot be read, so git will fail. {problem}"
        return GitSettings({_NAME: f"{_HEADER}! {why}\n"}, [why])


def write_git_settings(settings: GitSettings, home: Path) -> None:
    """Runs as the server. A config that the home already had is kept, and included first."""
    config = home / _NAME
    is_ours = config.is_file() and config.read_bytes().startswith(_HEADER.encode())
    if not settings.files and is_ours:
        settings = GitSettings({_NAME: f"{_HEADER}[include]\n\tpath = {_NAME}.own\n"})
    elif settings.files and config.exists() and not is_ours:
        config.replace(f"{config}.own")
    for name, text in settings.files.items():
        if not ((home / name).is_file() and (home / name).read_bytes() == os.fsencode(text)):
            draft = home / f"{_NAME}.user-{os.urandom(4).hex()}"  # several may start at once
            draft.write_bytes(os.fsencode(text))
            draft.replace(home / name)


def is_git_copy(path: Path) -> bool:
    """Whether a file in a server's home is one of these copies, and so none of its own data."""
    return path.name == _NAME or path.name.startswith(f"{_NAME}.user-")


class _Copier:
    """Reads the user's git config and its includes, and keeps the inert settings."""

    def __init__(self, home: Path, search_path: str) -> None:
        self._home, self._search_path = home, search_path
        self._settings = GitSettings()

    def copy(self) -> GitSettings:
        folder, text = self._home / ".config/git", ""
        for key, name in _RULE_FILES.items():
            if (folder / name).exists():
                text += self._setting(key, str(folder / name), folder)
        text += self._config(folder / "config") + self._config(self._home / _NAME)
        if text:
            self._settings.files[_NAME] = f"{_HEADER}[include]\n\tpath = {_NAME}.own\n{text}"
        return self._settings

    def _config(self, path: Path) -> str:
        if not path.is_file():
            return ""
        command = ["git", "config", "--null", "--list", "--no-includes", "--file", str(path)]
        env = {"PATH": self._search_path, "LC_ALL": "C"}
        try:
            done = subprocess.run(
                command, capture_output=True, cwd="/", env=env, timeout=_TIMEOUT_SECONDS
            )
        except FileNotFoundError:  # git is not installed, so no server can run it
            return ""
        if done.returncode or len(done.stdout) > _MAX_BYTES:
            raise Problem(f"Check {path} with `git config --global --list`.")
        items = (each.partition("\n") for each in os.fsdecode(done.stdout).split("\0")[:-1])
        return "".join(
            self._setting(key, value if has_value else "true", path.parent)
            for key, has_value, value in items
        )

    def _setting(self, key: str, value: str, folder: Path) -> str:
        """The lines that stand for one of the user's settings in the copy."""
        if _INERT.fullmatch(key):
            return _lines(key, value)
        path = self._home / value[2:] if value.startswith("~/") else Path(value)
        if key in _RULE_FILES:  # git looks for a relative one in each repository
            return _lines(key, f"~/{self._rules(path)}" if path.is_absolute() else value)
        if found := re.fullmatch(r"include(?:if\.(.+))?\.path", key):
            name = self._add_file("")  # counted first, since a file may include itself
            self._settings.files[name] = self._config(folder / path)
            keys = [f"includeIf.{each}.path" for each in self._conditions(found[1] or "", folder)]
            return "".join(_lines(each, name) for each in (keys if found[1] else [key]))
        for pattern, effect in _LOST.items():
            if re.fullmatch(pattern, key) and value.lower() not in ("false", "no", "off", "0", ""):
                self._lose(effect)
        if (found := re.fullmatch(r"filter\.(.+)\.(clean|process)", key)) and value:
            # Git then fails on such a file, rather than commit it unencrypted or outside LFS.
            self._lose(f"Git will fail on files that need your filter `{found[1]}`.")
            return _lines(f"filter.{found[1]}.required", "true")
        return ""

    def _conditions(self, condition: str, folder: Path) -> list[str]:
        """A folder is also named by its real path, which is where a server finds a share."""
        kind, _, pattern = condition.partition(":")
        if not (kind.startswith("gitdir") and pattern.startswith(("~/", "./", "/"))):
            return [condition]
        start = {"~": self._home, ".": folder}.get(pattern[0])
        pattern = f"{start}{pattern[1:]}" if start else pattern
        literal = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
        real = os.path.realpath(literal or "/").rstrip("/") + pattern.removeprefix(literal)
        return [f"{kind}:{each}" for each in dict.fromkeys((pattern, real))]

    def _rules(self, path: Path) -> str:
        """A file of /proc has no size, and would tell of this process, which was forked as root."""
        if (size := path.stat().st_size if path.is_file() else 0) > _MAX_BYTES:
            raise Problem(f"{path} is larger than {_MAX_BYTES >> 20} MiB.")
        return self._add_file(os.fsdecode(path.read_bytes()) if size else "")

    def _add_file(self, text: str) -> str:
        if (count := len(self._settings.files)) >= _MAX_FILES:
            raise Problem(f"It includes itself, or more than {_MAX_FILES} files.")
        self._settings.files[name := f"{_NAME}.user-{count}"] = text
        return name

    def _lose(self, effect: str) -> None:
        if effect not in self._settings.lost:
            self._settings.lost.append(effect)


def _lines(key: str, value: str) -> str:
    """A value is quoted only if it must be, because older GitPython keeps the quotes."""

    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'

    path, _, name = key.rpartition(".")
    section, _, subsection = path.partition(".")
    header = f"{section} {quoted(subsection)}" if subsection else section
    value = quoted(value) if re.search(r'[#;"\\\n\t]|^\s|\s$|  ', value) else value
    return f"[{header}]\n\t{name} = {value}\n"
