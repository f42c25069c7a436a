"""`export`: the archive as files that a stranger can check."""

import contextlib
from collections import Counter
from collections.abc import Callable

import msgspec

from ecl_sidecar.audit import export_format
from ecl_sidecar.audit.export_format import BUNDLES, CHAIN, EARLIER, FOLDERS, POLICY, REPORT, Header
from ecl_sidecar.control.client import Line
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry, has_its_body, read_summary
from ecl_sidecar.evidence.entries import Damaged, Trail
from ecl_sidecar.evidence.queries import Ends, Stored
from ecl_sidecar.evidence.retention import pruned_before
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.private_folder import PrivateFolder, partial
from ecl_sidecar.wire import rpc

_NEW = "Export to a new folder."


def export_to(
    folder: PrivateFolder,
    instance: Instance,
    line: Line,
    ends: Ends,
    chosen: dict[str, str],
    advance: Callable[[], None],
) -> Counter[str]:
    """Counts the entries: `exported`, `pruned`, `left out`, `control` and `damaged`."""
    reference = read_trust_policy(instance).reference
    header = Header(1, reference, ends.head, pruned_before(ends.state), chosen)  # type: ignore[arg-type]
    _check_reuse(folder, header, line)
    counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        chain = stack.enter_context(folder.replacing(CHAIN))
        chain.write(msgspec.json.encode(header) + b"\n")
        chain.flush()  # it marks the folder as an export, even one that is cut short
        inner = {name: stack.enter_context(folder.inner(name)) for name in (*FOLDERS, EARLIER)}
        folder.write(POLICY, instance.trust_policy_file.read_bytes())
        for path in instance.earlier_policies.glob("*.json"):
            inner[EARLIER].write(path.name, path.read_bytes())
        folder.remove(REPORT)  # it would tell of an earlier export
        for stored in line.entries(ends):
            entry = stored.entry()
            try:
                status, with_body = _write_files(entry, header, inner)
                text = export_format.line_of(entry if with_body else entry._replace(body=None))
            except (ValueError, LookupError, TypeError, AttributeError, Damaged):
                status, text = "damaged", export_format.line_of(entry._replace(body=None))
            counts[status] += 1
            chain.write(text)
            advance()
    return counts


def _write_files(entry: Entry, header: Header, inner: dict[str, PrivateFolder]) -> tuple[str, bool]:
    """What to count the entry as, and whether the chain gets its body."""
    summary = read_summary(entry.summary)
    if not header.includes(summary):
        return "left out", False
    if entry.body is None and summary.at < header.pruned_before:
        return "pruned" if summary.kind == "call" else "control", False
    if entry.body is None or not has_its_body(entry):
        return "damaged", False
    if summary.kind != "call":
        return "control", True
    members, record, bundle = export_format.files_of(Trail.of(summary.id, entry.body))
    inner[export_format.folder_of(members)].write(f"{summary.id}.json", record)
    inner[BUNDLES].write(f"{summary.id}.json", bundle)
    return "exported", not export_format.is_withheld(summary)


def _check_reuse(folder: PrivateFolder, header: Header, line: Line) -> None:
    """An earlier export is brought up to date only if that loses nothing and shows nothing more."""
    names = folder.names()
    earlier = next((name for name in (CHAIN, partial(CHAIN)) if name in names), None)
    if earlier is None:
        if taken := names & {*FOLDERS, EARLIER, POLICY, REPORT}:
            raise Problem(f"{folder.path} already has {min(taken)}, and is not an export.", _NEW)
        return
    with folder.read(earlier) as file:
        before = export_format.read_header(file)
    if before.trust_policy.get("id") != header.trust_policy["id"]:
        raise Problem(f"{folder.path} holds an export of another gateway.", _NEW)
    if header.filter and header.filter != before.filter:
        raise Problem(f"{folder.path} holds an export that these filters do not cover.", _NEW)
    head = rpc.member(before.head, "head") or {}
    if isinstance(length := rpc.member(head, "length"), int):
        then: list[Stored] = line.ask("page", length - 1, kind=list[Stored])
        if not then or then[0].link.hex() != head.get("link"):
            raise Problem(
                f"The archive no longer holds the head of the export in {folder.path}.",
                "It was cut short or rewritten since. Keep that export, and use a new folder.",
            )
