"""Calls that wait for the operator, and the signed answers to them.

They live in memory, so a restart forgets them: the call is then asked for again.
"""

from dataclasses import dataclass, field
from typing import Literal

import anyio
from msgspec import to_builtins

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.model import MIB
from ecl_sidecar.decision.verdict import POLICY
from ecl_sidecar.ecl.canonical import Json, digest, digest_of
from ecl_sidecar.ecl.events import event_record
from ecl_sidecar.ecl.messages import extension, workflow_after
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.strict_json import count_values
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

Operation = Literal["approve", "reject"]

_MOST_WEIGHT, _VALUE_BYTES = 32 * MIB, 32


def weight_of(call: bytes) -> int:
    """Many small values take far more memory than their text."""
    return len(call) + _VALUE_BYTES * count_values(call)


def reviewed_as(server: LockedServer, mapped: Mapped) -> str:
    """What an approval rests on: the tool, and the command or URL that it leads to."""
    value: str = digest_of([to_builtins(mapped.mapping), server.launch.fingerprint()])["value"]
    return value


@dataclass(eq=False)
class Pending:
    """`about` is what the operator is shown: `server`, `method`, `mapping`, `params`, `why`."""

    id: str
    fingerprint: str
    about: Json
    request: Signed
    response: Signed
    terminal: Signed | None
    deadline: int
    weight: int = 0
    reviewed_as: str = ""
    answer: Signed | None = None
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
        return self.answer is not None and self.answer.payload["event"]["operation"] == "approve"


class Approvals:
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

    def has_room(self, weight: int, most: int, now: int) -> bool:
        """Only unanswered ones count, so that the operator can always make room."""
        others = [each.weight for each in self.current(now) if not each.answer]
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
        found = [each for each in self.waiting(now) if prefix and each.id.startswith(prefix)]
        if len(found) != 1:
            raise Problem(
                f"{'More than one' if found else 'No'} waiting request has the id {brief(prefix)}.",
                "`ecl-sidecar pending` lists those that still wait.",
            )
        return found[0]

    def settle(self, pending: Pending, answer: Signed) -> None:
        if pending.ended.is_set():
            raise Problem("The call no longer waits, so the answer has no effect.")
        pending.answer = answer
        pending.deadline = instant(answer.payload["event"]["expires_at"])
        pending.ended.set()


def signed_answer(
    signer: Signer,
    pending: Pending,
    operation: Operation,
    *,
    operator: str,
    authority: Json,
    shown: str,
    shown_at: int,
    at: int,
    expires_at: int,
) -> Signed:
    """The human intervention event, bound to the request and to the text shown (EBMP2-016, 017)."""
    identifier = f"{pending.request.id}:{operation}"
    if pending.approver:
        approver, entitled = pending.approver
        if operation == "approve" and operator != entitled:
            raise Problem(f"Only {entitled.rpartition(':')[2]} can approve this call.", "Ask them.")
        identifier += f":{pending.id}"
        operator = approver if operator == entitled else operator
    event = {
        "kind": "intervention",
        "intervention_id": f"{identifier}:intervention",
        "actor": {"id": operator, "type": "ecl.principal.human.v1"},
        "operation": operation,
        "target_id": pending.request.id,
        "authority": authority,
        "issued_at": timestamp(at),
        "expires_at": timestamp(expires_at),
        "reason": {"code": POLICY},
    }
    record = {
        "presented": {"uri": f"{identifier}:presented", "digest": digest(shown.encode())},
        "presented_at": timestamp(min(shown_at, at)),
        "minimum_review_seconds": 0,
    }
    workflow = workflow_after(pending.request, pending.response)
    extensions = [extension("ecl.ext.approval-record.v1", record)]
    return event_record(signer, identifier, workflow, "human_intervention", event, at, extensions)
