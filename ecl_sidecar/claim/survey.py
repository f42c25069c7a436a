"""What a review learned of a server."""

import msgspec

from ecl_sidecar.claim.adaptation import open_to_numbers, with_general_form
from ecl_sidecar.claim.definitions import are_equivalent
from ecl_sidecar.claim.lock import UNPINNED, Era, LockedServer
from ecl_sidecar.claim.model import Server
from ecl_sidecar.ecl.canonical import canonical, parse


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

        Those lapse with the server's version, unless the claim names them. Each definition is as
        the adapter will list it under this claim.
        """
        tools, listed, late = dict(self.tools), dict(self.listed), list(self.late)
        reviewed = before.tools if before else {}
        same_version = before and before.identity.version in (self.version, UNPINNED)
        for name, known in reviewed.items():
            if name not in tools and known.late and (same_version or name in declared.tools):
                tools[name], listed[name] = known.definition, known.as_listed
                late.append(name)
        for name in open_to_numbers(tools, declared):
            listed[name] = with_general_form(listed.get(name, tools[name]))
            tools[name] = canonical(parse(with_general_form(tools[name]).encode())).decode()
        for name in tools.keys() & reviewed.keys():
            definition = reviewed[name].definition
            if tools[name] != definition and are_equivalent(tools[name], definition):
                tools[name] = definition
                listed.pop(name, None)
        return msgspec.structs.replace(self, tools=tools, listed=listed, late=tuple(late))


class Failure(msgspec.Struct, frozen=True, tag=True):
    cause: str
    fix: str
    detail: str
