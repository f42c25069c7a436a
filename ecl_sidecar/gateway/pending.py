"""Calls that wait for the operator, and the signed answers to them.

They live in memory, so a restart forgets them: the call is then asked for again.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import anyio

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.model import MIB
from ecl_sidecar.decision.verdict import POLICY, Unlisted
from ecl_sidecar.ecl.builders import event_record, workflow_after
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.extensions import APPROVAL_RECORD
from ecl_sidecar.ecl.models.common import Digest, PinnedResource, Principal, Reason, Resource
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import Event, Execution, Intervention
from ecl_sidecar.ecl.models.extensions import ApprovalRecord
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.queries import only_match
from ecl_sidecar.evidence.state import TimedApproval

_MOST_WEIGHT = 32 * MIB


def reviewed_as(server: LockedServer, mapped: Mapped) -> str:
    """What an approval rests on: the tool, and the command or URL that it leads to."""
    return Digest.of_json([mapped.mapping, server.launch.fingerprint()]).value


def is_in_force(approval: TimedApproval, server: LockedServer, mapped: Mapped, now: int) -> bool:
    """A timed approval is of the tool and the server as they were reviewed then."""
    return approval.reviewed_as == reviewed_as(server, mapped) and now < instant(approval.until)


class Question(NamedTuple):
    """What the operator is shown of a call."""

    server: str
    method: str
    tool: str
    grant: str | None
    params: Json
    why: str
    facts: tuple[str, ...] = ()
    """The target, and the verifiable inputs that the decision rested on (ECL1N-0174)."""
    unlisted: tuple[Unlisted, ...] = ()

    def why_not_remember(self) -> str:
        if not self.unlisted:
            return "no bound of this gateway made it ask"
        if self.grant != "allow":
            return f"the tool's grant is `{self.grant}`, so it would ask all the same"
        return next((each.obstacle for each in self.unlisted if each.obstacle), "")


@dataclass(eq=False)
class Pending:
    """A call that waits for the operator, or whose answer waits for the call to be made again."""

    id: str
    fingerprint: str
    question: Question
    request: Signed[DecisionRequest]
    response: Signed[DecisionResponse]
    deadline: int
    weight: int = 0
    terminal: Signed[Event[Execution]] | None = None
    reviewed_as: str = ""
    answer: Signed[Event[Intervention]] | None = None
    approver: tuple[str, str] | None = None
    """For an obligation: the approver that it names, and the one operator who is that person."""
    answering: bool = False
    waiters: int = 0
    announced: bool = False
    """The agent was told that it is pending, so it outlives the calls that wait for it."""
    ended: anyio.Event = field(default_factory=anyio.Event)
    """It was answered or withdrawn."""

    @property
    def approved(self) -> bool:
        return self.answer is not None and self.answer.payload.event.operation == "approve"


class Approvals:
    """The pending calls, at most one for each fingerprint."""

    def __init__(self) -> None:
        self._by_fingerprint: dict[str, Pending] = {}

    def current(self, now: int) -> list[Pending]:
        """Those that have not expired, answered or not."""
        for pending in list(self._by_fingerprint.values()):
            if now >= pending.deadline:
                self.withdraw(pending)
        return list(self._by_fingerprint.values())

    def waiting(self, now: int) -> list[Pending]:
        return [each for each in self.current(now) if not each.answer and not each.answering]

    def of_call(self, fingerprint: str, now: int) -> Pending | None:
        pending = self._by_fingerprint.get(fingerprint)
        return pending if pending and now < pending.deadline else None

    def has_room(self, server: str, weight: int, most: int, now: int) -> bool:
        """Each server has room of its own, which the operator can always free by answering."""
        own = (each for each in self.current(now) if each.question.server == server)
        others = [each.weight for each in own if not each.answer]
        return not others or (len(others) < most and sum(others) + weight <= _MOST_WEIGHT)

    def add(self, pending: Pending) -> None:
        if expired := self._by_fingerprint.get(pending.fingerprint):
            self.withdraw(expired)
        self._by_fingerprint[pending.fingerprint] = pending

    def withdraw(self, pending: Pending) -> bool:
        """False if it had gone already. An answer serves only the call that withdraws it."""
        if self._by_fingerprint.get(pending.fingerprint) is not pending:
            return False
        del self._by_fingerprint[pending.fingerprint]
        pending.ended.set()
        return True

    def withdraw_all(self) -> None:
        for pending in list(self._by_fingerprint.values()):
            self.withdraw(pending)

    def find(self, prefix: str, now: int) -> Pending:
        waiting = {each.id: each for each in self.waiting(now)}
        fix = "`ecl-sidecar pending` lists those that still wait."
        return waiting[only_match(waiting, prefix, "waiting request", fix)]

    def settle(self, pending: Pending, answer: Signed[Event[Intervention]]) -> None:
        if pending.ended.is_set():
            raise Problem("The call no longer waits, so the answer has no effect.")
        pending.answer = answer
        pending.deadline = instant(answer.payload.event.expires_at)
        pending.ended.set()


def signed_answer(
    signer: Signer,
    pending: Pending,
    operation: Literal["approve", "reject"],
    *,
    operator: str,
    authority: Resource,
    shown: str,
    shown_at: int,
    at: int,
    expires_at: int,
) -> Signed[Event[Intervention]]:
    """The human intervention event, bound to the request and to the text shown (EBMP2-016, 017)."""
    identifier = f"{pending.request.id}:{operation}"
    if pending.approver:
        approver, entitled = pending.approver
        if operation == "approve" and operator != entitled:
            raise Problem(f"Only {entitled.rpartition(':')[2]} can approve this call.", "Ask them.")
        identifier += f":{pending.id}"
        operator = approver if operator == entitled else operator
    event = Intervention(
        intervention_id=f"{identifier}:intervention",
        actor=Principal(id=operator, type="ecl.principal.human.v1"),
        operation=operation,
        target_id=pending.request.id,
        authority=authority,
        issued_at=timestamp(at),
        expires_at=timestamp(expires_at),
        reason=Reason(code=POLICY),
    )
    record = ApprovalRecord(
        presented=PinnedResource(uri=f"{identifier}:presented", digest=Digest.of(shown.encode())),
        presented_at=timestamp(min(shown_at, at)),
        minimum_review_seconds=0,
    )
    workflow = workflow_after(pending.request, pending.response)
    extensions = [APPROVAL_RECORD.entry(record)]
    return event_record(signer, identifier, workflow, "human_intervention", event, at, extensions)
