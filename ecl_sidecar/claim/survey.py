"""What a review learned of a server."""

import msgspec

from ecl_sidecar.claim.definitions import are_equivalent
from ecl_sidecar.claim.lock import UNPINNED, Era, LockedServer
from ecl_sidecar.claim.model import Server


class Survey(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    era: Era
    name: str
    version: str
    instructions: str | None = None
    features: tuple[str, ...] = ()
    tools: dict[str, str]
    """Each definition in its RFC 8785 form."""
    listed: dict[str, str] = {}
    """And with the server's own order and digits."""
    late: tuple[str, ...] = ()
    """The tools that a new session does not list at first."""

    def continuing(self, before: LockedServer | None, declared: Server) -> "Survey":
        """With what stands of the last review: its orders, and the late tools that were not seen.

        Those lapse with the server's version, unless the claim names them.
        """
        tools, late = dict(self.tools), list(self.late)
        same_version = before and before.identity.version in (self.version, UNPINNED)
        for name, known in before.tools.items() if before else ():
            if name not in tools and known.late and (same_version or name in declared.tools):
                tools[name] = known.definition
                late.append(name)
            elif name in tools and are_equivalent(tools[name], known.definition):
                tools[name] = known.definition
        listed = {
            name: text for name, text in self.listed.items() if tools[name] == self.tools[name]
        }
        return msgspec.structs.replace(self, tools=tools, listed=listed, late=tuple(late))


class Failure(msgspec.Struct, frozen=True, tag=True):
    cause: str
    fix: str
    detail: str
