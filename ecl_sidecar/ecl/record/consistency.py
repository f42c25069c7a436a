"""Comparing a record, which is not signed, with the signed objects of its bundle."""

from ecl_sidecar.ecl.bundle.contents import AttemptHistory, BundleContents
from ecl_sidecar.ecl.canonical import Content, Json, canonical
from ecl_sidecar.ecl.ebmp import outcome_reason
from ecl_sidecar.ecl.extensions import binding_type
from ecl_sidecar.ecl.findings import DIGEST_MISMATCH, Invalid
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.ecl.models.ebmp import Event, EventType, Execution
from ecl_sidecar.ecl.models.extensions import ReviewedTool
from ecl_sidecar.ecl.record.calls import unmapped_member, unreviewed
from ecl_sidecar.ecl.record.parser import Record
from ecl_sidecar.ecl.record.responses import due_text, ecl_data
from ecl_sidecar.ecl.refusals import CAUSE_OF_OUTCOME, Cause
from ecl_sidecar.ecl.timestamps import instant

_UNSUPPORTED_REVISION = -32022
"""MCP's code, which stands for -31007 where a client needs it to choose another revision."""


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Invalid(DIGEST_MISMATCH, problem)


def _digest(content: Content) -> Json:
    return to_json(Digest.of(content.canonical))


class RecordComparison:
    """The comparison of a record with its attempt in a bundle that is not invalid.

    What is checked depends on what is signed, so no edit to the record can turn a check off.
    """

    def __init__(self, record: Record, contents: BundleContents) -> None:
        """Raises `Invalid`."""
        for signed in record.objects:
            held = contents.by_id.get(signed.id)
            same = held and held.signed.data == signed.data
            _require(same, f"The record's {signed.id} is not signed in the bundle.")
        self._record = record
        self._terminal, self._history = _find_attempt(record, contents)
        request = self._history.request.payload
        binding = binding_type(request)
        self._requested: Json = binding.members(request)
        self._recorded: Json = binding.members(self._terminal)
        self._reason = outcome_reason(self._terminal)
        self._check_objects()
        self._check_call()
        self._check_mapping()
        self._check_forward()
        self._check_response()
        self._check_returned()

    @property
    def rules_apply(self) -> bool:
        """The record rules need JSON-RPC, and know other methods only as refused for no mapping."""
        record = self._record
        return record.is_json_rpc and (
            record.has_published_method or self._reason == Cause.NOT_MAPPED.reason
        )

    def notes(self) -> list[str]:
        """The parts of the record that no signature covers."""
        notes = []
        if not self._requested:
            notes.append("The call was refused, and no signature covers the record's copy of it.")
        if "response_digest" in self._recorded and not self._record.server_response:
            notes.append("The record does not hold the response that its terminal event binds.")
        return notes

    def _check_objects(self) -> None:
        record, history = self._record, self._history
        if record.request or history.response:
            same = (record.request, record.response) == (history.request, history.response)
            _require(same, "The record does not hold the request and the decision of its attempt.")
        kinds: tuple[EventType, ...] = "release_prepared", "execution_released"
        for name, signed in zip(kinds, (record.prepared, record.released), strict=True):
            same = history.executions(name) == ([signed.payload] if signed else [])
            _require(same, f"The record and the bundle differ on the {name} event.")

    def _check_call(self) -> None:
        """A refused call is bound by the digest of its text, and of its value if it has one."""
        record, binding, call = self._record, self._requested, self._record.call
        if not binding:
            _require(not (record.released or record.is_own), "Nothing signed names the call.")
            return
        if "call_digest" in binding:
            same = _digest(call) == binding["call_digest"]
        elif "params_digest" in binding:
            same = (
                "call" not in record.malformed
                and to_json(record.params_digest) == binding["params_digest"]
                and binding.get("method") in (None, call.value["method"])
            )
        else:
            same = "text_digest" in binding and call.value == {
                "text_digest": binding["text_digest"]
            }
        _require(same, "The bundle's request is for another call than the record's.")

    def _check_mapping(self) -> None:
        record, mapping = self._record, self._record.members.mapping
        if not mapping or "mapping_id" not in self._requested:
            return
        action = self._history.request.payload.action
        same = to_json(ReviewedTool(*mapping.reviewed())).items() <= self._requested.items()
        if record.request:
            same &= not unmapped_member(action, mapping)
        _require(same, "The record's mapping is not the one that the request names.")
        if record.released and (problem := unreviewed(record, needs_definition=False)):
            raise Invalid(DIGEST_MISMATCH, problem)

    def _check_forward(self) -> None:
        record, released = self._record, self._record.released
        sent = bool(released) and self._terminal.event.state != "cancelled"
        _require(sent == bool(record.forwarded), "The bundle differs on whether the call was sent.")
        if record.forwarded and released and (forward := record.members.forwarded):
            _require(
                record.forwarded.canonical == record.call.canonical
                and instant(forward.forwarded_at) == released.payload.time
                and (forward.forward_completed_at or None)
                == self._recorded.get("forward_completed_at"),
                "The forward is not the one that the bundle shows.",
            )

    def _check_response(self) -> None:
        record, answer = self._record, self._record.server_response
        if not answer and not record.is_own and record.recovered_as == "outcome-recorded":
            return  # MG1-016 does not make a journal keep the response.
        same = self._recorded.get("response_digest") == (_digest(answer) if answer else None)
        _require(same, "The record does not hold the response that the terminal event binds.")
        if answer and "server_response" not in record.malformed and answer.value["id"] is not None:
            _require(self._answers_call(answer), "The call does not have the response's id.")

    def _check_returned(self) -> None:
        record, returned = self._record, self._record.returned
        if returned is None:
            return
        if answer := record.server_response:
            due = answer.canonical if "server_response" in record.malformed else due_text(answer)
            _require(returned.canonical == due, "The caller's answer is not the server's response.")
            return
        if "returned" in record.malformed:  # It may echo an id that is not allowed.
            _require("call" in record.malformed, "The caller's answer is not a response.")
        error = returned.value.get("error") if isinstance(returned.value, dict) else None
        _require(
            isinstance(error, dict)
            and "result" not in returned.value
            and (error.get("code") == Cause.FORWARD_FAILED.code) == bool(record.forwarded)
            and self._answers_call(returned),
            "The caller's answer is not the error of a call that the server did not answer.",
        )
        if record.is_own:
            _require(self._gives_the_cause(returned.value), "The caller's error has another cause.")

    def _gives_the_cause(self, returned: Json) -> bool:
        decided = self._history.response
        causes = [
            cause
            for cause in Cause
            if cause not in CAUSE_OF_OUTCOME.values()
            and (self._reason is None or cause.reason in (None, self._reason))
        ]
        if decided and decided.payload.outcome != "admit":
            causes = [CAUSE_OF_OUTCOME[decided.payload.outcome]]
        ecl = ecl_data(returned)
        given = returned["error"].get("code"), ecl.get("code")
        if given[0] == _UNSUPPORTED_REVISION and "call" in self._record.malformed:
            given = Cause.NOT_MAPPED.code, given[1]
        named = any(given == (cause.code, cause.label) for cause in causes)
        return named and self._reason in (None, ecl.get("reason"))

    def _answers_call(self, response: Content) -> bool:
        if "call" in self._record.malformed:
            return True
        return canonical(response.value["id"]) == canonical(self._record.call.value["id"])


def _find_attempt(
    record: Record, contents: BundleContents
) -> tuple[Event[Execution], AttemptHistory]:
    if record.terminal:
        for history in contents.histories.values():
            for terminal in history.executions("execution_terminal"):
                if terminal.id == record.terminal.id:
                    return terminal, history
    raise Invalid(DIGEST_MISMATCH, "The record has no terminal event to tie it to the bundle.")
