"""Where a URL, a mail address or the links in a text lead.

Only the plainest spellings yield a host, because parsers disagree about all the others. Whatever
else might be a destination is returned whole, in quotes, so that no list of hosts can cover it.
"""

import html
import re
import unicodedata
from collections.abc import Collection, Iterator
from urllib.parse import unquote

from ecl_sidecar.ecl.canonical import content, verbatim

_NAME = r"[a-z0-9-]++(?:\.[a-z0-9-]++)*+"
_HOST = re.compile(rf"({_NAME})(?::(?:80|443)|(:[1-9][0-9]{{0,4}}))?", re.I | re.A)
_URL = re.compile(r"((?ai:https?)://)?([^/?#]*+)([^\s\0-\x1f\x7f]*+)")
_SECOND_HOST = re.compile(r"\A[?#][^/@]*+@|[,;|](?:https?:)?//", re.I)
"""Older parsers end a host only at a slash, and a server may split a list of URLs."""
_ADDRESS = re.compile(rf" *(\w[\w.+'=-]*+)@({_NAME}) *", re.I | re.A)

_AUTHORITY = re.compile(r"(?:https?:[/\\]*+|[/\\]{2,}+)([^ \t\r\n/?#]*+)", re.I)
_CLOSER = re.compile(r"""[\s<>"'`)\]|]""")
_DELIMITED = re.compile(r"""=(?=\s*+(?:"([^"]*+)|'([^']*+)))|[(:](?=\s*+<([^<>]*+))""")
"""An attribute's value in HTML, or a link's target in Markdown's angle brackets."""
_IGNORED_IN_URL = dict.fromkeys(range(0x21))
_CSS_ESCAPE = re.compile(r"\\0{0,4}([0-7][0-9a-f])\s?", re.I)
_LABEL = r"[^\s\0-,./:-@\[-^`{-\x7f«»\u2013-\u2026]"
"""Outside ASCII, anything but a space, a dash or a quotation mark may be part of a name."""
_DOTTED = re.compile(rf"(?<!{_LABEL}){_LABEL}++(?:\.{_LABEL}++)++(?::[0-9]++)?")
_PLAIN_PATH, _MAIL_DOMAIN = re.compile(r"/[\w/.~+-]*+", re.A), re.compile(rf"@({_NAME})", re.I)
_IPV4 = re.compile(r"[0-9]++(?:\.[0-9]++){3}")
_OTHER_DOT = re.compile(r"\\\.|(?<=[A-Za-z0-9])。(?=[A-Za-z])")
_FILE_TYPE = re.compile(
    r"txt|pdf|docx?|xlsx?|pptx?|csv|jsonl?|ya?ml|toml|xml|html?|css|[jt]sx?|png|jpe?g|gif|svg|log"
)
"""None of these is a top-level domain, as `md`, `py` and `zip` are."""


def quoted(value: object) -> str:
    """As JSON, the same only for equal values. RFC 8785 alone would round a long number."""
    held = content(value)
    return (held.canonical if held.exact else verbatim(value)).decode()


def spelt_out(value: str) -> str:
    """An `Unlisted.value` for a person, in ASCII so that a look-alike shows."""
    return value.encode("ascii", "backslashreplace").decode() or "(left out)"


def is_listed(host: str, entries: Collection[str]) -> bool:
    """`*.example.com` covers the names below it, and not `example.com` itself."""
    return bool(_HOST.fullmatch(host)) and any(
        host.endswith(f".{_host(entry[2:])}") if entry[0] == "*" else host == _host(entry)
        for entry in entries
    )


def is_listed_address(address: str, entries: Collection[str]) -> bool:
    """An entry is a domain, or one whole address."""
    found = _ADDRESS.fullmatch(address)
    whole = (each for entry in entries if "@" in entry for each in addresses(entry))
    return found is not None and (is_listed(found[2], entries) or address in whole)


def _host(authority: str) -> str:
    """In lower case, and with its port unless that is 80 or 443."""
    found = _HOST.fullmatch(authority)
    return found[1].lower() + (found[2] or "") if found else quoted(authority)


def url_host(url: str) -> str:
    found = _URL.fullmatch(url)
    if not (found and _HOST.fullmatch(found[2])) or _SECOND_HOST.search(found[3]):
        return quoted(url)
    # Without its scheme, a server might take it for the path of a file, or for another scheme.
    if not found[1] and (":" in url or ".." in url or "." not in found[2]):
        return quoted(url)
    return _host(found[2])


def addresses(text: str) -> list[str]:
    """Those of a list with commas or semicolons. Only the domain's letter case is ignored."""
    found = [_ADDRESS.fullmatch(each) for each in re.split("[,;]", text)]
    plain = [f"{each[1]}@{each[2].lower()}" for each in found if each]
    return plain if len(plain) == len(found) else [quoted(text)]


def link_hosts(text: str) -> Iterator[str]:
    """Whatever a mail or chat program might make a link of, before or after it decodes the text."""
    for reading in dict.fromkeys([text, _decoded(text)]):
        yield from _explicit_links(reading)
        yield from _bare_links(reading)
    # A browser drops tabs and line breaks from a link, and takes a space for part of a user name.
    for value in map("".join, _DELIMITED.findall(text)):
        if found := _AUTHORITY.match(_unescaped(value).translate(_IGNORED_IN_URL)):
            yield from _explicit_links(found[0])
    for word in re.split(r"[ \t\r\n]", text) if "&" in text else ():
        if "&" in word:
            yield from _explicit_links(_unescaped(word).translate(_IGNORED_IN_URL))


def _unescaped(text: str) -> str:
    return html.unescape(re.sub(r"(?<=&#)0*([0-9]{1,8})[0-9]*", r"\1", text))


def _decoded(text: str) -> str:
    """Without the escapes of HTML, CSS and URLs, and with the plain form of each character."""
    text = _unescaped(text)
    if "style" in text.lower():
        text = _CSS_ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    text = unquote(text)
    plain = {
        ord(char): "" if unicodedata.category(char) == "Cf" else unicodedata.normalize("NFKC", char)
        for char in set(text)
    }
    return _OTHER_DOT.sub(".", text.translate(plain))


def _explicit_links(text: str) -> Iterator[str]:
    for found in _AUTHORITY.finditer(text):
        authority, *rest = _CLOSER.split(found[1], maxsplit=1)
        if rest and (not authority or re.search("[@:]", rest[0])):
            yield quoted(found[1])
        elif authority := authority.rstrip(".,;:!*_”\u2019»"):
            yield _host(authority)


def _bare_links(text: str) -> Iterator[str]:
    at = 0
    while found := _DOTTED.search(text, at):
        name, at = found[0].strip("_"), found.end()
        domain = _MAIL_DOMAIN.match(text, at)  # then the name is a mail address's first part
        if _is_domain(name) and not (domain and _is_domain(domain[1])):
            yield _host(name)
            if path := _PLAIN_PATH.match(text, at):  # a file's name in it is no second link
                at = path.end()


def _is_domain(name: str) -> bool:
    return bool(_IPV4.match(name)) or any(
        not (_FILE_TYPE.fullmatch(label) or re.match(r"[0-9]|[\0-\x7f]?\Z", label))
        for label in name.lower().partition(":")[0].split(".")[1:]
    )
