"""What `wrap` prints: its plan, its failures and its result."""

import shlex

import click

from ecl_sidecar.admin.packages.known_servers import known_server
from ecl_sidecar.admin.wrap import secret_copies
from ecl_sidecar.admin.wrap.entries import ServerEntry
from ecl_sidecar.admin.wrap.migration import Migration, ServerPlan
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.admin.wrap.variables import unresolved
from ecl_sidecar.claim.launch import ITSELF
from ecl_sidecar.cli.common import warn
from ecl_sidecar.credentials import maskable_parts, too_weak_to_mask
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import visible, visible_lines


def print_plan(
    instance: Instance,
    user: AgentUser,
    migration: Migration,
    plan: ServerPlan,
    keep_env_files: bool,
) -> None:
    server, rows = plan.server, [("from", each.entry.title) for each in plan.conversions]
    home = instance.server_homes / plan.name
    if plan.is_new:
        package = f"npm {server.npm}" if server.npm else server.pypi and f"PyPI {server.pypi}"
        package = f"the image {server.image}" if server.image else package
        package = "a copy of its code" if server.copy else package
        rows.append(("installs", f"{package}, locked" if package else ""))
        registries = (server.registry or "", *(server.extra_registries or ()))
        rows += [("with", each) for each in server.with_packages or ()]
        rows += [("python", server.python or ""), *(("registry", each) for each in registries)]
        rows += [("volume", f"{v} at {k}") for k, v in (server.volumes or {}).items()]
        rows += [("runs", shlex.join(server.command)), ("program", server.program or "")]
        rows += [("args", shlex.join(server.args)), ("url", server.url or "")]
        rows += [("header", f"{name}: {value}") for name, value in server.headers.items()]
        rows += [("env", f"{name}={value}") for name, value in server.env.items()]
        for variable, value in plan.secrets.items():
            source = "moves to the broker"
            if unresolved(value):
                stored = migration.is_stored(plan.name, variable)
                source = "is the one already stored" if stored else "will be asked for"
            elif not maskable_parts(variable, value):
                rows.append(("note", too_weak_to_mask(variable)))
            rows.append(("secret", f"{variable} {source}"))
        rows += [("share", each) for each in server.share] + [("code", e) for e in server.code]
        for within in server.projects:
            folder = within.replace(ITSELF, "")
            one_in = f"the one in {within} that the client starts in"
            rows.append(("project", one_in if folder == within else f"{folder}, if started there"))
        rows.append(("cwd", server.cwd or ""))
        rows.append(("network", "" if server.url else ", ".join(server.hosts) or server.network))
        rows.append(("grant", server.grant or ""))
        if not (server.url or server.image or known_server(server)):
            places = dict.fromkeys(str(e) for e in (user.home, plan.conversions[0].cwd) if e)
            was = f"{', '.join(places)} or its package's folder"
            rows.append(("data", f"It will keep its data in {home}. Any in {was} stays there."))
            if not (server.projects or server.cwd or server.share):
                fix = f"--projects {shlex.quote(plan.conversions[0].entry.name)}=DIR"
                rows.append(("note", f"It sees no project. If it works on one, add {fix}."))
        if home.exists():
            rows.append(("note", f"It gets the files that an earlier server left in {home}."))
    rows += [("data", f"{e.direct} will be copied to {home / e.gateway}.") for e in plan.data]
    rows += [("note", note) for note in plan.notes]
    for each in plan.conversions:
        rows += [("note", note) for note in each.notes if plan.is_new]
        if each.env_lines and not keep_env_files:
            names = ", ".join(line.name for line in each.env_lines)
            rows.append(("note", f"{names} will be taken out of {each.env_file}."))
    click.secho(f"\n{plan.name}" + ("" if plan.is_new else " (already in the gateway)"), bold=True)
    for label, text in dict.fromkeys(rows):
        if text:
            click.echo(f"  {label:8}  {visible(text)}")


def print_failures(migration: Migration) -> bool:
    """Prints those since the last call, and returns whether there were any."""
    failures, migration.failures = migration.failures, []
    for entry, failure in failures:
        click.echo(f"\nNot wrapped: {entry.title}", err=True)
        click.echo(f"  {visible(f'{failure.cause} {failure.fix}'.strip())}", err=True)
        if failure.detail:
            click.echo(f"  It said:\n{visible_lines(failure.detail, '  | ')}", err=True)
    return bool(failures)


def print_wrapped(
    instance: Instance, user: AgentUser, entries: list[ServerEntry], notes: list[str]
) -> None:
    for note in notes:
        click.echo(visible(note))
    for entry in entries:
        click.echo(f"Wrapped {entry.title}.")
    for path in dict.fromkeys(each.path for each in entries):
        for repository in secret_copies.repositories_of(user, path)[:1]:
            warn(
                f"{path} is in the repository {repository}. It now names this machine's gateway,"
                " and any secret that was committed is still in the history."
            )
    if entries:
        click.echo(
            "A server that uses the client's model (sampling) lacks those tools until you give it"
            " `sampling = true` in the claim and review it."
        )
        names = ", ".join(dict.fromkeys(each.client.name for each in entries))
        click.echo(visible(f"Restart {names}. To undo this, run `{instance.command('unwrap')}`."))


def print_copies(copies: secret_copies.Copies) -> bool:
    if copies.found:
        warn("The agent can still read these copies. Delete them, or replace the secrets:")
    for path, labels in copies.found:
        warn(f"  {path}: {', '.join(labels)}")
    if copies.unsearched:
        warn(copies.shortfall)
    return bool(copies.found)
