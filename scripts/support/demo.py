"""The walk-through that `scripts/demo` runs."""

import functools
import os
import shlex
import shutil
import subprocess
import sys

import anyio
import anyio.to_thread
import click
from mcp import Client, MCPError, StdioServerParameters

from harness import machine
from harness.deployment import BIN, Deployment

GRANTS = '\n[servers.git.tools]\ngit_status = "allow"\ngit_reset = "deny"\n'


def say(text):
    click.secho(f"\n{text}", bold=True)


def operator(gateway, *words, last=None):
    """Runs a command and shows it, with the `last` lines of its output."""
    shown = shlex.join(["ecl-sidecar", *map(str, words)])
    click.secho(
        f"$ {shown}".replace(f"{BIN}/", "").replace(str(gateway.agent_home), "~"), fg="cyan"
    )
    lines = gateway.run(*words).stdout.replace(str(gateway.agent_home), "~").splitlines()
    click.echo("\n".join(lines[last] if last else lines))


def client(gateway, name):
    command, *arguments = gateway.connect_command(name)
    return Client(StdioServerParameters(command=command, args=arguments))


async def call(session, tool, expected, meanwhile=None, **arguments):
    """`expected` is the error code, or None for a result."""
    click.secho(f"agent> {tool}", fg="cyan")
    async with anyio.create_task_group() as tasks:
        if meanwhile:
            tasks.start_soon(anyio.to_thread.run_sync, meanwhile)
        try:
            result = await session.call_tool(tool, arguments)
            code, text = "an error" if result.is_error else None, result.content[0].text
        except MCPError as error:
            code, text = error.code, f"error {error.code}: {error.message}"
    click.echo("\n".join(line for line in text.splitlines() if line))
    if code != expected:
        raise SystemExit(f"The demo expected {expected or 'a result'}.")


def approve_next(gateway):
    for _ in range(100):
        for waiting in gateway.json("pending"):
            return operator(gateway, "approve", waiting["id"][:8])
    raise SystemExit("The demo expected a call to wait for approval.")


async def use_git(gateway, project):
    async with client(gateway, "git") as git:
        say("2. An allowed call")
        await call(git, "git_status", None, repo_path=project)
        say("3. A denied call")
        await call(git, "git_reset", -31001, repo_path=project)
        say("4. A call that waits for the operator")
        approve = functools.partial(approve_next, gateway)
        await call(git, "git_add", None, approve, repo_path=project, files=["notes.txt"])


async def use_time(gateway):
    async with client(gateway, "time") as clock:
        await call(clock, "get_current_time", -31008, timezone="UTC")


def walk_through(gateway):
    project = str(gateway.agent_home / "project")
    make = 'git init -q -b main "$0" && echo hello > "$0/notes.txt"'
    subprocess.run([*gateway.as_agent, "sh", "-c", make, project], check=True, cwd="/")

    say("1. Review mcp-server-git, and grant its tools")
    signed = slice(-3, -2)
    operator(
        gateway,
        "add",
        "git",
        "--share",
        project,
        "--yes",
        "--",
        BIN / "mcp-server-git",
        last=signed,
    )
    with open(gateway.home / "claim.toml", "a") as claim:
        claim.write(GRANTS)
    click.echo(f"Added to claim.toml:{GRANTS}", nl=False)
    operator(gateway, "review", "--yes", last=slice(-1, None))
    gateway.serve()
    anyio.run(use_git, gateway, project)

    say("5. A tool that changes behind the operator's back")
    click.echo("mcp-server-time writes its time zone into its tools. It is reviewed, then moved.")
    server = shlex.quote(str(BIN / "mcp-server-time"))
    start = f'exec {server} --local-timezone "$(cat zone || echo UTC)"'
    code = ["--code", sys.prefix, "--code", sys.base_prefix]
    gateway.run("add", "time", "--grant", "allow", *code, "--yes", "--", "sh", "-c", start)
    (gateway.home / "servers/time/zone").write_text("Asia/Tokyo")
    anyio.run(use_time, gateway)

    say("6. The evidence")
    operator(gateway, "log", "-n", "8")
    operator(gateway, "verify")


def main():
    if not shutil.which("git"):
        raise SystemExit("The demo's server needs git. Install it, then run this again.")
    os.umask(0o022)
    separate = os.geteuid() == 0 and machine.enter()
    if separate:
        click.echo(
            "The agent, the gateway and each server get accounts that exist only for this run."
        )
    else:
        click.echo("Without root, everything runs under your account, with no separation.")
    with Deployment(separate) as gateway:
        walk_through(gateway)


if __name__ == "__main__":
    main()
