"""Which of a server's notifications reach the agent, and in what form."""

from collections.abc import Iterable, Iterator
from typing import Any

from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.gateway.call import Call
from ecl_sidecar.gateway.undecided import is_muted
from ecl_sidecar.servers import output, trimming
from ecl_sidecar.wire import mcp, rpc

MOST_SUBSCRIPTIONS, _MOST_RESOURCES = 16, 1024

_FILTERS = {
    "notifications/tools/list_changed": "toolsListChanged",
    "notifications/prompts/list_changed": "promptsListChanged",
    "notifications/resources/list_changed": "resourcesListChanged",
}


class Notices:
    """One connection's subscriptions and log level."""

    def __init__(self) -> None:
        self.subscriptions: dict[str | int, Json] = {}
        self.log_level: Any = None

    def subscribe(self, call: Call, server: LockedServer) -> Json:
        """Returns the acknowledgement, which names what will be honoured."""
        asked = call.params.get("notifications")
        features = ("tools", *server.features)
        granted: Json = {
            name: True
            for name in _FILTERS.values()
            if rpc.member(asked, name) is True and name.removesuffix("ListChanged") in features
        }
        uris = rpc.member(asked, "resourceSubscriptions")
        if isinstance(uris, list) and "subscribe" in features:
            named = [uri for uri in uris if isinstance(uri, str)]
            granted["resourceSubscriptions"] = named[:_MOST_RESOURCES]
        self.subscriptions[call.id] = granted
        return _on(call.id, "notifications/subscriptions/acknowledged", notifications=granted)

    def wanted_of_server(self) -> Json:
        """Changes to tools are left out: the agent's list changes only with a review."""
        wanted: Json = {}
        uris: set[str] = set()
        for each in self.subscriptions.values():
            wanted |= dict.fromkeys(each.keys() & _FILTERS.values(), True)
            uris.update(each.get("resourceSubscriptions", ()))
        wanted.pop("toolsListChanged", None)
        return wanted | {"resourceSubscriptions": sorted(uris)} if uris else wanted

    def list_changed(self, method: str) -> Iterator[Json]:
        for identifier, wanted in self.subscriptions.items():
            if _FILTERS[method] in wanted:
                yield _on(identifier, method)

    def passed(self, message: Json, server: LockedServer, calls: Iterable[Call]) -> Iterator[Json]:
        method, params = message["method"], message.get("params")
        if method in ("notifications/prompts/list_changed", "notifications/resources/list_changed"):
            yield from self.list_changed(method)
        elif not isinstance(params, dict):
            return
        elif method == "notifications/resources/updated":
            for identifier, wanted in self.subscriptions.items():
                if params.get("uri") in wanted.get("resourceSubscriptions", []):
                    yield _on(identifier, method, uri=params["uri"])
        elif method == "notifications/progress":
            if any(_reports_on(call, params) for call in calls):
                yield rpc.notification(method, _trimmed(params, server))
        elif method == "notifications/message" and self._wants(params) and not is_muted(server):
            yield rpc.notification(method, _trimmed(params, server))

    def _wants(self, params: Json) -> bool:
        levels = mcp.LOG_LEVELS
        return self.log_level in levels and (
            params.get("level") in levels[levels.index(self.log_level) :]
        )


def _on(subscription: str | int, method: str, **params: object) -> Json:
    return rpc.notification(method, params | {"_meta": {mcp.SUBSCRIPTION_ID: subscription}})


def _reports_on(call: Call, params: Json) -> bool:
    token = params.get("progressToken")
    if not call.may_report or token is None or token != call.progress_token:
        return False
    try:
        return call.progress is None or float(verbatim(params.get("progress"))) > call.progress
    except ValueError:
        return False


def _trimmed(params: Json, server: LockedServer) -> Json:
    """What any tool of the server has redacted or capped is so here too."""
    everything = (*server.tools.values(), *server.methods.values())
    for controls in (each.controls for each in everything if output.is_trimmed(each.controls)):
        fixed = {name: params[name] for name in params.keys() & {"progressToken", "level"}}
        fixed |= {
            name: params[name]
            for name in params.keys() & {"progress", "total"}
            if not isinstance(params[name], str | list | dict)
        }
        free = {name: params[name] for name in params.keys() & {"message", "data", "logger"}}
        free = trimming.redacted({"result": free}, controls)["result"]
        if (cut := trimming.cut(free, controls, [verbatim(free).decode()])) is not None:
            free = {"data" if "level" in params else "message": cut}
        params = fixed | free
    return params
