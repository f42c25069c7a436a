"""The credential detector, shared by `add`, `wrap`, `verify-claim` and the masker.

It answers two questions. `is_credential` says whether a value belongs in the broker.
`maskable_parts` says which of its text cannot occur by chance, and so can safely be replaced
wherever it appears.
"""

import base64
import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import quote, quote_plus, unquote

# Names are matched as lower-case words, so API_KEY, apiKey and --api-key are all "api key".
_CREDENTIAL_NAME = re.compile(
    r"token(?!s|iz)|secret|passw|passphrase|passcode|cred(?!it)|cookie|bearer|webhook|signature"
    r"|auth(?!or(?!i))|keys?\b|\b(pass|pwd|pw|pat|pin|jwt|dsn|sig|otp|totp|session|license)\b"
    r"|\b(mnemonic|seed phrase|salt)\b"
)
_SETTING_NAME = re.compile(
    r"\b(level|mode|env|environment|stage|region|host|hostname|domain|port|tz|timezone|lang"
    r"|language|locale|user|username|email|name|model|format|encoding|transport|type|method"
    r"|version|timeout|ttl|limit|size|length|count|ms|seconds|provider|profile|toolset|tool|debug"
    r"|enabled?|accept|agent|scope|audience|issuer|branch|bucket|project|database|collection"
    r"|index|account|tenant|org|team|ref|workspace|channel|arn|s?id|uuid"
    r"|(project|space|sort|partition|primary|tag) key)s?$|^(lc|python\w*)\b"
)
_CREDENTIAL_ID_NAME = re.compile(r"\b(key|secret|session|token) id$")
_PASSWORD_NAME = re.compile(r"token|secret|pass|\b(pwd|pat)\b|(api|access|private) ?key")
_QUALIFIED_NAME = re.compile(r"(token|secret|password|api key) (?!.*(id|arn|name)s?$)")
"""Such as TOKEN_FOR_ORG, which is a credential if its value looks like one."""
_PATH_NAME = re.compile(r"(file|path|\bdir|directory|folder|\broot|\bcredentials)$")
_OBJECT_NAME = re.compile(
    r"\b(commit|sha|revision|checksum|digest|image|repo|repository|namespace|cluster|schema|table)$"
)
_URL_NAME = re.compile(r"(?<!webhook )\b(url|uri|endpoint)$")

_SWITCH = re.compile(r"(?i)|true|false|yes|no|on|off|none|[01]")
_PATH = re.compile(r"(~|\.\.?)?/.*|[.~]|[\w./-]+\.(json|pem|key|p8|p12|txt|db|ya?ml)")
_URL_ORIGIN = re.compile(r"^[a-z][\w+:.-]*://[^/?#]*")
_URL_PASSWORD = re.compile(
    r"://[^/\s:@]*:(?!\d+/)([^\s/]{1,512}|[^\s@]{1,512})@|https?://([^/\s@:]{16,})@"
)
_AUTHORIZATION = re.compile(
    r"""(?:\b(?i:bearer) +|(?i:\bbasic|^token) +(?![A-Z]?[a-z-]+(?!\S)))([^\s$"'\\,]{6,})"""
)
_ISSUED_TOKEN = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE|(?<![\w-])(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|[sr]k[-_]|sbp_"
    r"|ntn_|hf_|AKIA|AIza|eyJ)(?=[\w-]{0,40}[0-9A-Z]|[a-z]{16})[\w-]{10,}"
)
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]++)["'\\]*+ *+[=:] *+["'\\]*+(?=([^\s"'\\,;&}]{0,200}))"""
)
_PASSWORD_OPTIONS = ("-p", "-P", "-k", "-w")

_MIN_MASKED = 8
_WORD = r"(?![a-zA-Z]*(?i:[b-df-hj-np-tv-xz]{5}))(?:[^\W\d_][^\W\dA-Z_]*|[A-Z]+)"
_ORDINARY = re.compile(rf"(?=.{{,15}}$)(?:[\d.-]+|{_WORD}(?:[ ._-]{_WORD})?[._-]?\d{{,4}}!?)")
_PLACEHOLDER = re.compile(r"(?i)<[a-z _-]+>|your[_ -][a-z _-]+|my-?secret-?(password|pw)|(.)\2+")
_SETTING_VALUE = re.compile(
    r"[a-z][\w+.-]*://\S*|arn:\S*|--?[A-Za-z].*|[\[{].*[\]}]"  # a URL, options or JSON
    r"|[\w.+-]+@[\w-]+(\.[\w-]+)+|[\w.-]+:\d{1,5}|\d{4}-\d\d-\d\d[\dTZ :.+-]*"  # address, date
    r"|([a-z\d-]+\.)+([a-z]{2,3}|local|internal|cloud)|[\w.:*-]+((, ?|/)[\w.:*-]+)+"  # host, list
    r"|(.*[_.-])?(prod|production|staging|dev|development|test|eu|us)([_.-].*)?"  # a deployment
)
_SHORT_LABEL = re.compile(rf"(?=.{{,19}}$)(?:(?>{_WORD}|\d+)[ ._-]?)+")
_PASSPHRASE = re.compile(r"[a-z]+( [a-z]+){3,}")
_LOCAL_URL = re.compile(r"@(\w+|127\.0\.0\.1)(:\d+)?(/|$)")
_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&"}


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name[-200:]).strip().lower()


def is_setting_name(name: str) -> bool:
    """Whether the name's last word makes it a setting, as in AUTH_MODE and TENANT_ID."""
    words = _words(name)
    if _SETTING_NAME.search(words):
        return not _CREDENTIAL_ID_NAME.search(words)
    place = _PATH_NAME.search(words) or _URL_NAME.search(words) or _OBJECT_NAME.search(words)
    return bool(place) and not _CREDENTIAL_NAME.search(words)


def is_credential_name(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(_words(name))) and not is_setting_name(name)


def has_credential_syntax(text: str) -> bool:
    """Whether it holds a well-known kind of token, a URL's password or an Authorization value."""
    return any(each.search(text) for each in (_ISSUED_TOKEN, _URL_PASSWORD, _AUTHORIZATION))


def looks_random(text: str) -> bool:
    """Whether the text holds a generated value, or a credential in a well-known syntax."""
    for run in re.findall(r"[A-Za-z0-9]{14,}", text):
        changes = len(re.findall(r"[a-z][A-Z]|[A-Za-z][0-9]|[0-9][A-Za-z]", run))
        if changes >= min(5, len(run) // 4) + (not re.search("[0-9]", run)):
            return True
    return bool(_UUID.search(text)) or has_credential_syntax(text)


def _looks_like_password(value: str) -> bool:
    """Digits inside words, as in `c0rrect-h0rse`, or letters and digits around a rare symbol."""
    inner_digits = len(re.findall(r"[A-Za-z][0-9]+(?=[a-z])", value))
    symbol = re.search(r"[!#%&^]", value) and re.search(r"[A-Za-z][0-9]|[0-9][A-Za-z]", value)
    return bool(inner_digits >= 2 or symbol) and not re.search(r"[\s,]|://", value)


def is_named_credential(name: str, value: str) -> bool:
    """Whether its name says so. TOKEN_FILE=/a/b and USE_AUTH=true only refer to a credential."""
    words = _words(name)
    is_path = _PATH.fullmatch(value) and (_PATH_NAME.search(words) or not _may_be_key(value))
    is_url = _URL_NAME.search(words) and _URL_ORIGIN.match(value)
    return is_credential_name(name) and not (_SWITCH.fullmatch(value) or is_path or is_url)


def _may_be_key(path: str) -> bool:
    """A password or a base64 key can start with a slash too."""
    is_base64 = re.fullmatch(r"/[A-Za-z0-9+/]*=*", path) and looks_random(path)
    return bool(is_base64 or re.fullmatch("/[^/]*", path))


def _assigned_credentials(text: str, plain: Collection[str] = ()) -> list[str]:
    pairs = _ASSIGNMENT.findall(text)
    return [value for key, value in pairs if key not in plain and is_named_credential(key, value)]


def contains_credential(text: str, plain: Collection[str] = ()) -> bool:
    """For text with no name, such as a comment. `plain` holds names known to be settings."""
    return looks_random(text) or bool(_assigned_credentials(text, plain))


def is_credential(name: str, value: str) -> bool:
    """For an environment variable, a header, an option or a URL's parameter."""
    if is_named_credential(name, value) or has_credential_syntax(value):
        return True
    words, rest = _words(name), _URL_ORIGIN.sub("", value)
    if _assigned_credentials(rest) and not value.startswith("arn:"):
        return True
    if _SETTING_NAME.search(words) or _OBJECT_NAME.search(words):
        return bool(_QUALIFIED_NAME.search(words)) and looks_random(rest)
    return not _PATH.fullmatch(value) and (looks_random(rest) or _looks_like_password(value))


def is_certain_credential(name: str, value: str) -> bool:
    """Enough to refuse what an operator wrote as a setting. AUTH=azcli and PAGE=<hex> are not."""
    if is_named_credential(name, value):
        return bool(_PASSWORD_NAME.search(_words(name))) or not _is_ordinary(value)
    may_be_id = not re.search("[g-zG-Z]", max(re.findall(r"[^\W_]*", value), key=len))
    stated = has_credential_syntax(value) or bool(_assigned_credentials(value))
    return is_credential(name, value) and (stated or not may_be_id)


def credential_argument(words: Sequence[str], plain: Collection[str]) -> tuple[int, str] | None:
    """The position of a command's argument that may hold a credential, and its option or ""."""
    before = ""
    for position, word in enumerate(words):
        option = named[0] if (named := re.match(r"--?[\w-]{1,40}(?==)", word)) else before
        for part in word.split() if option not in plain else ():  # it may be a shell's command
            if before and before not in plain and not part.startswith("--"):
                port_or_path = part.isdigit() or _PATH.fullmatch(part)
                password = before in _PASSWORD_OPTIONS and not port_or_path
                if password or is_named_credential(before, part):
                    return position, before
            before = part if re.fullmatch(r"--?(?!no-)[\w-]{1,40}", part) else ""
        if option in plain:
            before = ""
        elif contains_credential(word, plain) and (
            not is_setting_name(option) or is_credential(option, word.removeprefix(f"{option}="))
        ):
            return position, option
    return None


def _is_ordinary(text: str) -> bool:
    """Whether it could occur by chance: a word or two, a number, or a README's placeholder."""
    return len(text) < _MIN_MASKED or any(p.fullmatch(text) for p in (_ORDINARY, _PLACEHOLDER))


def _is_setting(name: str, value: str) -> bool:
    """For a value in the broker, where an earlier `wrap` also put settings.

    An operator may store a passphrase under any name, so here a setting is what needs evidence.
    """
    if is_credential(name, value) or _PASSPHRASE.fullmatch(value):
        return False
    shapes = (_PATH, _SETTING_VALUE, _SHORT_LABEL)
    return is_setting_name(name) or any(each.fullmatch(value) for each in shapes)


def _inner_credentials(value: str) -> Iterator[str]:
    """What a program takes out of a value: a URL's password, a header's token, a key's lines."""
    for found in _URL_PASSWORD.finditer(value):
        yield from (found[1] or found[2], unquote(found[1] or found[2]))
    yield from _AUTHORIZATION.findall(value)
    yield from _assigned_credentials(value)
    if _URL_ORIGIN.match(value):
        yield from filter(looks_random, re.split(r"[/?&=#]", _URL_ORIGIN.sub("", value)))
    if len(lines := re.split(r"\n|\\n", value)) > 1:
        words = (word for line in map(str.strip, lines) for word in re.findall(r"^\S{16,}$", line))
        yield from (word for word in words if looks_random(word))
    with contextlib.suppress(ValueError):  # a Basic header holds user:password
        pair = base64.b64decode(value.removeprefix("Basic "), validate=True).decode()
        if re.fullmatch(r"[!-~]*:[!-~]+", pair):
            yield from (pair, ":".join(quote(each, safe="") for each in pair.split(":", 1)))
            yield pair.partition(":")[2]


def maskable_parts(name: str, value: str) -> list[str]:
    """The value and the credentials inside it, less all that could occur by chance.

    It is empty for a setting and for a weak password, either of which may be in the broker.
    """
    value = value.strip()
    if _is_setting(name, value) or _is_ordinary(value):
        return []
    inner = [each for each in _inner_credentials(value) if not _is_ordinary(each)]
    if not inner and _URL_PASSWORD.search(value) and _LOCAL_URL.search(value):
        return []  # postgres://postgres:postgres@localhost is in many a README
    return list(dict.fromkeys((value, *inner)))


def too_weak_to_mask(name: str) -> str:
    """What to tell the user, once, of a secret that has no maskable parts."""
    why = "it has a setting's name, so " * is_setting_name(name)
    return f"{name} is brokered, but too weak to mask: {why}its value could occur in ordinary text."


def _as_dotnet_writes(character: str) -> str:
    if character in "<>&'+`\"" or character > "~":
        return "\\u" + character.encode("utf-16-be").hex(" ", 2).upper().replace(" ", "\\u")
    return json.dumps(character)[1:-1]


def encoded_forms(text: str) -> list[str]:
    """The text and the encodings in which programs repeat it: JSON, URL, repr and base64."""
    forms = [text, quote(text, safe=""), quote(text), quote_plus(text), repr(text)[1:-1]]
    # JavaScript's encodeURIComponent, a form from JavaScript or Java, and JSON from .NET.
    forms += (quote(text, safe="!*'()"), quote_plus(text, safe="*").replace("~", "%7E"))
    forms.append("".join(map(_as_dotnet_writes, text)))
    for ascii_only in (True, False):
        escaped = json.dumps(text, ensure_ascii=ascii_only)[1:-1]
        forms += (escaped, json.dumps(escaped, ensure_ascii=ascii_only)[1:-1])
        forms += (escaped.replace("/", "\\/"), escaped.translate(_GO_ESCAPES))
    data = text.encode()
    for before in range(3):  # inside longer base64, such as a Basic header, at each alignment
        own = slice((before * 8 + 5) // 6, (before + len(data)) * 8 // 6)
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.append(encode(bytes(before) + data).decode()[own])
    return list(dict.fromkeys(forms))


def searchable_forms(name: str, value: str) -> list[str]:
    """Every text that gives away this secret and cannot occur by chance, longest first."""
    forms = {form for part in maskable_parts(name, value) for form in encoded_forms(part)}
    return sorted(forms, key=lambda form: (-len(form), form))
