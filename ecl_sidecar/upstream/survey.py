"""What a review learns of a server, by running it just as `serve` will."""

import contextlib
import socket

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar.claim.lock import Era, Launch
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.claim.survey import Failure, Survey
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.instance import Instance
from ecl_sidecar.output.masker import Masker
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.connector import connector
from ecl_sidecar.upstream.known_secrets import KnownSecrets
from ecl_sidecar.upstream.late_tools import LateTools
from ecl_sidecar.upstream.listing import Listing, list_tools
from ecl_sidecar.upstream.server import start_session
from ecl_sidecar.upstream.session import Refused, ServerSession
from ecl_sidecar.upstream.transport import Connect, ServerFault
from ecl_sidecar.wire import mcp, rpc

_PROBE_SECONDS, _SETTLE_SECONDS = 10, 1


def survey_each(
    instance: Instance, spawner: socket.socket, launches: list[Launch], limits: Limits
) -> dict[str, Survey | Failure]:
    async def one_by_one() -> dict[str, Survey | Failure]:
        connect = connector(instance, spawner, KnownSecrets(instance, spawner, lambda: launches))
        found = {}
        for launch in launches:
            seen = found[launch.name] = await survey(connect, launch, limits)
            if isinstance(seen, Survey):
                found[launch.name] = LateTools(instance, launch).added_to(seen)
        return found

    return anyio.run(one_by_one, backend_options={"use_uvloop": True})


async def survey(connect: Connect, launch: Launch, limits: Limits) -> Survey | Failure:
    """The era is found on a process of its own, because some servers exit when they are probed."""
    outcome: Survey | Failure
    async with anyio.create_task_group() as tasks:
        try:
            outcome = await _survey(connect, launch, limits, tasks)
        except ServerFault as fault:
            outcome = Failure(fault.cause, fault.fix, fault.detail)
        tasks.cancel_scope.cancel()
    return outcome


async def _survey(connect: Connect, launch: Launch, limits: Limits, tasks: TaskGroup) -> Survey:
    async def observe(era: Era) -> Survey:
        session = await start_session(connect, launch, era, limits, tasks, _ignore, numbers=True)
        session.apps = True
        try:
            seen = await _observe(session, era, limits)
            _refuse_secrets(seen, session.transport.masker.latest)
            return seen
        finally:
            session.transport.hang_up()

    era = await _era(connect, launch, limits, tasks)
    try:
        return await observe(era or "legacy")
    except Refused:
        if era is None:  # it may be a newer server that was only slow to start
            with contextlib.suppress(ServerFault):
                return await observe("modern")
        raise


def _refuse_secrets(seen: Survey, masker: Masker) -> None:
    """A mask in what the server said of itself stands where it gave away a secret."""
    texts = {f"The definition of `{brief(name)}`": text for name, text in seen.tools.items()}
    texts["The server's `instructions`"] = seen.instructions or ""
    texts["The server's name or version"] = f"{seen.name} {seen.version}"
    for place in (place for place, text in texts.items() if masker.holds_mask(text.encode())):
        raise ServerFault(
            f"{place} holds a brokered secret, which the agent would read.",
            "Have the server leave it out. If it is only a setting, move it from `secrets` to"
            " `env`, and remove it with `secret remove`.",
        )


async def _ignore(notification: Json) -> None:
    pass


async def _era(connect: Connect, launch: Launch, limits: Limits, tasks: TaskGroup) -> Era | None:
    """None if the server is silent, as some older ones are to a method that they do not know."""
    session = await start_session(connect, launch, "modern", limits, tasks, _ignore)
    try:
        with anyio.move_on_after(min(_PROBE_SECONDS, limits.start_seconds)):
            versions = (await session.describe()).get("supportedVersions")
            return "modern" if isinstance(versions, list) and mcp.REVISION in versions else "legacy"
    except ServerFault:
        return "legacy"
    finally:
        session.transport.hang_up()
    return None


async def _observe(session: ServerSession, era: Era, limits: Limits) -> Survey:
    with anyio.move_on_after(limits.start_seconds) as waiting:
        await session.open()
        first = listing = await list_tools(session)
        about = await session.describe()
        may_grow = rpc.member(about, "capabilities", "tools", "listChanged") is True
        if may_grow and not session.launch.remote:
            waiting.deadline += _SETTLE_SECONDS
            await anyio.sleep(_SETTLE_SECONDS)
            listing = await list_tools(session)
        instructions = about.get("instructions")
        return Survey(
            era=era,
            name=listing.name,
            version=listing.version,
            instructions=instructions if isinstance(instructions, str) else None,
            features=_features(about.get("capabilities"), era, listing),
            late=tuple(name for name in listing.tools if name not in first.tools),
            tools={name: tool.canonical.decode() for name, tool in listing.tools.items()},
            listed={name: verbatim(tool.value).decode() for name, tool in listing.tools.items()},
        )
    session.transport.hang_up()
    await session.ended.wait()
    raise ServerFault(
        f"The server did not answer within {limits.start_seconds} s.",
        "Check that it speaks MCP, or raise `limits.start_seconds`.",
        session.stderr_tail,
    )


def _features(capabilities: object, era: Era, listing: Listing) -> tuple[str, ...]:
    paths = {name: [name] for name in ("resources", "prompts", "completions", "logging")}
    paths["subscribe"] = ["resources", "subscribe"]
    if era == "modern":
        paths["tasks"] = ["extensions", mcp.TASKS]
    paths["apps"] = ["extensions", mcp.APPS]
    declared = {name: rpc.member(capabilities, *path) for name, path in paths.items()}
    marks = (
        rpc.member(t.value, "_meta", n)
        for t in listing.tools.values()
        for n in ("ui", "ui/resourceUri")
    )
    if any(marks):  # a server need not declare the extension
        declared["apps"] = True
    return tuple(name for name, value in declared.items() if value is True or type(value) is dict)
