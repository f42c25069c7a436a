"""The operator's API: every request that a command can make of the launcher, and its reply.

On the wire a request is `{"do": TAG, "arguments": [MEMBERS], "by": PERSON}`, one to a line. Tags
and the order of members stay the same across releases, so that an upgrade can ask the launcher that
is still running.
"""

from typing import Any, Generic, Literal, TypeVar, get_args

from msgspec import Raw, Struct

from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.queries import Damage, Ends, Filter, Stored
from ecl_sidecar.evidence.recovery import DamagedJournal, SettledJournal
from ecl_sidecar.evidence.state import (
    Halt,
    QuarantinedResult,
    RememberedAnswer,
    TimedApproval,
    UnknownOutcome,
)
from ecl_sidecar.evidence.summary import LogRow

Reply = TypeVar("Reply")


class RequestLine(Struct):
    do: str
    arguments: list[Any]
    by: str
    """Believed only from root, for whom it is the person behind `sudo`."""


class ReplyLine(Struct, omit_defaults=True):
    """A value, or else the cause and fix of a `Problem`."""

    value: Raw = Raw(b"null")
    cause: str = ""
    fix: str = ""


def other_release() -> Problem:
    return Problem("The running gateway is of another release.", "Restart it.")


class ServerStatus(Struct):
    name: str
    account: str | None
    grants: list[str | None]
    connections: int
    problem: str | None
    limits: dict[str, int] = {}
    """Those in force, by their keys in the claim."""
    limit_reached: str | None = None
    limit_reached_at: str | None = None


class Status(Struct):
    serving: bool
    lock_version: int
    lock_problem: str | None
    halted: Halt | None
    servers: list[ServerStatus]
    pending: int
    standing: list[TimedApproval]
    unknown: list[UnknownOutcome]
    quarantined: list[QuarantinedResult]
    damaged: list[DamagedJournal]
    recovered: list[SettledJournal]
    archive_problem: str | None
    free_bytes: int
    disk_bytes: int
    control_groups: bool = False
    """Whether the kernel enforces the servers' memory limits."""
    archive_loss: str | None = None
    """Why the chain cannot go on until the archive is put back or a new chain is started."""
    met_damage: bool = False
    """Whether a reading has met damage. `CheckArchive` says how much is lost."""
    unarchived: list[str] | None = None
    """While the archive cannot be written, the ids that wait for it."""
    checkpoint_problem: str | None = None
    telemetry_problem: str | None = None
    telemetry_lost: str | None = None
    requested_changes: list[LogRow] = []
    """Those that wait for a second operator."""


class PendingView(Struct):
    """A waiting call. `text` is what a terminal shows, and what the signed answer binds."""

    id: str
    server: str
    tool: str
    grant: str | None
    why: str
    params: Raw
    expires_at: str
    text: str
    shown_at: int
    can_remember: bool = False


class Stderr(Struct):
    """The last lines that one process of a server wrote, masked."""

    started_at: str
    ended_at: str | None
    text: str


class OperatorRequest(Struct, Generic[Reply], array_like=True, forbid_unknown_fields=True):
    """A request, whose type parameter is the type of its reply."""

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]


class GetStatus(OperatorRequest[Status], tag="status"):
    """Also takes up a new lock or trust policy, and archives whatever has finished."""


class ListLog(OperatorRequest[list[LogRow]], tag="log"):
    wanted: Filter


class FindEntry(OperatorRequest[Stored], tag="find"):
    prefix: str


class ReadStderr(OperatorRequest[list[Stderr]], tag="stderr"):
    server: str
    lines: int
    """Of each process. Zero for all that are held."""
    during: tuple[int, int] | None = None
    """Only the processes that ran between these instants, and what they had written by the end."""


class GetEnds(OperatorRequest[Ends], tag="ends"):
    """Begins a reading of the chain, which `GetPage` continues."""


class GetPage(OperatorRequest[list[Stored]], tag="page"):
    after: int


class CheckArchive(OperatorRequest[Damage], tag="check"):
    """Reads the whole archive, unless that was done within the hour."""


class StartNewChain(OperatorRequest[str | None], tag="new_chain"):
    """Gives up a lost or damaged archive, and replies with the folder that keeps what is left."""


class ListPendingIds(OperatorRequest[list[str]], tag="waiting"):
    """Cheap enough to poll, whereas laying out a long call takes seconds."""


class ShowPending(OperatorRequest[list[PendingView]], tag="pending"):
    ids: list[str]
    """Empty for all of them."""


class AnswerPending(OperatorRequest[None], tag="answer"):
    prefix: str
    operation: Literal["approve", "reject"]
    shown_digest: str
    shown_at: int


class ApproveAndRemember(OperatorRequest[list[RememberedAnswer]], tag="remember"):
    """Approves a call, and for a time the values that made it ask."""

    prefix: str
    shown_digest: str
    shown_at: int
    seconds: int


class ListRemembered(OperatorRequest[list[RememberedAnswer]], tag="remembered"):
    """Those that are in force."""


class ForgetAnswers(OperatorRequest[int], tag="forget"):
    """Replies with how many were forgotten."""

    prefixes: list[str] | None
    """None for all of them."""


class ApproveServerFor(OperatorRequest[str], tag="stand_server"):
    """As `ApproveFor`, for each tool of the server that can ask."""

    server: str
    seconds: int


class ApproveFor(OperatorRequest[str], tag="stand"):
    """Gives a tool a timed approval, and replies with its end. Zero seconds ends one now."""

    server: str
    tool: str
    seconds: int


class ConfirmChange(OperatorRequest[int], tag="confirm"):
    """Fails if the change needs a second operator, and no other has asked for the same one."""

    control: str
    what: str
    """It completes the words "asks to"."""
    content: Any
    """What must be the same in both requests."""
    seconds: int = 0
    """For an approval that is given ahead of time: how long it lasts."""


class HaltCalls(OperatorRequest[None], tag="halt"):
    reason: str


class ResumeCalls(OperatorRequest[None], tag="resume"):
    """Lifts the halt."""


class AcknowledgeUnknown(OperatorRequest[None], tag="acknowledge"):
    prefix: str


class EndQuarantine(OperatorRequest[str], tag="let_out"):
    """Releases a result to the agent, or dismisses it. Replies with its full id."""

    prefix: str
    release: bool
