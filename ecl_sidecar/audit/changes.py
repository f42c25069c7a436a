"""What each review and each trust policy changed, in sentences for the HTML report."""

import contextlib
from collections.abc import Iterable, Iterator

import msgspec

from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.claim.lock_changes import lock_changes
from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.models.integrity import TrustDocument
from ecl_sidecar.evidence.chain import Entry
from ecl_sidecar.evidence.summary import read_summary
from ecl_sidecar.text import visible

_MOST_LINES = 40


def describe_changes(entries: Iterable[Entry | None]) -> dict[str, str]:
    """By the id of each entry."""
    described: dict[str, str] = {}
    lock: Lock | None = None
    policy: TrustDocument | None = None
    for entry in entries:
        if entry is None or '"control"' not in entry.summary:
            continue
        with contextlib.suppress(ValueError, RecursionError):  # its verdict says what is wrong
            summary = read_summary(entry.summary)
            if entry.body is None and summary.outcome == "review":
                lines = [f"{summary.by} signed a review, whose content is not in this export."]
            elif entry.body is None:
                continue
            elif summary.outcome == "review":
                before, lock = (
                    lock,
                    msgspec.json.decode(entry.body, type=Lock, dec_hook=decode_text),
                )
                lines = list(_review(before, lock))
            elif summary.outcome == "trust-policy":
                was = policy
                policy = msgspec.json.decode(entry.body, type=TrustDocument, dec_hook=decode_text)
                lines = list(_keys(was, policy))
            else:
                continue
            if len(lines) > _MOST_LINES:
                lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES:,} more changes."]
            described[summary.id] = "\n".join(map(visible, lines))
    return described


def _review(before: Lock | None, after: Lock) -> Iterator[str]:
    who = f"{after.reviewed_by} signed review {after.version}"
    if before is None:
        yield f"{who}, the first that this export holds."
    elif before.version != after.version - 1:
        yield f"{who}. Compared with review {before.version}, the last that this export holds:"
    else:
        yield f"{who}."
    yield from list(lock_changes(before, after)) or ["No server, tool or setting changed."]


def _keys(before: TrustDocument | None, after: TrustDocument) -> Iterator[str]:
    yield f"The list of trusted signing keys is now at version {after.version}."
    if before is None:
        return
    own = after.policy_id.rpartition(":")[0] + ":key:"
    old, new = ({key.key_id: key for key in each.keys} for each in (before, after))
    for name, key in (old | new).items():
        short = name.removeprefix(own)
        if name not in old or name not in new:
            yield f"{'Added' if name in new else 'Dropped'} the key `{short}`."
        elif key.valid_until != old[name].valid_until:
            yield f"Retired the key `{short}`."
    for each in after.revocations:
        if each not in before.revocations:
            yield f"Revoked `{each.key_id}` from {each.effective_at[:19]}Z: {each.reason}"
