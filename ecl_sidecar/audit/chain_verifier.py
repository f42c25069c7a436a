"""Checking a chain, from the archive or an export, entry by entry in bounded memory."""

from collections.abc import Iterator

import msgspec

from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.findings import Finding, Invalid
from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.models.integrity import Signature
from ecl_sidecar.ecl.report import Verdict
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.ecl.trust import DECISION_REQUEST, Trust
from ecl_sidecar.evidence.chain import (
    CHANGE_APPROVED,
    HANDOVER,
    HEAD_TYPE,
    NEW_CHAIN,
    PRUNED,
    START,
    TRUST_POLICY,
    Entry,
    has_its_body,
    is_prunable,
    next_link,
)
from ecl_sidecar.evidence.state import pruned_before as stored_pruning
from ecl_sidecar.evidence.summary import Summary, Time, read_summary

# The standard registers no identifiers for a chain, so these are the product's own.
CHAIN_FINDING = "ecl-sidecar.chain."
EDITED = "ecl-sidecar.chain.entry-edited"
MISSING = "ecl-sidecar.chain.entry-missing"
EXTRA = "ecl-sidecar.chain.entry-not-signed"
BODY_EDITED = "ecl-sidecar.chain.body-edited"
BODY_MISSING = "ecl-sidecar.chain.body-missing"
SUMMARY_DISAGREES = "ecl-sidecar.chain.summary-disagrees"
FILE_DIFFERS = "ecl-sidecar.chain.file-differs"
HEAD_INVALID = "ecl-sidecar.chain.head-invalid"
HEAD_DISTRUSTED = "ecl-sidecar.chain.head-no-longer-trusted"
TRUNCATED = "ecl-sidecar.chain.kept-head-absent"
PARTIAL = "ecl-sidecar.chain.exchanges-left-out"
STATE_EDITED = "ecl-sidecar.chain.state-edited"
POLICY_OUTDATED = "ecl-sidecar.chain.policy-outdated"
UNSETTLED = "ecl-sidecar.chain.exchanges-not-entered"
ARCHIVE_LOST = "ecl-sidecar.chain.archive-lost"
ARCHIVE_DAMAGED = "ecl-sidecar.chain.archive-damaged"

VERDICT_OF: dict[str, Verdict] = {
    HEAD_DISTRUSTED: "current-trust-failed",
    PARTIAL: "incomplete",
    UNSETTLED: "incomplete",
}
"""Any other finding makes the evidence invalid."""


class _Head(msgspec.Struct, forbid_unknown_fields=True):
    length: int
    link: str
    at: Time


class _WithEvent(msgspec.Struct):
    event: Json | None = None


class SignedHead(msgspec.Struct):
    head: _Head
    signature: Signature


KeptHeads = dict[tuple[int, str], SignedHead | None]
"""Heads that were kept elsewhere, by length and link. One that a person copied is not signed."""


def _verify_head(given: object, trust: Trust) -> tuple[SignedHead, str | None]:
    """The head, and why its key is no longer trusted, if so (TP1-006). Raises `Invalid`."""
    try:
        signed = msgspec.convert(given, SignedHead, dec_hook=decode_text)
        at, data = instant(signed.head.at), canonical(signed.head)
    except ValueError:
        raise Invalid(HEAD_INVALID, "It cannot be read.") from None
    gateway = trust.policy.reference.id.removesuffix("trust-policy") + "gateway"
    now = trust.policy.keys.get(signed.signature.key_id)
    if now and now.revoked(at):
        raise Invalid(HEAD_INVALID, f"The key {now.key_id} is revoked from before it signed.")
    problem = None
    when_signed = [(each, at) for each in trust.versions]
    for policy, when in [(trust.policy, trust.at), *when_signed]:
        try:
            key = policy.verify_signature(
                signed.signature, HEAD_TYPE, data, purpose=DECISION_REQUEST, at=when
            )
        except Invalid as invalid:
            problem = problem or invalid.detail
            continue
        if key.principal != gateway:
            raise Invalid(HEAD_INVALID, f"The key {key.key_id} is not the gateway's.")
        return signed, problem
    raise Invalid(HEAD_INVALID, str(problem))


class ChainVerifier:
    """The verifier of one chain. Give each entry to `step` in order, then call `end`.

    `pruned_before` is how far the archive or export says that pruning has reached, which `end`
    checks. The chain must pass through all of `kept`.
    """

    def __init__(
        self, head: Json | None, trust: Trust, pruned_before: str, kept: KeptHeads | None
    ) -> None:
        self.head, self._trust, self._pruned_before = head, trust, pruned_before
        self.last_kept, self._unmet = max(kept or (), default=None), dict(kept or {})
        self.length, self.link = 0, START
        self.state: dict[str, Json] = {}
        self.loss: Summary | None = None
        """The entry which says that an earlier archive was given up."""
        self._to_be_pruned = ""
        """The latest time of an absent body that no pruning has covered yet."""
        self._last_policy: str | None = None
        self._distrusted: Finding | None = None

    def step(self, entry: Entry) -> tuple[Summary | None, list[Finding]]:
        """Continues from the stored link, so that one edit gives one finding."""
        found = []
        if entry.position > self.length + 1:
            first, last = self.length + 1, entry.position - 1
            gone = f"Entry {first} is" if first == last else f"Entries {first} to {last} are"
            found.append(Finding(MISSING, f"{gone} missing or out of order."))
        elif entry.position <= self.length:
            found.append(Finding(EDITED, "The entry is repeated or out of order."))
        elif next_link(self.link, entry.summary.encode(), entry.body_digest) != entry.link:
            found.append(Finding(EDITED, "The entry was edited or moved: its link does not fit."))
        try:
            summary: Summary | None = read_summary(entry.summary)
        except (ValueError, RecursionError):
            summary = None
            found.append(Finding(EDITED, "The entry's summary cannot be read."))
        if summary:
            self._apply(summary)
            if summary.kind == "control" and summary.outcome == HANDOVER:
                found += self._check_handover(summary.previous_head, instant(summary.at))
            if summary.kind == "control" and summary.outcome == TRUST_POLICY:
                self._last_policy = entry.body_digest.hex()
            if summary.kind == "control" and summary.outcome == NEW_CHAIN:
                self.loss = summary
        if entry.body is not None and not has_its_body(entry):
            found.append(Finding(BODY_EDITED, "The entry's body is not the one that it names."))
        elif entry.body and summary and summary.outcome in (CHANGE_APPROVED, PRUNED):
            found += self._check_event(entry.body, required=summary.outcome == CHANGE_APPROVED)
        self.length, self.link = entry.position, entry.link
        self._unmet.pop((self.length, self.link.hex()), None)
        return summary, found

    def accept_as_pruned(self, summary: Summary) -> bool:
        """Whether this entry may lack its body. If so, `end` requires a pruning after it."""
        may = is_prunable(summary.kind, summary.outcome) and summary.at < self._pruned_before
        if may:
            self._to_be_pruned = max(self._to_be_pruned, summary.at)
        return may

    def end(self) -> Iterator[Finding]:
        try:
            signed, distrust = _verify_head(self.head, self._trust)
        except Invalid as invalid:
            why = f"The head does not verify. {invalid.detail}"
            yield Finding(
                HEAD_INVALID, "The chain has no signed head." if self.head is None else why
            )
        else:
            length = signed.head.length
            if self.length < length:
                yield Finding(MISSING, f"The chain ends at entry {self.length} of {length}.")
            elif self.length > length:
                yield Finding(EXTRA, f"The head covers {length} entries, and more follow it.")
            elif self.link.hex() != signed.head.link:
                yield Finding(EDITED, "The chain was rewritten: it does not lead to its head.")
            if distrust:
                detail = f"The head's key is no longer trusted. {distrust}"
                self._distrusted = Finding(HEAD_DISTRUSTED, detail)
        if self._distrusted and not self._trust.accept_failures:
            yield self._distrusted
        known = [version.reference.digest.value for version in self._trust.versions]
        if self._last_policy not in (None, *known):
            yield Finding(
                POLICY_OUTDATED,
                "The last trust policy in the chain is neither this one nor an earlier version, and"
                " may revoke a key. Get the current one from the operator.",
            )
        if self._pruned_before > stored_pruning(self.state):
            yield Finding(BODY_MISSING, "The pruning that is claimed is not in the chain.")
        elif self._to_be_pruned:
            detail = f"A body of {self._to_be_pruned} is gone, and no pruning follows it."
            yield Finding(BODY_MISSING, detail)
        yield from self._check_kept()

    def _check_kept(self) -> Iterator[Finding]:
        """A head that the gateway did not sign proves no rollback, but it does not pass either."""
        doubt = None
        for (length, _), signed in sorted(self._unmet.items()):
            try:
                if signed:
                    _verify_head(signed, self._trust)
            except Invalid as invalid:
                doubt = f"The kept head of entry {length} does not verify. {invalid.detail}"
                continue
            how = "cut short" if self.length < length else "rewritten, or is another one"
            when = f" of {signed.head.at}" if signed else ""
            yield Finding(TRUNCATED, f"The chain does not hold the kept head{when}: it was {how}.")
            return
        if doubt:
            yield Finding(HEAD_INVALID, doubt)

    def _apply(self, summary: Summary) -> None:
        for name, value in summary.sets.items():
            if value is None:
                self.state.pop(name, None)
            else:
                self.state[name] = value
                if name == PRUNED and self._to_be_pruned < stored_pruning(self.state):
                    self._to_be_pruned = ""

    def _check_event(self, body: bytes, required: bool) -> Iterator[Finding]:
        """The signed event of an agreement or a pruning. A pruning by 0.1.0 has none."""
        try:
            event = msgspec.json.decode(body, type=_WithEvent).event
        except (ValueError, RecursionError):
            event, required = None, True
        if event or required:
            bundle = {"schema_version": "ecl_evidence_bundle_v1", "envelopes": [event]}
            report = verify_bundle(msgspec.json.encode(bundle), self._trust)
            if report.verdict == "invalid" and report.primary:
                yield report.primary

    def _check_handover(self, given: Json | None, at: int) -> Iterator[Finding]:
        try:
            signed, _ = _verify_head(given, self._trust)
        except Invalid as invalid:
            detail = f"The head before this entry does not verify. {invalid.detail}"
            yield Finding(HEAD_INVALID, detail)
            return
        if (signed.head.length, signed.head.link) != (self.length, self.link.hex()):
            yield Finding(EDITED, "The entries before this one do not lead to their head.")
        elif (key := self._trust.policy.keys.get(signed.signature.key_id)) and key.ended(at):
            # Whoever had copied that key could have chosen the head, and the time in it.
            detail = f"Entries 1 to {self.length} rest on {key.key_id}, which had ended by then."
            self._distrusted = Finding(HEAD_DISTRUSTED, detail)
