"""`verify`: walking the archive, an export or loose files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ecl_sidecar.audit import chain_verifier, export_format
from ecl_sidecar.audit.chain_verifier import ChainVerifier, KeptHeads
from ecl_sidecar.audit.exchange_verifier import ChainedExchange, LooseFile, failed
from ecl_sidecar.audit.export_format import BUNDLES, CHAIN, EARLIER, FOLDERS, POLICY, Header
from ecl_sidecar.audit.parallel import Step, verify_all
from ecl_sidecar.audit.tally import CONTROL, LEFT_OUT, PRUNED, ChainStatus, Result, Tally
from ecl_sidecar.control.client import Client
from ecl_sidecar.control.messages import GetStatus, Status
from ecl_sidecar.ecl.findings import Finding
from ecl_sidecar.ecl.trust import Trust, TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry
from ecl_sidecar.evidence.queries import Ends
from ecl_sidecar.evidence.state import pruned_before
from ecl_sidecar.evidence.summary import Summary
from ecl_sidecar.keystore.keys import earlier_versions, load_policy
from ecl_sidecar.wire import rpc


def policies(
    path: Path, source: Path | None, trusted: Path | None
) -> tuple[TrustPolicy, list[TrustPolicy]]:
    """A trust policy and its earlier versions. Only those in `trusted` count in full (TP1-001).

    The policy's digest does not cover versions beside it or in `source`, so they add no key.
    """
    policy = load_policy(path)
    earlier = earlier_versions(trusted.glob("*.json"), policy) if trusted else []
    found = {*path.parent.glob(f"{EARLIER}/*.json")}
    if source:
        found |= {source / POLICY, *source.glob(f"{EARLIER}/*.json")}
    return policy, earlier + [each.within(policy) for each in earlier_versions(found, policy)]


def check_archive(
    client: Client, ends: Ends, trust: Trust, kept: KeptHeads | None, tally: Tally
) -> None:
    damage, status = client.damage(), client.request(GetStatus())
    if loss := status.archive_loss:
        detail = f"The archive cannot be used: {loss}. `ecl-sidecar status` says what to do."
        tally.add_finding("the archive", Finding(chain_verifier.ARCHIVE_LOST, detail))
    if damage.fault:  # the other findings name damage that is within an entry
        detail = f"The archive is not whole: {damage.describe()}."
        tally.add_finding("the archive", Finding(chain_verifier.ARCHIVE_DAMAGED, detail))
    verifier = ChainVerifier(ends.head, trust, pruned_before(ends.state), kept)
    misfiled = Finding(chain_verifier.EDITED, "The archive's index does not match the entry.")
    steps = (
        _step(verifier, stored.entry(), None, [] if stored.is_filed() else [misfiled])
        for stored in client.entries(ends)
    )
    verify_all(steps, trust, tally)
    found = list(verifier.end())
    if verifier.state != ends.state:
        detail = "The stored halts, approvals or prunings are not those that the chain records."
        found.append(Finding(chain_verifier.STATE_EDITED, detail))
    else:
        found += unarchived_calls(status)
    _conclude(verifier, found, tally, {})


def unarchived_calls(status: Status) -> Iterator[Finding]:
    """The calls that an intact chain may lack, because they never reached the archive."""
    for each in status.damaged:
        yield Finding(chain_verifier.UNSETTLED, f"{each.journal} is damaged: {each.reason}.")
    if (trouble := status.archive_problem) and status.unarchived != []:
        ids = ", ".join(each[:8] for each in status.unarchived or ())
        detail = f"The archive cannot be written: {trouble}." + f" It lacks {ids}." * bool(ids)
        yield Finding(chain_verifier.UNSETTLED, detail)


def check_export(
    folder: Path, trust: Trust, kept: KeptHeads | None, tally: Tally, *, accept_partial: bool
) -> None:
    """Nobody signs an export's filter, so what it leaves out passes only if the caller agrees."""
    with (folder / CHAIN).open("rb") as chain:
        header = export_format.read_header(chain)
        verifier = ChainVerifier(header.head, trust, header.pruned_before, kept)
        # Ids are all that grows with the export: about 100 bytes for each exchange.
        unmatched = {name: _names(folder / name) for name in FOLDERS}

        def steps() -> Iterator[Step]:
            for number, entry in enumerate(export_format.read_entries(chain), 2):
                if entry is None:
                    unread = failed(Finding(chain_verifier.EDITED, "The line cannot be read."))
                    yield Result(f"{CHAIN}:{number}", "invalid", unread), None
                else:
                    yield _step(verifier, entry, _Export(folder, header, unmatched), [])

        verify_all(steps(), trust, tally)
    stray = Finding(chain_verifier.EXTRA, "No entry of the chain accounts for this file.")
    for name, files in unmatched.items():
        for file in sorted(files):
            tally.add_finding(f"{name}/{file}", stray)
    if tally.totals[LEFT_OUT] and not accept_partial:
        detail = "A filter has left entries out. If you expected that, add --accept-partial."
        tally.add_finding(CHAIN, Finding(chain_verifier.PARTIAL, detail))
    _conclude(verifier, list(verifier.end()), tally, header.filter)  # type: ignore[arg-type]


def check_files(paths: Sequence[Path], trust: Trust | None, tally: Tally) -> None:
    """A record is checked with its bundle when both are named, as an export lays them out."""
    named = {Path(os.path.abspath(path)): path for path in paths}
    partners = {
        path: partner
        for whole, path in named.items()
        if whole.parent.name in FOLDERS[:2]
        and (partner := named.get(whole.parent.with_name(BUNDLES) / whole.name))
    }
    paired = set(partners.values())
    jobs = (LooseFile(path, partners.get(path)) for path in named.values() if path not in paired)
    verify_all(((Result(str(job.path), ""), job) for job in jobs), trust, tally)


def check_chainless(folder: Path, trust: Trust, tally: Tally) -> None:
    """For an export without a chain, which is acceptable only from another product."""
    files = [folder / name / file for name in FOLDERS for file in sorted(_names(folder / name))]
    check_files(files, trust, tally)
    if trust.policy.reference.id.startswith("urn:ecl-sidecar:"):
        tally.add_finding(CHAIN, Finding(chain_verifier.MISSING, "The export has lost its chain."))


def require_export(folder: Path) -> None:
    if not ((folder / CHAIN).is_file() or any(_names(folder / name) for name in FOLDERS)):
        raise Problem(f"{folder} is not an export.", "Name the folder above records/, or files.")


def size_of(paths: Sequence[Path]) -> int:
    """About how many results they will give, for the progress bar."""
    if not paths[0].is_dir():
        return len(paths)
    if not (paths[0] / CHAIN).is_file():
        return len(_names(paths[0] / BUNDLES))
    with (paths[0] / CHAIN).open("rb") as chain:
        length = rpc.member(export_format.read_header(chain).head, "head", "length")
    return length if isinstance(length, int) else 0


class _Export(NamedTuple):
    folder: Path
    header: Header
    unmatched: dict[str, set[str]]

    def take_files(self, summary: Summary) -> bool:
        """Whether the export has any file of that exchange. A second record stays unmatched."""
        name = f"{summary.id}.json"
        records = [each for each in FOLDERS[:2] if name in self.unmatched[each]][:1]
        held = records + [BUNDLES] * (name in self.unmatched[BUNDLES])
        for each in held:
            self.unmatched[each].remove(name)
        return bool(held)


def _names(folder: Path) -> set[str]:
    """Plain files only, so that no link, pipe or device in a stranger's folder is opened."""
    if not folder.is_dir():
        return set()
    with os.scandir(folder) as entries:
        held = [each for each in entries if not each.name.startswith(".")]
        if odd := next((each for each in held if not each.is_file(follow_symlinks=False)), None):
            raise Problem(f"{odd.path} is not a plain file.", "Move it away, or export again.")
        return {each.name for each in held}


def _step(
    verifier: ChainVerifier, entry: Entry, export: _Export | None, more: list[Finding]
) -> Step:
    summary, found = verifier.step(entry)
    subject = f"entry {entry.position}" + (f" ({summary.id[:8]})" if summary else "")
    is_call = summary is not None and summary.kind == "call"
    has_files = bool(export and summary and is_call and export.take_files(summary))
    status, job = CONTROL, None
    if summary is None:
        pass
    elif is_call and (entry.body is not None or has_files):
        job = ChainedExchange(summary, entry.body, export.folder if export else None)
        if entry.body is None and not (
            export_format.is_withheld(summary) or verifier.accept_as_pruned(summary)
        ):
            found.append(Finding(chain_verifier.BODY_MISSING, "Its body is not in the chain."))
    elif entry.body is not None:
        pass
    elif export and not export.header.includes(summary):
        status = LEFT_OUT
    elif verifier.accept_as_pruned(summary):
        status = PRUNED if is_call else CONTROL
    else:
        found.append(
            Finding(chain_verifier.BODY_MISSING, "Its body is gone, and no pruning covers it.")
        )
    if found := found or more:
        report = replace(failed(found[0]), secondary=tuple(found[1:]))
        return Result(subject, "invalid", report, summary), None
    return Result(subject, status, None, summary), job


def _conclude(
    verifier: ChainVerifier, found: list[Finding], tally: Tally, chosen: dict[str, str]
) -> None:
    for finding in found:
        tally.add_finding("the chain", finding)
    tally.loss = verifier.loss
    head = f"{verifier.length}:{verifier.link.hex()}"
    kept = verifier.last_kept and "{}:{}".format(*verifier.last_kept)
    tally.chain = ChainStatus(not tally.chain_is_broken, head, verifier.head, kept, chosen)
