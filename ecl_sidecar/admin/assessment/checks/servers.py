"""Checks of each server as it runs now, against what the lock pins."""

from collections.abc import Iterator

from ecl_sidecar.admin.assessment.checks.claim import endpoints
from ecl_sidecar.admin.assessment.target import Faults, NotCheckable, Target
from ecl_sidecar.claim.adaptation import adapted_tools, without_declaration
from ecl_sidecar.claim.definitions import are_equivalent
from ecl_sidecar.claim.lock import UNPINNED, LockedServer
from ecl_sidecar.claim.survey import Failure, Survey
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_MAX_LISTED = 5


def all_start(target: Target) -> Faults:
    for name, outcome in target.surveys.items():
        if isinstance(outcome, Failure):
            fix = outcome.fix or target.fix_by_running("review", name)
            yield Problem(f"{name}: {outcome.cause}", fix)


def _surveyed(target: Target) -> Iterator[tuple[str, LockedServer, Survey]]:
    for name, outcome in target.surveys.items():
        if isinstance(outcome, Survey):
            yield name, target.lock.servers[name], outcome
    if silent := [name for name, each in target.surveys.items() if isinstance(each, Failure)]:
        raise NotCheckable(f"No answer came from {', '.join(silent)}.")


def match_their_pins(target: Target) -> Faults:
    for name, locked, seen in _surveyed(target):
        pinned = {tool: each.definition for tool, each in locked.tools.items() if not each.builtin}
        version = locked.identity.version
        tools = seen.tools
        if not adapted_tools(locked):  # as a lock of an earlier release has them
            tools = {tool: without_declaration(text) for tool, text in tools.items()}
        pairs = {
            "its name": (locked.identity.name, seen.name),
            "its version": (version, UNPINNED if version == UNPINNED else seen.version),
            "its protocol revision": (locked.era, seen.era),
            "its instructions": (locked.instructions, seen.instructions),
        } | {
            f"the tool `{brief(tool)}`": (pinned.get(tool), tools.get(tool))
            for tool in pinned | tools
            if not are_equivalent(pinned.get(tool, ""), tools.get(tool, ""))
        }
        if changed := [what for what, (then, now) in pairs.items() if then != now]:
            more = f" and {len(changed) - _MAX_LISTED} more" if changed[_MAX_LISTED:] else ""
            yield Problem(
                f"{name} differs from its review in {', '.join(changed[:_MAX_LISTED])}{more}.",
                target.fix_by_running("review", name),
            )
    if any(each.identity.version == UNPINNED for each in target.lock.servers.values()):
        raise NotCheckable("A version that is not pinned. See the departures from the profile.")


def offer_what_is_mapped(target: Target) -> Faults:
    for name, locked, seen in _surveyed(target):
        if changed := sorted(({*locked.features} ^ {*seen.features}) - {"apps"}):
            yield Problem(
                f"{name} has gained or lost {', '.join(changed)} since its methods were mapped.",
                target.fix_by_running("review", name),
            )


def remote_servers_answer(target: Target) -> Faults:
    """A survey goes through the gateway's own client, so an answer shows the certificate good."""
    remote = [name for name, server in target.claim.servers.items() if server.url]
    for name in remote:
        if isinstance(outcome := target.surveys.get(name), Failure):
            yield Problem(f"{name} was not reached: {outcome.cause}", outcome.fix)
        elif outcome is None:
            raise NotCheckable(f"{name} has not been reviewed.")
    if unasked := [key for key in endpoints(target.claim) if not key.startswith("servers.")]:
        raise NotCheckable(f"Nothing was sent to `{'`, `'.join(unasked)}`.")
