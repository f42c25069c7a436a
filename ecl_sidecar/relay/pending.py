"""The requests that the gateway has yet to answer, and the lines that `connect` writes itself."""

import json
from collections.abc import Callable

from ecl_sidecar.wire import mcp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OWN_ID_PREFIX = "ecl-sidecar-relay-"


def message_line(**members: object) -> str:
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")) + "\n"


def cancellation(identifier: object) -> str:
    return message_line(method="notifications/cancelled", params={"requestId": identifier})


def get(value: "Any", *path: str) -> "Any":
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


class Output:
    """The lines that one line gives rise to, for the caller to write."""

    def __init__(self) -> None:
        self.to_agent: list[str] = []
        self.to_gateway: list[str] = []

    def fail(self, identifier: object, why: str, code: int = mcp.INTERNAL_ERROR) -> None:
        error = {"code": code, "message": f"ecl-sidecar: {why}"}
        self.to_agent.append(message_line(id=identifier, error=error))


class Request:
    """A request that awaits its answer. `id` is the one that the client knows."""

    def __init__(self, identifier: object, method: object, line: str = "") -> None:
        self.id, self.method = identifier, method
        self.line = line
        """Kept for an older client, whose request is made again with each round of input."""
        self.answers_due = 0
        """More than one if the client has reused the id, for which it gets an error."""
        self.encodes_numbers = False
        self.subscription = ""
        """The line of a newer client's `subscriptions/listen`, for a gateway that restarts."""
        self.granted: object = None
        """What the gateway has acknowledged of that subscription."""
        self.rounds = 0
        self.unanswered: dict[str, tuple[str, object]] = {}
        self.members: dict[str, str] = {}
        self.responses: dict[str, str] = {}
        self.on_result: Callable[[Any], object] | None = None


class PendingRequests:
    """The open requests of one connection."""

    def __init__(self) -> None:
        self.open: dict[object, Request] = {}
        """By the id that the gateway knows."""
        self._count = 0

    def own_id(self) -> str:
        self._count += 1
        return f"{OWN_ID_PREFIX}{self._count}"

    def expect(self, request: Request) -> None:
        self.open.setdefault(request.id, request).answers_due += 1

    def answered(self, identifier: object) -> Request | None:
        request = self.open.pop(identifier, None)
        if request and request.answers_due > 1:
            request.answers_due -= 1
            self.open[identifier] = request
        return request

    def cancel(self, identifier: object, out: Output) -> None:
        self.open.pop(identifier, None)
        out.to_gateway.append(cancellation(identifier))
