"""The operator's settings for npm and PyPI, in the form that a sandboxed download needs.

They come from this process's environment, this account's files and the machine's. Under sudo that
leaves out the agent's own files, through which it could choose the code that gets the secrets.
"""

import configparser
import os
import pwd
import re
from pathlib import Path
from typing import NamedTuple

from ecl_sidecar.errors import Problem

_PROXIES = r"(?i:(https?|all|no)_proxy)"
_ANCHORS = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
_UV = (
    r"UV_(DEFAULT_INDEX|(EXTRA_)?INDEX(_\w+)?|FIND_LINKS|INSECURE_HOST|EXCLUDE_NEWER|HTTP_\w+"
    r"|NATIVE_TLS|SYSTEM_CERTS|TLS_CA_STORE)|SSL_CLIENT_CERT"
)
_UV_OF_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
USER_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_LOCAL_PATH = re.compile(r"""(?:^|[\s,="']|file://)(/[^/\s,"'][^\s,"']*)""")


class Settings(NamedTuple):
    """What a build step is given to reach a registry."""

    env: dict[str, str]
    files: dict[str, str]
    """By their name in the download's home."""
    options: tuple[str, ...] = ()

    def _texts(self) -> list[str]:
        return [*self.env.values(), *self.files.values()]

    def paths(self) -> set[str]:
        """The certificates and local indexes that the settings name."""
        named = (path for text in self._texts() for path in _LOCAL_PATH.findall(text))
        return {os.path.normpath(path) for path in named if os.path.exists(path)}

    def hold_credentials(self) -> bool:
        named = r"UV_INDEX_\w+_(USERNAME|PASSWORD)|SSL_CLIENT_CERT"
        return (
            ".netrc" in self.files
            or any(re.fullmatch(named, name) for name in self.env)
            or any("@" in v for k, v in self.env.items() if re.fullmatch(_PROXIES, k))
            or any(map(USER_IN_URL.search, self._texts()))
        )


def for_scripts() -> Settings:
    """Trust anchors, and proxies that take no password."""
    proxies = {k: v for k, v in _variables(_PROXIES).items() if "@" not in v}
    return Settings(_variables("|".join(_ANCHORS)) | proxies, {})


def for_npm() -> Settings:
    env = _variables("|".join((_PROXIES, *_ANCHORS, "(?i:npm_config_.+)")))
    named = {name.lower().removeprefix("npm_config_"): name for name in env}
    places = {key: env.pop(named[key]) for key in ("userconfig", "globalconfig") if key in named}
    for key in ("cache", "prefix"):
        env.pop(named.get(key, ""), None)
    own = places.get("userconfig") or _home() / ".npmrc"
    text = "\n".join(map(_text, (places.get("globalconfig") or "/etc/npmrc", own)))
    for name in re.findall(r"\$\{(\w+)\??\}", text):
        env |= _variables(name)
    return Settings(env, {".npmrc": text})


def for_npm_scripts(download: Settings) -> Settings | None:
    """None if root has turned install scripts off. From npm 12, none runs unless it is allowed."""
    chosen = _npm_values(download)
    if chosen.get("ignore-scripts") == "true":
        return None
    listed = chosen.get("allow-scripts")
    if listed:
        return Settings(for_scripts().env, {".npmrc": f"allow-scripts={listed}\n"})
    return Settings(for_scripts().env | {"npm_config_dangerously_allow_all_scripts": "true"}, {})


def for_npm_git(download: Settings) -> Settings:
    """A repository is built as it is downloaded, so this names the registries and no credential."""
    lines = ["allow-git=root"]
    for key, value in _npm_values(download).items():
        if re.fullmatch("(@.+:)?registry|cafile", key):
            lines.append(f"{key}={USER_IN_URL.sub('', value)}")
    scripts = for_npm_scripts(download) or for_scripts()
    return Settings(scripts.env, {".npmrc": "\n".join((*lines, *scripts.files.values()))})


def _npm_values(settings: Settings) -> dict[str, str]:
    pairs = re.findall(r"(?m)^ *([^\s=;#]+) *= *(.*?)\s*$", settings.files[".npmrc"])
    for name, value in settings.env.items():
        pairs.append((name.lower().removeprefix("npm_config_").replace("_", "-"), value))
    return dict(pairs)


def for_python(folder: Path) -> Settings:
    """For uv's download of an interpreter into that folder."""
    env = _variables(f"{_PROXIES}|UV_PYTHON_(INSTALL_MIRROR|DOWNLOADS(_JSON_URL)?)")
    env |= {"UV_SYSTEM_CERTS": "1", "UV_PYTHON_INSTALL_DIR": str(folder)}
    return Settings(for_scripts().env | env, {})


def for_images() -> Settings:
    """What `docker login` or `podman login` has stored for this account."""
    names = (".docker/config.json", ".config/containers/auth.json")
    files = {name: text for name in names if (text := _text(_home() / name)).strip()}
    return Settings(_variables("|".join((_PROXIES, *_ANCHORS))), files)


def for_pypi() -> Settings:
    """uv reads none of pip's settings, so they are translated. Its own come first."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or _home() / ".config")
    files = {
        ".config/uv/uv.toml": _text(os.environ.get("UV_CONFIG_FILE") or config / "uv/uv.toml"),
        ".netrc": _text(os.environ.get("NETRC") or _home() / ".netrc"),
    }
    env = {"UV_SYSTEM_CERTS": "1"}
    pip = _pip_settings(config)
    own = files[".config/uv/uv.toml"] + _text("/etc/uv/uv.toml")
    if "UV_DEFAULT_INDEX" in os.environ or re.search(r"(?m)^[^#\n]*index", own):
        pip = {key: value for key, value in pip.items() if "index" not in key}
    for key, value in pip.items():
        if key in _UV_OF_PIP and value.strip():
            env[_UV_OF_PIP[key]] = ("," if key == "find-links" else " ").join(value.split())
    if "UV_EXTRA_INDEX_URL" in env:  # as with pip, a version that one index lacks is in the next
        env["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    env |= _variables("|".join((_PROXIES, *_ANCHORS, _UV)))
    offline = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    files = {name: text for name, text in files.items() if text.strip()}
    return Settings(env, files, ("--no-index",) if offline else ())


def _pip_settings(config: Path) -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE", os.devnull)
    usual = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", _home() / ".pip/pip.conf")
    parser = configparser.RawConfigParser(strict=False)
    ignored = os.environ.get("PIP_CONFIG_FILE") == os.devnull
    for path in () if ignored else (*usual, config / "pip/pip.conf", chosen):
        try:
            parser.read_string(_text(path))
        except configparser.Error:  # its message would quote the line, and so perhaps a password
            raise Problem(f"{path} is not a pip configuration.", "Correct it.") from None
    sections = filter(parser.has_section, ("global", "install"))
    pairs = [pair for section in sections for pair in parser.items(section)]
    pairs += [(name.removeprefix("PIP_"), value) for name, value in _variables("PIP_.+").items()]
    return {name.lower().replace("_", "-"): value for name, value in pairs}


def _variables(pattern: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if re.fullmatch(pattern, name)}


def _home() -> Path:
    return Path(pwd.getpwuid(0).pw_dir) if "SUDO_USER" in os.environ else Path.home()


def _text(path: Path | str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise Problem(f"{path} is not UTF-8.", "Save it as UTF-8.") from None
