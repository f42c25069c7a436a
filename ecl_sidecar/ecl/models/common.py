"""Strings and small objects that every format uses."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from ecl_sidecar.ecl.canonical import MAX_SAFE_INTEGER
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Invalid

ABSENT: Any = msgspec.UNSET
Shape = TypeVar("Shape")


class Text(str):
    """A whole string of the form, and at most the length, that a subclass gives."""

    form: ClassVar[re.Pattern[str]]
    most: ClassVar[int]

    def __init_subclass__(cls, form: str, most: int) -> None:
        cls.form, cls.most = re.compile(form, re.ASCII), most


def _text(kind: type[Text], value: object) -> Text:
    if type(value) is str and len(value) <= kind.most and kind.form.fullmatch(value):
        return kind(value)
    raise ValueError(f"Expected a string of the form {kind.__name__}")


# The objects of an exchange repeat most of their strings, so each is matched once.
_remembered_text: Callable[..., Text] = lru_cache(maxsize=1024)(_text)


def check(value: Any, shape: type[Shape], name: str) -> Shape:
    """Raises `Invalid` unless the value has the shape. `name` is what the finding calls it."""
    try:
        return msgspec.convert(value, shape, dec_hook=_remembered_text)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = re.sub(r"^unhashable type: '\w+'", "Expected a string", str(error))
        raise Invalid(SCHEMA_INVALID, f"The {name} is malformed: {problem[:300]!a}.") from None


class Closed(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    """An object with no members but those listed."""


def require(holds: object, problem: str) -> None:
    """For `__post_init__`, where msgspec adds the place to the message."""
    if not holds:
        raise ValueError(problem)


def distinct(*lists: Sequence[str]) -> None:
    for items in lists:
        if items and len(set(items)) < len(items):
            raise ValueError("A list repeats an item")


def size(least: int, most: int) -> Meta:
    return Meta(min_length=least, max_length=most)


def _ipv6() -> str:
    """Eight groups, or fewer around one `::`. An IPv4 address may stand for the last two."""
    group, octet = r"[\dA-Fa-f]{1,4}", r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
    run = rf"(?:{group}(?::{group})*)?"
    ipv4 = rf"{octet}(?:\.{octet}){{3}}"
    eight_or_more = r"(?::*\w+\b){8}|(?::*\w+\b){7}\."
    return (
        rf"(?:{group}:){{6}}(?:{group}:{group}|{ipv4})"
        rf"|(?!{eight_or_more}){run}::(?:{run}|(?:{group}:)*{ipv4})"
    )


_PLAIN = r"[^/?#\[\]]*"
_NAME = r"[^/?#\[\]@]"
_IP_LITERAL = rf"\[(?:(?:{_ipv6()})(?:%[^/?#\[\]@%]+)?|v[\dA-Fa-f]+\.{_NAME}+)\]"
_URI_TEXT = r"[\w.~:/?#\[\]@!$&'()*+,;=-]*"
_URI = (
    r"[A-Za-z][A-Za-z\d+.-]*:(?!(?://)?(?:[?#]|\Z))"
    rf"(?:(?!//{_PLAIN}[\[\]])|(?=//(?:{_PLAIN}@)?{_IP_LITERAL}(?::{_NAME}*)?(?:[/?#]|\Z)))"
    rf"{_URI_TEXT}(?:%[\dA-Fa-f]{{2}}{_URI_TEXT})*"
)
_LEAP_YEAR = r"\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00"
_MONTH_AND_DAY = (
    r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
TO_THE_SECOND = (
    rf"(?!0000)(?:\d{{4}}-(?:{_MONTH_AND_DAY})|(?:{_LEAP_YEAR})-02-29)"
    r"T(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d"
)
_VERSION = r"\.v[1-9]\d*"
_REGISTERED = rf"ecl\.[a-z\d][a-z\d._-]*{_VERSION}"
_EXTENSION_NAME = re.compile(
    rf"(?a){_REGISTERED}|(?!ecl\.)(?=.{{7}})[a-z\d-]+(?:\.[a-z\d-]+)+{_VERSION}"
)
_RESERVED_URI = re.compile(r"https?://externalcontrollayer\.ai(?:[/:?#]|\Z)")


class Uri(Text, form=_URI, most=512): ...


class Registered(Text, form=_REGISTERED, most=256): ...


class Token(Text, form="[!-~]+", most=256): ...


class Timestamp(Text, form=TO_THE_SECOND + r"(?:\.\d{1,9})?Z", most=30): ...


class MediaType(Text, form=r"[\w!#$&^.+-]+/[\w!#$&^.+-]+(?:;[ -~]+)?", most=255): ...


class Amount(Text, form=r"-?(?:0|[1-9]\d*)(?:\.\d+)?", most=128): ...


class Hexadecimal(Text, form="(?:[0-9a-f][0-9a-f]){16,}", most=256): ...


Count = Annotated[int, Meta(ge=0, le=MAX_SAFE_INTEGER)]
Guard = Annotated[int, Meta(ge=1, le=60_000)]
Label = Annotated[str, size(1, 256)]
ToolName = Annotated[str, size(1, 128)]
Outcome = Literal["admit", "challenge", "hold", "deny"]


def is_uri(text: object) -> bool:
    """Whether a value may stand where the standard asks for a URI (IE1-038, and 512 at most)."""
    return isinstance(text, str) and len(text) <= Uri.most and bool(Uri.form.fullmatch(text))


class Digest(Closed):
    algorithm: Registered
    value: Hexadecimal


class Resource(Closed, kw_only=True):
    uri: Uri
    media_type: MediaType = ABSENT
    version: Token = ABSENT
    digest: Digest = ABSENT


class PinnedResource(Resource, kw_only=True):
    digest: Digest


class Principal(Closed):
    id: Uri
    type: Registered
    trust_domain: Uri = ABSENT
    proof_reference: Resource = ABSENT


class Policy(Closed):
    id: Uri
    version: Token
    digest: Digest
    epoch: Count = ABSENT


class Extension(Closed):
    id: Annotated[str, size(1, 512)]
    version: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    critical: bool
    value: Any

    def __post_init__(self) -> None:
        if len(self.id) > 256 or not _EXTENSION_NAME.fullmatch(self.id):
            require(is_uri(self.id) and not _RESERVED_URI.match(self.id), "Not an extension id")


Extensions = Annotated[list[Extension], size(0, 64)]


class IntegrityPolicy(Closed):
    required: bool
    accepted_suites: Annotated[list[Registered], size(1, 16)]
    threshold: Annotated[int, Meta(ge=0, le=32)]
    trust_policy: Policy
    eligible_key_ids: Annotated[list[Uri], size(0, 128)] = ABSENT
    required_key_ids: Annotated[list[Uri], size(0, 32)] = ABSENT
    verification_time_policy: Registered = ABSENT
    revocation_policy: Registered = ABSENT

    def __post_init__(self) -> None:
        distinct(self.accepted_suites, self.eligible_key_ids, self.required_key_ids)


class Reason(Closed):
    code: Registered
    detail: Annotated[str, size(0, 2048)] = ABSENT
    retryable: bool = ABSENT


class Predecessor(Closed):
    id: Uri
    digest: Digest
    relation: Registered = ABSENT


class Workflow(Closed):
    workflow_id: Uri
    root_trace_id: Uri
    attempt: Count
    sequence: Count
    causal_predecessors: Annotated[list[Predecessor], size(0, 128)]
    parent_workflow_id: Uri = ABSENT
    idempotency_key: Token = ABSENT


class Payload(Closed):
    """What DCMP-2 messages and EBMP-2 records have in common."""

    schema_version: Literal["2.0"]
    workflow: Workflow
    extensions: Extensions
    integrity_policy: IntegrityPolicy
