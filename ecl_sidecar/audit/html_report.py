"""The HTML report: one file that needs no network, and runs only its own script."""

import base64
import hashlib
import os
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from msgspec.structs import asdict

from ecl_sidecar.audit import tally as tallying
from ecl_sidecar.audit import verify
from ecl_sidecar.audit.changes import describe_changes
from ecl_sidecar.audit.export_format import CHAIN, REPORT, read_entries
from ecl_sidecar.audit.tally import Result, Tally
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.instance import Instance
from ecl_sidecar.private_folder import PrivateFolder
from ecl_sidecar.text import visible

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src '{style_hash}'; script-src '{script_hash}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Evidence report</title>
<style>{style}</style>
{body}
"""


def write_report(folder: PrivateFolder, instance: Instance, advance: Callable[[], None]) -> str:
    """Verifies the export as an auditor would, writes the page, and returns the verdict."""
    export = Path(f"/proc/{os.getpid()}/fd/{folder.descriptor}")
    policies = verify.policies(instance.trust_policy_file, None, instance.earlier_policies)
    trust = Trust(*policies, Clock().wall())
    body, style, script = (
        (resources.files(__package__) / "report" / name).read_text("utf-8")
        for name in ("body.html", "style.css", "script.js")
    )
    hashes = {"style_hash": _hash(style), "script_hash": _hash(script)}
    with (export / CHAIN).open("rb") as chain:
        changes = describe_changes(read_entries(chain))
    escaped = set(changes.values())
    words: dict[str, int] = {}
    left_out = 0

    def word(text: str | None) -> int:
        """The index of a text in a shared table, since most texts repeat."""
        return words.setdefault(text or "", len(words))

    with folder.replacing(REPORT) as page:

        def row(result: Result) -> None:
            nonlocal left_out
            advance()
            if (summary := result.summary) is None:
                return
            if (result.status, summary.kind) == (tallying.LEFT_OUT, "call"):
                left_out += 1
                return
            finding = result.report.primary if result.report else None
            # An approved call has two attempts, and its outcome is that of the last.
            levels = result.report.evidence_levels.values() if result.report else ()
            texts = (
                summary.kind,
                summary.server,
                summary.tool or summary.method,
                summary.read_back or summary.outcome,
                changes.get(summary.id, summary.why),
                result.status,
                finding and f"{finding.id}: {finding.detail}",
                ["none", *levels][-1] if result.status != "invalid" else "none",
            )
            page.write(_data([instant(summary.at) // SECOND, summary.id, *map(word, texts)]) + b",")

        page.write(_PAGE.format(style=style, body=body, **hashes).encode())
        page.write(b'<script type="application/json" id="data">{"rows":[')
        tally = Tally(row)
        verify.check_export(export, trust, None, tally, accept_partial=True)
        found = tallying.run_report(tally, trust, from_export=True)
        about = asdict(found) | {
            "results": [],
            "agent": instance.agent.name,
            "gateway": instance.urn,
            "examined": tally.examined,
            "left_out": left_out,
            "notes": [*map(visible, tallying.counted(tally.notes, tally.examined)[:20])],
            "findings": [
                visible(f"{each.subject}: {each.report.primary.id}: {each.report.primary.detail}")
                for each in tally.listed
                if each.summary is None and each.report and each.report.primary
            ],
        }
        page.write(
            b'null],"words":%b,'
            % _data([each if each in escaped else visible(each) for each in words])
        )
        page.write(b'"about":%b}</script>\n<script>%b</script>\n' % (_data(about), script.encode()))
    return tally.verdict


def _data(value: object) -> bytes:
    """With no `<`, nothing can end the element that holds it."""
    return verbatim(value).replace(b"<", rb"\u003c")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
