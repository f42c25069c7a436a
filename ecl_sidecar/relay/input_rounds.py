"""Rounds of input. An older client is asked by requests, and knows nothing of the retry."""

import json

from ecl_sidecar.relay import legacy
from ecl_sidecar.relay.conversion import encoded_answers
from ecl_sidecar.relay.pending import Output, PendingRequests, Request, cancellation, get
from ecl_sidecar.wire import mcp
from ecl_sidecar.wire.json_edit import Members, joined

MAY_HAVE_RUN = "The call reached the server, which asked for input, so it may have run in part."
_UNSENT = ("The call was not sent.", "It was not sent.", mcp.NOT_RUN)
_MOST_ROUNDS = 100


class InputRounds:
    """Turns `input_required` results into questions for the client, and answers into retries."""

    def __init__(self, pending: PendingRequests) -> None:
        self._pending = pending
        self.asking: dict[str, Request] = {}
        """By the id of each question that the client has yet to answer."""
        self._roots: str | None = None

    def with_granted_roots(self, message: Members) -> str:
        """The gateway lets no other roots through, and a client knows only its own."""
        responses = get(message.values, "params", "inputResponses")
        if not (self._roots and message.inner and isinstance(responses, dict)):
            return message.text
        offers = {
            name: self._roots for name, each in responses.items() if get(each, "roots") is not None
        }
        return Members(message.text, message.inner.spans["inputResponses"][0]).with_members(offers)

    def begin(self, request: Request, line: str, out: Output) -> bool:
        """Whether the gateway's answer has become questions for the client."""
        if '"input_required"' not in line and mcp.ROOTS not in line:
            return False
        response = Members(line, within=("result", "inputRequests"))
        roots = get(response.values, "result", "_meta", mcp.ROOTS)
        if roots is not None:
            self._roots = json.dumps({"roots": roots})
        wants_input = get(response.values, "result", "resultType") == "input_required"
        if not (request.line and wants_input and response.inner):
            return False
        self._ask_client(request, response.inner, out)
        return True

    def end(self, request: Request, line: str, out: Output) -> str:
        """Rewords the refusal of a retry, since the first round of the call was sent."""
        error = Members(line, within=("error",)).inner
        if error is None:
            return line
        self.cancel(request.id, out)  # an older server still waits for the input
        message = str(error.values.get("message"))
        for unsent in _UNSENT:
            message = message.replace(unsent, MAY_HAVE_RUN)
        return error.with_members({"message": json.dumps(message)})

    def cancel(self, target: object, out: Output) -> None:
        """Cancels the client's request at the gateway, and its open questions at the client."""
        held = self._pending.open.items()
        current = next((key for key, each in held if each.id == target), target)
        self._pending.cancel(current, out)
        if current != target:  # an older server holds the call under its first id
            self._pending.cancel(target, out)
        for question in [key for key, each in self.asking.items() if each.id == target]:
            del self.asking[question]
            out.to_agent.append(cancellation(question))

    def _ask_client(self, request: Request, result: Members, out: Output) -> None:
        request.rounds += 1
        if request.rounds > _MOST_ROUNDS:
            self.cancel(request.id, out)
            return out.fail(request.id, f"The server asked {_MOST_ROUNDS} times. {MAY_HAVE_RUN}")
        request.members = {n: result.raw(n) for n in ("requestState",) if n in result.spans}
        request.responses = {}
        questions = result.inner
        for name, question in questions.values.items() if questions else ():
            method = get(question, "method")
            if method == "roots/list":
                request.responses[name] = self._roots or '{"roots":[]}'
            elif questions and method in ("elicitation/create", "sampling/createMessage"):
                identifier = self._pending.own_id()
                self.asking[identifier] = request
                request.unanswered[identifier] = name, method
                out.to_agent.append(legacy.request(questions.raw(name), identifier))
        return self._retry_if_answered(request, out)

    def on_answer(self, message: Members, out: Output) -> None:
        identifier = str(message.values["id"])
        request = self.asking.pop(identifier)
        name, method = request.unanswered.pop(identifier)
        if "result" in message.spans:
            request.responses[name] = message.raw("result")
        elif method == "elicitation/create":
            request.responses[name] = '{"action":"cancel"}'
        else:
            self.cancel(request.id, out)
            return out.fail(
                request.id, f"The client would not sample for the server. {MAY_HAVE_RUN}"
            )
        return self._retry_if_answered(request, out)

    def _retry_if_answered(self, request: Request, out: Output) -> None:
        if request.unanswered:
            return
        if request.responses:
            answers = joined(request.responses)
            request.members["inputResponses"] = (
                encoded_answers(answers) if request.encodes_numbers else answers
            )
        identifier = self._pending.own_id()
        line = Members(request.line).with_members({"id": f'"{identifier}"'})
        params = Members(line, within=("params",)).inner
        self._pending.open[identifier] = request
        out.to_gateway.append(params.with_members(request.members) if params else line)
