"""Which of a server's notifications reach the agent, and in what form."""

from collections.abc import Iterable, Iterator

from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.claim.model import Tool
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.gateway.discovery import is_muted
from ecl_sidecar.gateway.request import Request
from ecl_sidecar.output import redaction, stage
from ecl_sidecar.wire import mcp, rpc

MOST_SUBSCRIPTIONS, _MOST_RESOURCES = 16, 1024

_FILTERS = {
    "notifications/tools/list_changed": "toolsListChanged",
    "notifications/prompts/list_changed": "promptsListChanged",
    "notifications/resources/list_changed": "resourcesListChanged",
}


class Subscriptions:
    """One connection's subscriptions, and the filter that they make."""

    def __init__(self) -> None:
        self.granted: dict[str | int, Json] = {}
        self._log_levels: dict[str | int, int] = {}

    def subscribe(self, call: Request, server: LockedServer) -> Json:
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
        self.granted[call.id] = granted
        if mcp.LOGS_BETWEEN_CALLS in call.params["_meta"]:
            self._log_levels[call.id] = _log_level(call)
        return _for_subscription(
            call.id, "notifications/subscriptions/acknowledged", notifications=granted
        )

    def unsubscribe(self, identifier: str | int) -> None:
        del self.granted[identifier]
        self._log_levels.pop(identifier, None)

    def wanted_of_server(self) -> Json:
        """Changes to tools are left out: the agent's list changes only with a review."""
        wanted: Json = {}
        uris: set[str] = set()
        for each in self.granted.values():
            wanted |= dict.fromkeys(each.keys() & _FILTERS.values(), True)
            uris.update(each.get("resourceSubscriptions", ()))
        wanted.pop("toolsListChanged", None)
        return wanted | {"resourceSubscriptions": sorted(uris)} if uris else wanted

    def list_changed(self, method: str) -> Iterator[Json]:
        for identifier, wanted in self.granted.items():
            if _FILTERS[method] in wanted:
                yield _for_subscription(identifier, method)

    def for_agent(
        self, message: Json, server: LockedServer, calls: Iterable[Request]
    ) -> Iterator[Json]:
        """What the agent gets of one notification from the server."""
        method, params = message["method"], message.get("params")
        if method in ("notifications/prompts/list_changed", "notifications/resources/list_changed"):
            yield from self.list_changed(method)
        elif not isinstance(params, dict):
            return
        elif method == "notifications/resources/updated":
            for identifier, wanted in self.granted.items():
                if uri := _updated(params.get("uri"), wanted, server):
                    yield _for_subscription(identifier, method, uri=uri)
        elif method == "notifications/progress":
            if any(_reports_on(call, params) for call in calls):
                yield rpc.notification(method, _trimmed(params, server))
        elif method == "notifications/message" and not is_muted(server):
            # A message does not name its request, so it passes if any open one asked for its level.
            levels = [*self._log_levels.values(), *map(_log_level, calls)]
            if levels and params.get("level") in mcp.LOG_LEVELS[min(levels) :]:
                yield rpc.notification(method, _trimmed(params, server))


def _log_level(call: Request) -> int:
    """The place of the lowest level that a request wants. Past the last if it wants none."""
    level = rpc.member(call.params, "_meta", mcp.LOG_LEVEL)
    return mcp.LOG_LEVELS.index(level) if level in mcp.LOG_LEVELS else len(mcp.LOG_LEVELS)


def _updated(uri: object, wanted: Json, server: LockedServer) -> str | None:
    """An update may name a part of a resource. Under output controls, it names the whole."""
    watched: list[str] = wanted.get("resourceSubscriptions", [])
    if not isinstance(uri, str):
        return None
    if uri in watched:
        return uri
    for whole in watched:
        if uri.startswith((whole.removesuffix("/") + "/", whole + "#", whole + "?")):
            return whole if is_muted(server) or _trims(server) else uri
    return None


def _trims(server: LockedServer) -> list[Tool]:
    return [each.controls for each in server.all_mapped() if stage.is_trimmed(each.controls)]


def _for_subscription(subscription: str | int, method: str, **params: object) -> Json:
    return rpc.notification(method, params | {"_meta": {mcp.SUBSCRIPTION_ID: subscription}})


def _reports_on(call: Request, params: Json) -> bool:
    token = params.get("progressToken")
    if not call.may_report or token is None or token != call.progress_token:
        return False
    try:
        return call.progress is None or float(verbatim(params.get("progress"))) > call.progress
    except ValueError:
        return False


def _trimmed(params: Json, server: LockedServer) -> Json:
    """Applies the redactions and size limits of every tool of the server."""
    for controls in _trims(server):
        fixed = {name: params[name] for name in params.keys() & {"progressToken", "level"}}
        fixed |= {
            name: params[name]
            for name in params.keys() & {"progress", "total"}
            if not isinstance(params[name], str | list | dict)
        }
        free = {name: params[name] for name in params.keys() & {"message", "data", "logger"}}
        if len(verbatim(free)) > redaction.QUICK_BYTES:
            free = {
                "data" if "level" in params else "message": "[ecl-sidecar left out a long text]"
            }
        free = redaction.redacted({"result": free}, controls)["result"]
        if (cut := redaction.cut(free, controls, [verbatim(free).decode()])) is not None:
            free = {"data" if "level" in params else "message": cut}
        params = fixed | free
    return params
