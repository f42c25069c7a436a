"""`export`: the archive as files that an auditor can verify offline."""

import contextlib
from collections import Counter
from collections.abc import Callable

import msgspec

from ecl_sidecar.audit import export_format
from ecl_sidecar.audit.export_format import BUNDLES, CHAIN, EARLIER, FOLDERS, POLICY, REPORT, Header
from ecl_sidecar.control.client import Client
from ecl_sidecar.control.messages import GetPage
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry, has_its_body
from ecl_sidecar.evidence.entries import Damaged, History
from ecl_sidecar.evidence.queries import Ends
from ecl_sidecar.evidence.state import pruned_before
from ecl_sidecar.evidence.summary import read_summary
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.private_folder import PrivateFolder, partial
from ecl_sidecar.wire import rpc

_NEW = "Export to a new folder."


def export_to(
    folder: PrivateFolder,
    instance: Instance,
    client: Client,
    ends: Ends,
    chosen: dict[str, str],
    advance: Callable[[], None],
) -> Counter[str]:
    """Counts the entries: `exported`, `pruned`, `left out`, `control` and `damaged`."""
    reference = to_json(read_trust_policy(instance).reference)
    header = Header(1, reference, ends.head, pruned_before(ends.state), chosen)  # type: ignore[arg-type]
    _check_reuse(folder, header, client)
    counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        chain = stack.enter_context(folder.replacing(CHAIN))
        chain.write(msgspec.json.encode(header) + b"\n")
        chain.flush()  # it marks the folder as an export, even one that is cut short
        inner = {name: stack.enter_context(folder.inner(name)) for name in (*FOLDERS, EARLIER)}
        folder.write(POLICY, instance.trust_policy_file.read_bytes())
        for path in instance.earlier_policies.glob("*.json"):
            inner[EARLIER].write(path.name, path.read_bytes())
        folder.remove(REPORT)  # it describes an earlier export
        for stored in client.entries(ends):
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
    records, record, bundle = export_format.files_of(History.of(summary.id, entry.body))
    inner[records].write(f"{summary.id}.json", record)
    inner[BUNDLES].write(f"{summary.id}.json", bundle)
    return "exported", not export_format.is_withheld(summary)


def _check_reuse(folder: PrivateFolder, header: Header, client: Client) -> None:
    """Refuses to update an earlier export if that would lose evidence or defeat a filter."""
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
        then = client.request(GetPage(length - 1))
        if not then or then[0].link.hex() != head.get("link"):
            raise Problem(
                f"The archive no longer holds the head of the export in {folder.path}.",
                "It was cut short or rewritten since. Keep that export, and use a new folder.",
            )
