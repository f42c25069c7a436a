"""The receipt chain: each entry of the archive is bound to all before it, under a signed head."""

import hashlib
from typing import NamedTuple

from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.timestamps import timestamp

HEAD_TYPE = "application/vnd.ecl-sidecar.chain-head+json"
START = bytes(32)

HANDOVER = "handover"
"""The outcome of an entry that holds the head before it, which another key had signed."""
PRUNED = "pruned"
"""The outcome of a pruning, and the name of the state that says how far prunings have reached."""
TRUST_POLICY = "trust-policy"
"""The outcome of an entry whose body is a version of the policy, in canonical form."""
NEW_CHAIN = "new-chain"
"""The outcome of a first entry which records that the archive before it was given up."""
CHANGE_APPROVED = "change-approved"
"""The outcome of a second operator's agreement to a change."""
NEVER_PRUNED = (TRUST_POLICY, "review", HANDOVER, PRUNED, NEW_CHAIN)


class Entry(NamedTuple):
    position: int
    summary: str
    body_digest: bytes
    link: bytes
    body: bytes | None


def has_its_body(entry: Entry) -> bool:
    return entry.body is not None and hashlib.sha256(entry.body).digest() == entry.body_digest


def is_prunable(kind: str, outcome: str) -> bool:
    return kind == "call" or outcome not in NEVER_PRUNED


def next_link(previous: bytes, summary: bytes, body_digest: bytes) -> bytes:
    """It covers the body by digest, so a body can be pruned and the chain still verifies."""
    return hashlib.sha256(previous + body_digest + summary).digest()


def signed_head(signer: Signer, length: int, link: bytes, at: int) -> Json:
    return sign_head(signer, {"length": length, "link": link.hex(), "at": timestamp(at)})


def sign_head(signer: Signer, head: Json) -> Json:
    """As plain JSON, so that it compares equal to the same head read from the archive."""
    return {"head": head, "signature": to_json(signer.signature(HEAD_TYPE, canonical(head)))}
