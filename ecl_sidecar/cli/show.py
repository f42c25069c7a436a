"""`show`."""

import base64
from collections.abc import Iterator

import click
import msgspec
from msgspec.structs import replace

from ecl_sidecar.admin.review.missing_access import missing_access
from ecl_sidecar.admin.review.workflow import lock_in_force
from ecl_sidecar.claim.adaptation import decoded
from ecl_sidecar.cli.common import json_option, local_time, on_instance, print_json
from ecl_sidecar.cli.log import outcome_of
from ecl_sidecar.cli.logs import quoted
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.client import open_client
from ecl_sidecar.ecl.canonical import Json, parse, verbatim
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.refusals import Cause
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.evidence.entries import History
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.evidence.summary import Summary, read_summary
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import json_for_terminal, visible
from ecl_sidecar.wire import rpc
from ecl_sidecar.wire.numbers import positions_of

_BRIEF, _STDERR_LINES = 2000, 20
_LAG_NS = 200_000_000
"""Standard error is read apart from the answer, so it may come a little later."""


@click.command()
@click.argument("identifier", metavar="ID", type=str.lower)
@click.option("--full", is_flag=True, help="Do not shorten long arguments and results.")
@json_option
@on_instance
def show(instance: Instance, identifier: str, full: bool, as_json: bool) -> None:
    """Show what a call asked, what was decided and why, and what came of it."""
    with open_client(instance) as client:
        stored = client.request(api.FindEntry(identifier))
    summary, body = read_summary(stored.summary), stored.body()
    history = History.of(stored.id, body) if body and summary.kind == "call" else None
    if as_json:
        held: Json = {"record": history.record(), "bundle": history.bundle()} if history else {}
        if history and history.note.digest_salt:
            held["digest_salt"] = history.note.digest_salt
        change = {"change": msgspec.Raw(body)} if body and not history else {}
        return print_json({"summary": summary} | held | change)
    _field("Id", stored.id)
    _field("Time", local_time(summary.at))
    names = ("Server", "Method", "Tool", "By", "Related")
    values = (summary.server, summary.method, summary.tool, summary.by, summary.related)
    for name, value in zip(names, values, strict=True):
        if value is not None:
            _field(name, value)
    if history:
        _show_call(summary, history, full)
        _show_failure(instance, summary, history)
    else:
        _field("Outcome", f"{outcome_of(summary)}: {summary.why}")
        _block("Content", body, full) if body else _field("Content", "pruned")
    return None


def _show_call(summary: Summary, history: History, full: bool) -> None:
    record = history.members()
    for folder in _project(history):
        _field("Project", folder)
    params = _content(record.call).get("params")
    if params is not None:
        params.pop("_meta", None)
        if summary.method == "tools/call" and record.tool_definition:
            params = decoded(params, positions_of(_content(record.tool_definition)))
        simple = summary.method == "tools/call" and params.keys() <= {"name", "arguments"}
        _block("Asked", verbatim(params.get("arguments", {}) if simple else params), full)
    signed = history.signed("decision_response")
    if signed and isinstance(response := signed.payload, DecisionResponse):
        reason = next((each.detail or each.code for each in response.reasons), "")
        _field("Decided", f"{response.outcome}: {reason} (policy {response.policy.version})")
    else:
        _field("Decided", "refused without a decision")
    _field("Sent", local_time(record.forwarded.forwarded_at) if record.forwarded else "no")
    notes = [f"error {summary.code}"] if summary.code else []
    notes += [f"{summary.ms} ms"] if summary.ms is not None else ["settled by recovery"]
    why = f": {summary.why}" if not signed or summary.why != reason else ""
    _field("Outcome", f"{outcome_of(summary)} ({', '.join(notes)}){why}")
    if record.returned_at:
        returned = _content(record.returned or record.server_response)
        _block("Answer", verbatim(returned.get("result") or returned.get("error")), full)


def _show_failure(instance: Instance, summary: Summary, history: History) -> None:
    """For a call that failed at its server: what may be why. None of this is evidence."""
    record = history.members()
    answer = _content(record.returned or record.server_response) if record.returned_at else {}
    failed = "result" not in answer or rpc.member(answer, "result", "isError") is True
    reached = record.forwarded or summary.code == Cause.UNREVIEWED_CHANGE.code  # or cannot start
    if not (summary.server and failed and reached):
        return
    start = instant(summary.at)
    end = start + (summary.ms or 0) * 1_000_000 + _LAG_NS
    refusals = Filter(
        server=summary.server, outcome="egress-refused", since=summary.at, until=timestamp(end)
    )
    with open_client(instance) as client:
        written = client.request(api.ReadStderr(summary.server, _STDERR_LINES, (start, end)))
        said = [row.why for row in client.request(api.ListLog(refusals))]
    for each in written:
        click.secho("Standard error by then", bold=True)
        click.echo(quoted(each))
    if (lock := lock_in_force(instance)) and (server := lock.servers.get(summary.server)):
        launch = replace(server.launch, share=(*server.launch.share, *_project(history)))
        asked = [*_strings(rpc.member(_content(record.call), "params", "arguments"))]
        said += [*_strings(answer), *(each.text for each in written)]
        for missing, command in missing_access(instance, launch, asked, said):
            _field(
                "Missing", f"{missing} If it should have that: {command}" if command else missing
            )


def _project(history: History) -> list[str]:
    request = history.signed("decision_request")
    if request and isinstance(request.payload, DecisionRequest):
        return list(request.payload.constraints.get("project", ()))
    return []


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _content(held: Json) -> Json:
    """Decodes MCP content as a record holds it (MG1-012)."""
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
