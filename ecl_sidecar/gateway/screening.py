"""Screens an agent's request for secrets and masks, before anything records it (MG1-009)."""

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.gateway.request import Malformed, Request
from ecl_sidecar.upstream.known_secrets import KnownSecrets
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import mcp


async def screen(call: Request, known: KnownSecrets) -> Request:
    """The call, or one in its place that will be refused. Raises `Malformed`."""
    try:
        masker = await known.masker()
    except ServerFault as fault:  # nothing of it can safely be recorded
        raise Malformed(call.id, mcp.INTERNAL_ERROR, str(fault)) from None
    written = verbatim(call.message)
    if call.other_revision:  # its refusal repeats that, and is recorded
        written += verbatim(call.other_revision)
    if secrets := masker.secrets_in(written):
        # As for a request that cannot be read, the evidence holds only the digest of its text.
        outline: Json = {"id": call.id, "method": masker.text(call.method)}
        if isinstance(tool := call.params.get("name"), str):
            outline["params"] = {"name": masker.text(tool)}
        call = Request(outline, call.line, flaw="it holds a secret")
        call.refusal = (
            f"The request holds {secrets}, which no call may carry.",
            "Leave it out: the gateway gives each server its own secrets."
            " Tell the user, who should replace a secret that you have seen.",
        )
    elif masker.holds_mask(written):
        call.refusal = (
            "The request holds a mask that the gateway put in place of a secret."
            " Writing it back would destroy the secret.",
            "Change only the text around the mask, with an edit that does not include it.",
        )
    return call
