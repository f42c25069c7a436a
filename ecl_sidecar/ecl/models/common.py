"""The base of every model, and the strings and small objects that every format uses."""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

import msgspec
from msgspec import UNSET, Meta, UnsetType

from ecl_sidecar.ecl.canonical import MAX_SAFE_INTEGER, Json, canonical, parse, verbatim
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Invalid
from ecl_sidecar.ecl.strict_json import MAX_DEPTH, MAX_VALUES
from ecl_sidecar.ecl.timestamps import instant

SHA256 = "ecl.digest.sha-256.v1"

T = TypeVar("T")
Maybe: TypeAlias = T | UnsetType

if TYPE_CHECKING:
    from typing import Annotated as Form
else:

    class Form(type):
        """`Form[str, name, pattern, longest]` is a plain `str` that `parse_as` checks.

        msgspec's own `pattern` would match each string anew. A custom type reaches `decode_text`,
        which remembers its matches, and the objects of an exchange repeat most of their strings.
        """

        __instancecheck__ = str.__instancecheck__

        def __class_getitem__(cls, given):
            _, name, pattern, longest = given
            return cls(name, (), {"pattern": re.compile(pattern, re.ASCII), "longest": longest})


def _has_form(form: Any, value: object) -> bool:
    return type(value) is str and len(value) <= form.longest and bool(form.pattern.fullmatch(value))


def _checked_text(form: type, value: object) -> object:
    if not _has_form(form, value):
        raise ValueError(f"Expected a string of the form {form.__name__}")
    return value


decode_text: Callable[[type, Any], Any] = lru_cache(maxsize=1024)(_checked_text)
"""The `dec_hook` for anything that holds a model."""


def parse_as(value: object, model: type[T], name: str) -> T:
    """A JSON value as a model. Raises `Invalid`, whose detail calls the value by `name`."""
    try:
        return msgspec.convert(value, model, dec_hook=decode_text)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = re.sub(r"^unhashable type: '\w+'", "Expected a string", str(error))
        problem = re.sub(r"`str` matching regex '.*'", "base64", problem)  # the only `pattern`
        raise Invalid(SCHEMA_INVALID, f"The {name} is malformed: {problem[:300]!a}.") from None


def to_json(model: object) -> Json:
    """A model as plain JSON values, for free-form content and for printing."""
    members: Json = parse(verbatim(model), MAX_DEPTH, MAX_VALUES)
    return members


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """An immutable JSON object that has no members but those listed."""


def require(holds: object, problem: str) -> None:
    """For `__post_init__`, where msgspec adds the place to the message."""
    if not holds:
        raise ValueError(problem)


def distinct(*lists: Maybe[Sequence[str]]) -> None:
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
_TO_THE_SECOND = (
    rf"(?!0000)(?:\d{{4}}-(?:{_MONTH_AND_DAY})|(?:{_LEAP_YEAR})-02-29)"
    r"T(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d"
)
_VERSION = r"\.v[1-9]\d*"
_REGISTERED = rf"ecl\.[a-z\d][a-z\d._-]*{_VERSION}"
_EXTENSION_NAME = rf"{_REGISTERED}|(?!ecl\.)(?=.{{7}})[a-z\d-]+(?:\.[a-z\d-]+)+{_VERSION}"
_RESERVED_URI = r"https?://externalcontrollayer\.ai(?:[/:?#]|\Z)"
_EXTENSION_ID = rf"(?!.{{257}})(?:{_EXTENSION_NAME})|(?!{_RESERVED_URI}){_URI}"

ExtensionId = Form[str, "ExtensionId", _EXTENSION_ID, 512]
Uri = Form[str, "Uri", _URI, 512]
Registered = Form[str, "Registered", _REGISTERED, 256]
Token = Form[str, "Token", "[!-~]+", 256]
Timestamp = Form[str, "Timestamp", _TO_THE_SECOND + r"(?:\.\d{1,9})?Z", 30]
MediaType = Form[str, "MediaType", r"[\w!#$&^.+-]+/[\w!#$&^.+-]+(?:;[ -~]+)?", 255]
Amount = Form[str, "Amount", r"-?(?:0|[1-9]\d*)(?:\.\d+)?", 128]
Digits = Form[str, "Digits", r"0|[1-9]\d*", 64]
KeyTime = Form[str, "KeyTime", _TO_THE_SECOND + r"(?:\.\d{3}|\.\d{6})?Z", 27]
Hexadecimal = Form[str, "Hexadecimal", "(?:[0-9a-f][0-9a-f]){16,}", 256]
Count = Annotated[int, Meta(ge=0, le=MAX_SAFE_INTEGER)]
Guard = Annotated[int, Meta(ge=1, le=60_000)]
Label = Annotated[str, size(1, 256)]
ToolName = Annotated[str, size(1, 128)]
Outcome = Literal["admit", "challenge", "hold", "deny"]


def is_uri(text: object) -> bool:
    """Whether a value may stand where the standard asks for a URI (IE1-038, and 512 at most)."""
    return _has_form(Uri, text)


class Digest(Model):
    algorithm: Registered
    value: Hexadecimal

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(SHA256, hashlib.sha256(data).hexdigest())

    @classmethod
    def of_json(cls, value: object) -> Self:
        """The digest of the RFC 8785 form of a JSON value or a model."""
        return cls.of(canonical(value))


class Resource(Model, kw_only=True):
    uri: Uri
    media_type: Maybe[MediaType] = UNSET
    version: Maybe[Token] = UNSET
    digest: Maybe[Digest] = UNSET


class PinnedResource(Resource, kw_only=True):
    digest: Digest = msgspec.field()


class Principal(Model):
    id: Uri
    type: Registered
    trust_domain: Maybe[Uri] = UNSET
    proof_reference: Maybe[Resource] = UNSET


class PolicyReference(Model):
    id: Uri
    version: Token
    digest: Digest
    epoch: Maybe[Count] = UNSET


class Extension(Model):
    id: ExtensionId
    version: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    critical: bool
    value: Any
    """Free-form. `ecl.extensions` gives the typed value of those that are known."""


Extensions = Annotated[list[Extension], size(0, 64)]


class IntegrityPolicy(Model):
    required: bool
    accepted_suites: Annotated[list[Registered], size(1, 16)]
    threshold: Annotated[int, Meta(ge=0, le=32)]
    trust_policy: PolicyReference
    eligible_key_ids: Maybe[Annotated[list[Uri], size(0, 128)]] = UNSET
    required_key_ids: Maybe[Annotated[list[Uri], size(0, 32)]] = UNSET
    verification_time_policy: Maybe[Registered] = UNSET
    revocation_policy: Maybe[Registered] = UNSET

    def __post_init__(self) -> None:
        distinct(self.accepted_suites, self.eligible_key_ids, self.required_key_ids)


class Reason(Model):
    code: Registered
    detail: Maybe[Annotated[str, size(0, 2048)]] = UNSET
    retryable: Maybe[bool] = UNSET


class Predecessor(Model):
    id: Uri
    digest: Digest
    relation: Maybe[Registered] = UNSET


class Workflow(Model):
    workflow_id: Uri
    root_trace_id: Uri
    attempt: Count
    sequence: Count
    causal_predecessors: Annotated[list[Predecessor], size(0, 128)]
    parent_workflow_id: Maybe[Uri] = UNSET
    idempotency_key: Maybe[Token] = UNSET


class Payload(Model):
    """Any object that is signed: a DCMP-2 message or an EBMP-2 record."""

    protocol: str
    schema_version: Literal["2.0"]
    workflow: Workflow
    extensions: Extensions
    integrity_policy: IntegrityPolicy

    def heading(self) -> tuple[str, str, Principal, str]:
        """The type, identifier, author and time, for which each protocol has its own names."""
        raise NotImplementedError

    @property
    def type_name(self) -> str:
        return self.heading()[0]

    @property
    def id(self) -> str:
        return self.heading()[1]

    @property
    def author(self) -> str:
        return self.heading()[2].id

    @property
    def time(self) -> int:
        return instant(self.heading()[3])
