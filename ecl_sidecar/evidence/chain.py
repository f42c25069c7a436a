"""The receipt chain: each entry of the archive is bound to all before it, under a signed head."""

import hashlib

from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.times import timestamp

HEAD_TYPE = "application/vnd.ecl-sidecar.chain-head+json"
START = bytes(32)


def next_link(previous: bytes, summary: bytes, body_digest: bytes) -> bytes:
    """It covers the body by digest, so a body can be pruned and the chain still verifies."""
    return hashlib.sha256(previous + body_digest + summary).digest()


def signed_head(signer: Signer, length: int, link: bytes, at: int) -> Json:
    head = {"length": length, "link": link.hex(), "at": timestamp(at)}
    return {"head": head, "signature": signer.signature(HEAD_TYPE, canonical(head))}
