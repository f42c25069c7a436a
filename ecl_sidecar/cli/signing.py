"""The end of a review: suggest grants, show what would be signed, and ask."""

import sys
from collections import Counter
from typing import get_args

import click
import msgspec

from ecl_sidecar.admin.review.git_notes import git_notes
from ecl_sidecar.admin.review.scan import unasked_leak
from ecl_sidecar.admin.review.suggestions import suggestions_for
from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.claim.model import Grant, Tool
from ecl_sidecar.cli.common import warn
from ecl_sidecar.cli.lock_diff import changes
from ecl_sidecar.cli.review_summary import group_of
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

suggest_option = click.option(
    "--suggest", is_flag=True, help="Suggest grants for all tools that have none, even with --yes."
)
full_option = click.option("--full", is_flag=True, help="Show every new definition in full.")

Suggested = dict[tuple[str, str], Tool]


def conclude(review: Review, yes: bool, suggest: bool = False, full: bool = False) -> None:
    """Shows what would change, and signs it if the reviewer agrees."""
    attended = not yes and sys.stdin.isatty()
    _drop_suggestions_for_gone_tools(review)
    suggested = _suggest(review, attended, suggest) if attended or suggest else {}
    lock = review.proposal()
    lines = changes(review.instance, review.before, lock, full)
    if not lines and not review.differs(lock):
        click.echo("Nothing has changed since the last review.")
        return
    _show(review, lock, lines)
    if attended:
        lock = _ask(review, lock, suggested)
    elif not yes:
        raise Problem("Nothing was signed.", "Run it in a terminal, or accept with --yes.")
    review.accept(lock)
    warn_if_unrecorded(review)
    tools = (tool for name in review.seen for tool in lock.servers[name].tools.values())
    counts = ", ".join(f"{n} {group}" for group, n in sorted(Counter(map(group_of, tools)).items()))
    click.echo(f"Signed version {lock.version} of the lock." + (counts and f" Tools: {counts}."))


def warn_if_unrecorded(review: Review) -> None:
    if review.unrecorded:
        warn(
            f"The new lock is in force, but not yet in the evidence. {review.unrecorded}"
            " Mend that and run `status` before the next review."
        )


def _drop_suggestions_for_gone_tools(review: Review) -> None:
    """Such an entry would stop the review. Without it, a tool that comes back only asks."""
    claim = review.draft.claim
    for name, was in review.before.servers.items() if review.before else ():
        if name in review.seen and not (server := claim.servers[name]).grant:
            gone = was.tools.keys() - review.seen[name][1].tools.keys()
            definitions = {tool: was.tools[tool].definition for tool in gone}
            unstated = msgspec.structs.replace(server, tools={})
            for tool, controls in suggestions_for(unstated, definitions, attended=True).items():
                if server.tools.get(tool) == controls:
                    review.draft.drop("servers", name, "tools", tool)


def _suggest(review: Review, attended: bool, reviewed_too: bool) -> Suggested:
    """Writes the suggestions into the draft, so that what is shown is what would be signed."""
    claim, suggested = review.draft.claim, {}
    for name, (_, seen) in review.seen.items():
        was = None if reviewed_too else review.before and review.before.servers.get(name)
        tools = {tool: text for tool, text in seen.tools.items() if not (was and tool in was.tools)}
        for tool, controls in suggestions_for(claim.servers[name], tools, attended).items():
            suggested[name, tool] = controls
            if controls.grant != "ask":
                review.draft.control(name, tool, controls)
    return suggested


def _show(review: Review, lock: Lock, lines: list[str]) -> None:
    click.echo("\n".join(lines))
    for note in git_notes(review.instance, [lock.servers[name].launch for name in review.seen]):
        warn(note)
    if leak := unasked_leak(lock):
        warn(leak)


def _ask(review: Review, lock: Lock, suggested: Suggested) -> Lock:
    if any(each.grant != "ask" for each in suggested.values()):
        click.echo("\nGrants that you did not state are suggested, partly on each server's word.")
    choices = "y)es, n)o, f)ull text [SERVER]" + ", e)dit grants [SERVER]" * bool(suggested)
    while True:
        key, _, name = click.prompt(f"Sign this? {choices}", "n").strip().partition(" ")
        key, name = key.lower(), name.strip()
        if key in ("y", "yes") and not name:
            return lock
        if key in ("n", "no"):
            raise click.Abort
        if name and name not in review.seen:
            warn(f"The servers under review are {', '.join(review.seen)}.")
        elif key in ("f", "full"):
            click.echo("\n".join(changes(review.instance, review.before, lock, True, name)))
        elif key in ("e", "edit") and suggested:
            _edit(review, {k: each for k, each in suggested.items() if name in ("", k[0])})
            lock = review.proposal()
            _show(review, lock, changes(review.instance, review.before, lock))


def _edit(review: Review, suggested: Suggested) -> None:
    claim = review.draft.claim
    for (name, tool), controls in suggested.items():
        now, bounded = claim.servers[name].controls("tools/call", tool), controls.otherwise == "ask"
        default = "once" if bounded and now.otherwise == "ask" else now.grant
        choices = click.Choice([*get_args(Grant), *["once"] * bounded], case_sensitive=False)
        answer = click.prompt(f"{name} / {brief(tool)}", default, type=choices)
        if answer == "once":
            review.draft.control(name, tool, controls)
        elif answer != default:
            if bounded:
                review.draft.drop_bounds(name, tool)
            review.draft.grant(name, tool, msgspec.convert(answer, Grant))
