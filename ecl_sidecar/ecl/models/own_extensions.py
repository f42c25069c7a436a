"""The values of this product's own non-critical extensions, which are not registered."""

from typing import Annotated

from msgspec import UNSET, Meta

from ecl_sidecar.ecl.models.common import Digest, Maybe, Model, Timestamp


class EarlierApproval(Model):
    """A timed approval. With the last five members, a remembered answer."""

    server: str
    tool: str
    until: Timestamp
    by: str
    reviewed_as: str
    id: Maybe[str] = UNSET
    bound: Maybe[str] = UNSET
    argument: Maybe[str] = UNSET
    value: Maybe[str] = UNSET
    request: Maybe[str] = UNSET


class EarlierApprovals(Model):
    approvals: Annotated[list[EarlierApproval], Meta(min_length=1)]


class WireDigests(Model):
    request_digest: Maybe[Digest] = UNSET
    response_digest: Maybe[Digest] = UNSET
