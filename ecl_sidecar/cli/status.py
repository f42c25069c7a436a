"""`status`."""

import contextlib
import itertools
from collections.abc import Iterator

import click
import msgspec

from ecl_sidecar.admin.review.pins import rules_news
from ecl_sidecar.admin.review.workflow import lock_in_force
from ecl_sidecar.admin.trust import key_warnings
from ecl_sidecar.claim.model import MIB
from ecl_sidecar.claim.parser import read_claim
from ecl_sidecar.cli.archive_trouble import archive_trouble
from ecl_sidecar.cli.common import (
    json_option,
    local_time,
    on_instance,
    print_json,
    print_table,
    warn,
)
from ecl_sidecar.clock import Clock
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.client import open_client
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance

_LOW_SHARE, _LOW_BYTES, _PLENTY_BYTES = 0.1, 1024 * MIB, 20 * 1024 * MIB
_MOST_LISTED = 10
_UNITS = {
    "memory_mib": "MiB of memory",
    "processes": "processes",
    "temp_mib": "MiB in /tmp",
    "home_mib": "MiB of home",
    "output_mib_per_second": "MiB/s of output",
}


@click.command()
@json_option
@on_instance
def status(instance: Instance, as_json: bool) -> None:
    """Show the servers, and whatever needs a person."""
    with open_client(instance) as client:
        state = client.request(api.GetStatus())
        try:
            trouble = archive_trouble(instance, state, client.damage())
        except Problem as problem:
            trouble = problem
    attention = [*_of_the_claim(instance), *_attention(instance, state)]
    attention += [str(trouble)] if trouble else []
    if as_json:
        return print_json(msgspec.structs.asdict(state) | {"attention": attention})
    running = "running" if state.serving else "not running"
    click.echo(
        f"The gateway for {instance.agent.name} is {running}. Lock version {state.lock_version}."
    )
    if instance.same_account:
        warn("It is a trial: everything runs under one account.")
    rows = [
        [each.name, each.account or "-"]
        + [str(each.grants.count(grant)) for grant in ("allow", "ask", "deny")]
        + [str(each.connections)]
        for each in state.servers
    ]
    if rows:
        print_table([("SERVER", "ACCOUNT", "ALLOW", "ASK", "DENY", "CONNECTIONS"), *rows])
    else:
        click.echo(
            f"It has no servers. Add one: {instance.command('add', 'NAME', '--', 'COMMAND')}"
        )
    for text in _limits(instance, state):
        click.echo(text)
    for text in attention:
        warn(text)
    return None


def _limits(instance: Instance, state: api.Status) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for server in state.servers:
        if text := ", ".join(f"{size} {_UNITS[key]}" for key, size in server.limits.items()):
            alike.setdefault(text, []).append(server.name)
    for text, names in alike.items():
        yield f"Limits of {', '.join(names)}: {text}."
    if alike and state.control_groups:
        yield "The kernel enforces the memory limits, with a control group for each connection."
    elif alike and state.serving and not instance.same_account:
        yield "Memory is checked once a second, since systemd gave the gateway no control group."


def _of_the_claim(instance: Instance) -> Iterator[str]:
    try:
        claim, lock = read_claim(instance.claim_file), lock_in_force(instance)
    except PermissionError:  # an operator who is not root
        return
    except (Problem, OSError) as problem:
        yield str(problem)
        return
    if lock:
        yield from rules_news(instance, lock)
    if lock and claim != lock.claim:
        yield f"The claim has edits that are not in force. Run `{instance.command('review')}`."


def _attention(instance: Instance, state: api.Status) -> Iterator[str]:
    run = instance.command
    if halt := state.halted:
        yield f"Halted by {halt.by} at {local_time(halt.at)}. To lift it: `{run('resume')}`."
    if state.lock_problem:
        yield f"Every call is refused. {state.lock_problem}"
    for server in state.servers:
        if server.problem:
            yield f"{server.name}: {server.problem} Run `{run('review', server.name)}`."
        if at := server.limit_reached_at:
            yield f"{server.name}, at {local_time(at)}: {server.limit_reached}"
    if state.pending:
        yield f"Calls waiting for approval: {state.pending}. Run `{run('watch')}`."
    for (name, until), same in itertools.groupby(state.standing, lambda a: (a.server, a.until)):
        tool, *others = (each.tool for each in same)
        which = f"{len(others) + 1} tools of {name} are" if others else f"{name} / {tool} is"
        yield f"{which} approved until {local_time(until)}."
    for each in state.unknown[-_MOST_LISTED:]:
        short = each.id[:8]
        yield (
            f"The outcome of {short} ({each.server} / {each.tool}) is unknown."
            f" Find out what it did, then run `{run('acknowledge', short)}`."
        )
    if len(state.unknown) > _MOST_LISTED:
        yield f"More outcomes are unknown. Run `{run('log', '--outcome', 'unknown')}`."
    if state.quarantined:
        yield f"Results held: {len(state.quarantined)}. Run `{run('quarantine', 'list')}`."
    for damaged in state.damaged:
        yield f"The journal {damaged.journal} is damaged, and kept: {damaged.reason}."
    if problem := state.checkpoint_problem:
        yield f"A loss of the archive could go unnoticed. Its checkpoint is not written: {problem}."
    if state.archive_problem and not state.archive_loss:
        yield f"The archive cannot be written: {state.archive_problem}."
    if problem := state.telemetry_problem:
        yield f"The telemetry waits, and what it has not sent is not pruned. {problem}"
    if state.telemetry_lost:
        yield f"The telemetry is incomplete: {state.telemetry_lost}."
    for asked in state.requested_changes[-_MOST_LISTED:]:
        yield f"Waiting for a second operator since {local_time(asked.at)}: {asked.why}"
    with contextlib.suppress(Problem, OSError):  # `lock_problem` has it
        yield from key_warnings(instance, Clock().wall())
    free = state.free_bytes
    if free < _LOW_BYTES or free < min(state.disk_bytes * _LOW_SHARE, _PLENTY_BYTES):
        yield (
            f"Only {free // MIB:,} MiB is free for evidence, and calls stop when it runs out."
            " Make room, or set `evidence.keep_days` in the claim."
        )
