"""What `claim.toml` may say. Each `description` completes the words "must be" in an error."""

from operator import attrgetter
from typing import Annotated, Any, Literal, get_args

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from ecl_sidecar.claim.launch import Network, ServerLimits
from ecl_sidecar.wire.mcp import SERVER_NAME
from ecl_sidecar.wire.numbers import FORM

MIB = 1 << 20

Grant = Literal["allow", "ask", "deny"]
Bound = Literal["inside", "one_of", "url_host", "mail_domain", "link_hosts", "range"]
Output = Literal["pass", "quarantine", "metadata_only", "strict_data"]
Method = Literal["resources/read", "prompts/get", "completion/complete"]
Scope = Literal["session", "exchange", "evidence", "budget"]
ServerName = Annotated[
    str,
    Meta(pattern=rf"^{SERVER_NAME}\Z", description="up to 64 letters, digits, `-` and `_`"),
]
Variable = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}\Z",
        description="a variable name such as GITHUB_TOKEN",
    ),
]
Word = Annotated[str, Meta(pattern=r"^[^\0]*\Z", description="text in quotes")]
Command = Annotated[
    tuple[Word, ...], Meta(description='a list of words such as ["/opt/bin/server", "--flag"]')
]
Folder = Annotated[
    str, Meta(pattern=r"^/[^\0]*\Z", description="an absolute path, with no `~` or variable")
]
ProjectsFolder = Annotated[
    str, Meta(pattern=r"^(/|~/|~(:r[ow])?\Z)[^\0]*\Z", description="a folder such as ~/src")
]
HomeFile = Annotated[
    str,
    Meta(
        pattern=r"^~(/(?!\.\.?(/|\Z))[^/\0]+){1,6}\Z", description="a path such as ~/.kube/config"
    ),
]
PythonVersion = Annotated[
    str, Meta(pattern=r"^3\.[0-9]{1,2}(\.[0-9]{1,2})?\Z", description='a version such as "3.13"')
]
Seconds = Annotated[int, Meta(ge=1, le=86_400, description="a whole number from 1 to 86400")]
Pause = Annotated[int, Meta(ge=0, le=3600, description="a whole number from 0 to 3600")]
Pointer = Annotated[
    str, Meta(pattern=r"^(/.*)?\Z", description="a JSON pointer such as /arguments/path")
]
Host = Annotated[
    str,
    Meta(
        pattern=r"^(\*\.)?[A-Za-z0-9.-]{1,253}(:[0-9]{1,5})?\Z",
        description="a host such as example.com, *.example.com or example.com:8443",
    ),
]
Recipient = Annotated[
    str,
    Meta(
        pattern=r"^(\*\.|[A-Za-z0-9_][A-Za-z0-9_.+'=-]*@)?[A-Za-z0-9.-]{1,253}\Z",
        description="a domain such as example.com or *.example.com, or one whole address",
    ),
]
Digits = Annotated[
    str, Meta(pattern=r"^-?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]{1,3})?\Z", description="a number")
]
"""Kept as its digits, because a signed lock holds no fractions."""
Count = Annotated[int, Meta(ge=1, le=10**9, description="a whole number, 1 or more")]
RegistryId = Annotated[
    str,
    Meta(
        pattern=r"^ecl\.[a-z0-9][a-z0-9._-]{0,240}\.v[1-9][0-9]{0,5}\Z",
        description="an ECL identifier such as ecl.risk.high.v1",
    ),
]
Uri = Annotated[str, Meta(max_length=512, description="a URI of up to 512 characters")]
Name = Annotated[str, Meta(min_length=1, max_length=128, description="a name in quotes")]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A TOML table that has no keys but those listed."""


class Number(Struct, frozen=True, forbid_unknown_fields=True, rename={"digits": FORM}):
    """A fraction or a large integer, in a form that the lock's signature covers exactly."""

    digits: str


Choice = Annotated[str | int | bool | Number, Meta(description="text, a number, true or false")]


class Limits(Table, frozen=True):
    message_bytes: Annotated[
        int, Meta(ge=4096, le=64 * MIB, description="a size from 4096 to 67108864")
    ] = 16 * MIB
    decision_bytes: Annotated[
        int, Meta(ge=8192, le=16 * MIB, description="a size from 8192 to 16777216")
    ] = 12 * MIB
    start_seconds: Seconds = 25
    call_seconds: Seconds = 600
    tool_list_seconds: Pause = 10
    remote_tool_list_seconds: Pause | None = None
    authorization_seconds: Seconds = 60
    release_guard_ms: Annotated[
        int, Meta(ge=1, le=60_000, description="a whole number from 1 to 60000")
    ] = 2000
    connections: Count = 128
    calls_in_flight: Count = 64
    calls_per_minute: Count | None = None
    calls_per_connection: Count | None = None
    refusals_per_minute: Count = 1200
    evidence_mib_per_hour: Count = 1024
    pending_approvals: Count = 32
    approval_wait_seconds: Pause = 45
    approval_seconds: Seconds = 900

    def remote_listing_seconds(self) -> int:
        """How long a remote listing is reused. A claim that reuses no listing means these too."""
        if self.remote_tool_list_seconds is None:
            return 300 if self.tool_list_seconds else 0
        return self.remote_tool_list_seconds


class ReadBack(Table, frozen=True, kw_only=True):
    """How a write is confirmed. Each pointer leads into `/arguments` or `/result` of the write."""

    tool: Name
    arguments: dict[Name, Pointer] = {}
    match: dict[Pointer, Pointer]
    """Places in the read's result, and what each must equal."""


class Range(Table, frozen=True):
    """Both ends are included."""

    min: Digits | None = None
    max: Digits | None = None


class Controls(Table, frozen=True):
    """The settings that a server can have as a whole, and each of its tools can override."""

    grant: Grant | None = None
    call_seconds: Seconds | None = None
    calls_per_minute: Count | None = None
    output: Output | None = None
    max_result_bytes: Count | None = None
    max_result_characters: Count | None = None
    redact_fields: tuple[Name, ...] = ()
    redact_patterns: tuple[Word, ...] = ()
    check_schema: bool | UnsetType = UNSET
    """False leaves the check of the input schema to the server, as far as no bound needs it."""


class Tool(Controls, frozen=True):
    """The controls of one tool. A bare grant, `name = "allow"`, is short for this table."""

    inside: dict[Name, Folder] = {}
    one_of: dict[Name, tuple[Choice, ...]] = {}
    safe_to_repeat: bool = False
    read_only: bool = False
    read_back: ReadBack | None = None
    output_schema: Word | None = None
    witness: Uri | None = None
    approver: Uri | None = None
    action_class: RegistryId = "ecl.action.ai-proposed-operation.v1"
    risk_class: RegistryId = "ecl.risk.high.v1"
    target_argument: Name | None = None
    target_uri: Uri | None = None
    # The members below are left out of a lock unless set, which keeps the digests of older locks.
    url_host: dict[Name, tuple[Host, ...]] | UnsetType = UNSET
    mail_domain: dict[Name, tuple[Recipient, ...]] | UnsetType = UNSET
    link_hosts: dict[Name, tuple[Host, ...]] | UnsetType = UNSET
    range: dict[Name, Range] | UnsetType = UNSET
    optional: tuple[Name, ...] | UnsetType = UNSET
    """The bounded arguments that may be left out or empty."""
    otherwise: Literal["deny", "ask"] | UnsetType = UNSET
    """What a call outside the bounds gets. Unset, it is denied."""

    def bounds(self) -> list[tuple[Bound, str, Any]]:
        """Each bound, with its argument and what it holds that to."""
        if not any(tables := _bound_tables(self)):
            return []
        named = zip(get_args(Bound), tables, strict=True)
        return [(bound, *entry) for bound, table in named if table for entry in table.items()]


_bound_tables = attrgetter(*get_args(Bound))


class Endpoint(Table, frozen=True):
    """How a service is reached over HTTPS (MG1-011)."""

    url: Uri | None = None
    ca_file: Folder | None = None
    plain_http_for_testing: bool = False


class Server(Controls, frozen=True):
    command: Command = ()
    npm: Word | None = None
    pypi: Word | None = None
    image: Word | UnsetType = UNSET
    volumes: dict[Folder, Folder] | UnsetType = UNSET
    """Places in the image, each with the shared folder that is seen there."""
    copy: bool | UnsetType = UNSET
    """Whether `command` runs from a locked copy of the code that the agent can change."""
    with_packages: Command | UnsetType = UNSET
    """More packages to install beside it."""
    python: PythonVersion | UnsetType = UNSET
    registry: Uri | UnsetType = UNSET
    """In place of the one that root's settings name."""
    extra_registries: tuple[Uri, ...] | UnsetType = UNSET
    """PyPI indexes that are asked first."""
    program: Name | None = None
    """Which of the package's programs to run, if it has several."""
    args: Command = ()
    """The arguments of the package's program."""
    url: Uri | None = None
    ca_file: Folder | None = None
    plain_http_for_testing: bool = False
    headers: dict[Name, Word] = {}
    proxy: Uri | None = None
    """An HTTP proxy for the server and its sign-in. Its password is a secret, as `${VAR}`."""
    pin_version: bool = True
    """Without it, a remote server's version may change unreviewed, which departs from MG1-008."""
    oauth: bool = False
    oauth_client_id: Uri | None = None
    """A client registered beforehand. Its secret, if it has one, is `OAUTH_CLIENT_SECRET`."""
    oauth_issuer: Uri | None = None
    """The authorization server to use, whichever the server names."""
    oauth_issuer_alias: Uri | None = None
    """Another issuer that the metadata of `oauth_issuer` may name."""
    oauth_assume_pkce: bool = False
    oauth_omit_resource: bool = False
    oauth_scopes: tuple[Uri, ...] = ()
    oauth_port: (
        Annotated[int, Meta(ge=1024, le=65535, description="a port from 1024 to 65535")] | None
    ) = None
    scopes: tuple[Scope, ...] = ()
    """Makes this the built-in server, with one tool for each scope."""
    env: dict[Variable, Word] = {}
    secrets: tuple[Variable, ...] = ()
    secret_files: dict[Variable, HomeFile] = {}
    """Those of `secrets` that are files in the server's home. The variable then holds the path."""
    share: tuple[Folder, ...] = ()
    projects: tuple[ProjectsFolder, ...] = ()
    """A connection gets the one folder beneath these in which its client was started."""
    cwd: Folder | None = None
    code: tuple[Folder, ...] = ()
    """More that the command must read, beyond the installation that it is found to be part of."""
    network: Network = "none"
    hosts: dict[Host, Count] = {}
    """With `network = "hosts"`: each host, and the connections a minute that it may get."""
    roots: tuple[Folder, ...] = ()
    sampling: bool = False
    limits: ServerLimits = ServerLimits()
    require_read_back: bool = False
    tools: dict[Name, Tool] = {}
    methods: dict[Method, Tool] = {}

    def controls(self, method: str, tool: str) -> Tool:
        """What holds for one tool, or one other method, with the server's own as the default."""
        own = self.tools.get(tool) if method == "tools/call" else self.methods.get(method)  # type: ignore[call-overload]
        own = own or Tool()
        return replace(
            own,
            grant=own.grant or self.grant or "ask",
            call_seconds=own.call_seconds or self.call_seconds,
            output=own.output or self.output or "pass",
            max_result_bytes=own.max_result_bytes or self.max_result_bytes,
            max_result_characters=own.max_result_characters or self.max_result_characters,
            redact_fields=self.redact_fields + own.redact_fields,
            redact_patterns=self.redact_patterns + own.redact_patterns,
            check_schema=self.check_schema if own.check_schema is UNSET else own.check_schema,
        )


class DecisionService(Endpoint, frozen=True, kw_only=True):
    """A remote decision point (DCMP2-HTTP-1). Its bearer token is the secret `TOKEN`."""

    principal: Uri
    timeout_seconds: Seconds = 5


class Obligation(Endpoint, frozen=True, kw_only=True):
    """A type of pre-release obligation that the gateway discharges (MG1-013)."""

    verifier: Literal["approval", "witness"]
    issuers: tuple[Uri, ...] = ()
    """Without `url`, approvals come from the operator and this may stay empty."""
    max_age_seconds: Seconds = 60
    timeout_seconds: Seconds = 5
    witnesses: tuple[Uri, ...] = ()
    """If any are listed, the source is asked about no other."""
    approvers: dict[Uri, Name] = {}
    """Without `url`: each approver that a decision may name, and the operator who it is."""


class Evidence(Table, frozen=True):
    keep_days: Count | None = None


class Telemetry(Endpoint, frozen=True):
    """Where a copy of the evidence goes as OpenTelemetry logs: a collector's `url`, or a `file`."""

    file: Folder | None = None
    headers: dict[Name, Word] = {}
    proxy: Uri | None = None
    declare: dict[Literal["ecl.action.target", "ecl.actor.id", "ecl.subject.id"], Name] = {}
    """The identifiers that may leave too, each with the class of data that it holds (OE1-005)."""


class ChangeControl(Table, frozen=True):
    second_operator: bool = False


class Claim(Table, frozen=True):
    format: Literal[1] = 1
    rules: Word | None = None
    """A file of Cedar policies, named from the claim's own folder."""
    limits: Limits = Limits()
    evidence: Evidence = Evidence()
    changes: ChangeControl | UnsetType = UNSET
    telemetry: Telemetry | UnsetType = UNSET
    decision: DecisionService | None = None
    obligations: dict[RegistryId, Obligation] = {}
    servers: dict[ServerName, Server] = {}
    disclosures: dict[Word, Word] = {}
    """The Negative Boundary Annex: each path that goes round the gateway, and why it may."""

    @property
    def needs_second_operator(self) -> bool:
        """Whether it takes two people to loosen a control (ECL1N-0166, ECL1N-0170)."""
        return bool(self.changes and self.changes.second_operator)
