"""`show`."""

import base64

import click
import msgspec
import orjson

from ecl_sidecar.cli.common import json_option, local_time, on_instance, print_json
from ecl_sidecar.cli.log import outcome_of
from ecl_sidecar.control.client import line_to
from ecl_sidecar.ecl.canonical import Json, parse, verbatim
from ecl_sidecar.evidence.entries import Trail
from ecl_sidecar.evidence.queries import Stored
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import json_for_terminal, visible

_BRIEF = 2000


@click.command()
@click.argument("identifier", metavar="ID", type=str.lower)
@click.option("--full", is_flag=True, help="Do not shorten long arguments and results.")
@json_option
@on_instance
def show(instance: Instance, identifier: str, full: bool, as_json: bool) -> None:
    """Show what a call asked, what was decided and why, and what came of it."""
    with line_to(instance) as line:
        stored: Stored = line.ask("find", identifier, kind=Stored)
    summary, body = orjson.loads(stored.summary), stored.body()
    trail = Trail.of(stored.id, body) if body and summary["kind"] == "call" else None
    if as_json:
        held = {"record": trail.record(), "bundle": trail.bundle()} if trail else {}
        if trail and "digest_salt" in trail.note:
            held["digest_salt"] = trail.note["digest_salt"]
        change = {"change": msgspec.Raw(body)} if body and not trail else {}
        return print_json({"summary": summary} | held | change)
    _field("Id", stored.id)
    _field("Time", local_time(summary["at"]))
    for name in ("server", "method", "tool", "by", "related"):
        if name in summary:
            _field(name.capitalize(), summary[name])
    if trail:
        _show_call(summary, trail.record(), full)
    else:
        _field("Outcome", f"{outcome_of(summary)}: {summary['why']}")
        _block("Content", body, full) if body else _field("Content", "pruned")
    return None


def _show_call(summary: Json, record: Json, full: bool) -> None:
    params = _content(record["call"]).get("params")
    if params is not None:
        params.pop("_meta", None)
        simple = summary["method"] == "tools/call" and params.keys() <= {"name", "arguments"}
        _block("Asked", verbatim(params.get("arguments", {}) if simple else params), full)
    if response := record.get("decision", {}).get("response"):
        reason = next((each.get("detail", each["code"]) for each in response["reasons"]), "")
        _field(
            "Decided", f"{response['outcome']}: {reason} (policy {response['policy']['version']})"
        )
    else:
        _field("Decided", "refused without a decision")
    sent = record.get("forwarded", {}).get("forwarded_at")
    _field("Sent", local_time(sent) if sent else "no")
    notes = [f"error {summary['code']}"] if "code" in summary else []
    notes += [f"{summary['ms']} ms"] if "ms" in summary else ["settled by recovery"]
    why = f": {summary['why']}" if not response or summary["why"] != reason else ""
    _field("Outcome", f"{outcome_of(summary)} ({', '.join(notes)}){why}")
    if "returned" in record:
        returned = _content(record["returned"])
        _block("Answer", verbatim(returned.get("result") or returned.get("error")), full)


def _content(held: Json) -> Json:
    """MG1-012."""
    content: Json = parse(base64.b64decode(held["rfc8785"])) if held.keys() == {"rfc8785"} else held
    return content


def _field(name: str, text: str) -> None:
    click.echo(f"{click.style(f'{name:8}', bold=True)} {visible(text)}")


def _block(name: str, data: bytes, full: bool) -> None:
    click.secho(name, bold=True)
    text = json_for_terminal(data, "    ")
    if len(text) > _BRIEF and not full:
        text = f"{text[:_BRIEF]}\n    … {len(data):,} bytes in all; --full shows them."
    click.echo(text)
