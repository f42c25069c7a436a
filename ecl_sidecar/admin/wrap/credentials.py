"""Telling a credential from a setting. In doubt, a value is a credential."""

import re
from collections.abc import Collection, Sequence

from ecl_sidecar.keystore.secrets import MIN_LENGTH

_SECRET_NAME = re.compile(
    r"token(?!s|iz)|secret|passw|passphrase|cred|cookie|bearer|webhook|signature|private"
    r"|auth(?!or(?!i))|keys?\b|\b(pass|pwd|pw|pat|pin|jwt|dsn|sig|otp|session|license)\b"
)
_PLACE_NAME = re.compile(r"\b(file|path|dir|directory|folder|root|credentials)$")
_SETTING_NAME = re.compile(
    r"\b(level|mode|env|environment|region|host|hostname|port|tz|timezone|lang|language|locale"
    r"|user|username|email|name|model|format|encoding|transport|type|version|timeout|provider"
    r"|profile|toolsets?|tools|debug|accept|agent|url|uri|endpoint)$|^(lc|python\w*)\b"
)
_SWITCH = re.compile(r"(?i)|true|false|yes|no|on|off|none|[01]")
_PATH = re.compile(r"(~|\.\.?)?/.*|[.~]")
_BARE_URL = re.compile(r"[a-z][a-z0-9+.-]*://[^\s@?#;=]*")
_CREDENTIAL = re.compile(
    r"://[^/\s:@]*:[^\s@]{1,512}@|https?://[^/\s@]+@|-----BEGIN|(?i:\b(bearer|basic) +[^\s$]{6})"
    r"|\b(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|[sr]k[-_]|sbp_|ntn_|hf_|AKIA|AIza|eyJ)[\w-]{10}"
    r"|(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]++)["'\\]*+ *+[=:] *+["'\\]*+(?=([^\s"',;&}]{0,200}))"""
)
_SHORT_OPTIONS = ("-p", "-P", "-k", "-w")


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_words(name)))


def is_setting_name(name: str) -> bool:
    words = _words(name)
    return bool(_SETTING_NAME.search(words) or _PLACE_NAME.search(words)) and not is_secret_name(
        name
    )


def looks_random(text: str) -> bool:
    for run in re.findall(r"[A-Za-z0-9]{14,}", text):
        changes = len(re.findall(r"[a-z][A-Z]|[A-Za-z][0-9]|[0-9][A-Za-z]", run))
        if changes >= min(5, len(run) // 4) + (not re.search("[0-9]", run)):
            return True
    return bool(_CREDENTIAL.search(text))


def _named_secret(name: str, value: str) -> bool:
    """TOKEN_FILE=/a/b and AUTH_MODE=oauth only speak of a secret."""
    words = _words(name)
    if _SWITCH.fullmatch(value) or (_PLACE_NAME.search(words) and _PATH.fullmatch(value)):
        return False
    return is_secret_name(name) and not re.search(r"\b(mode|type|method|provider|host)$", words)


def holds_secret(text: str, plain: Collection[str] = ()) -> bool:
    pairs = _ASSIGNMENT.findall(text)
    return looks_random(text) or any(_named_secret(*each) for each in pairs if each[0] not in plain)


def is_plainly_secret(name: str, value: str) -> bool:
    return _named_secret(name, value) or holds_secret(value)


def is_secret(name: str, value: str) -> bool:
    """For a variable, a header or a parameter of a URL."""
    if is_plainly_secret(name, value):
        return True
    evident = len(value) < MIN_LENGTH or _PATH.fullmatch(value) or _BARE_URL.fullmatch(value)
    return not (evident or _SETTING_NAME.search(_words(name)) or _PLACE_NAME.search(_words(name)))


def secret_argument(words: Sequence[str], plain: Collection[str]) -> tuple[int, str] | None:
    """The position of an argument that may hold a secret, and its option if it has one."""
    before = ""
    for position, word in enumerate(words):
        option = named[0] if (named := re.match(r"--?[\w-]{1,40}(?==)", word)) else before
        for part in word.split() if option not in plain else ():  # it may be a shell's command
            if before and before not in plain and not part.startswith("--"):
                unclear = before in _SHORT_OPTIONS and not (part.isdigit() or _PATH.fullmatch(part))
                if unclear or _named_secret(before, part):
                    return position, before
            before = part if re.fullmatch(r"--?(?!no-)[\w-]{1,40}", part) else ""
        if option in plain:
            before = ""
        elif holds_secret(word, plain):
            return position, option
    return None
