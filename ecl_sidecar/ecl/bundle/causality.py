"""Stage 8 of EBMP2-068: the causal graph, each attempt's progress, and its obligations."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from ecl_sidecar.ecl import obligations
from ecl_sidecar.ecl.bundle.contents import AttemptHistory, BundleContents
from ecl_sidecar.ecl.ebmp import authorization, binding_invalid
from ecl_sidecar.ecl.findings import OBLIGATION_UNPROVEN, Finding, ranked, rule
from ecl_sidecar.ecl.models.ebmp import Event, Execution

_ACYCLIC = rule("bundle-causal-graph-acyclic", 210)
_PREDECESSOR_DIGEST = rule("bundle-predecessor-digest-valid", 220)
_CONTEXT = rule("bundle-causal-context-consistent", 225)
_SEQUENCE = rule("bundle-causal-sequence-monotonic", 230)
_TRANSITION = rule("execution-state-transition-valid", 240)
_DISCHARGED = rule("prerelease-obligations-discharged", 280)

_ENDINGS = {"succeeded", "failed", "partially_succeeded", "cancelled", "timed_out", "unknown"}
_NEXT_STATES = {  # EBMP2-065
    "not_started": {"prepared", "denied", "held", "challenged", "expired_before_release"},
    "prepared": {"released", "cancelled", "timed_out", "denied", "held", "expired_before_release"},
    "released": _ENDINGS | {"running"},
    "running": _ENDINGS | {"rolled_back", "compensated"},
}


def causal_findings(contents: BundleContents) -> list[Finding]:
    found = list(_edge_findings(contents))
    # A cycle of correct digests is impossible, so look for one only after a wrong digest.
    if any(finding.id == _PREDECESSOR_DIGEST for finding in found) and _has_cycle(contents):
        found.append(Finding(_ACYCLIC, "The causal predecessors form a cycle."))
    for history in contents.histories.values():
        found += _progress_findings(history, contents)
        for released in history.executions("execution_released"):
            found += _obligation_findings(released, history, contents)
    return ranked(found)


def _edge_findings(contents: BundleContents) -> Iterator[Finding]:
    for name, one in contents.by_id.items():
        later = one.signed.payload.workflow
        for edge in later.causal_predecessors:
            if edge.id not in contents.by_id:
                continue
            predecessor = contents.by_id[edge.id].signed
            earlier = predecessor.payload.workflow
            if edge.digest != predecessor.digest:
                yield Finding(_PREDECESSOR_DIGEST, f"{name} gives {edge.id} another digest.")
            if earlier.workflow_id == later.workflow_id:
                related = earlier.attempt <= later.attempt
                if earlier.sequence >= later.sequence:
                    yield Finding(_SEQUENCE, f"{name} is not sequenced after {edge.id}.")
            else:
                related = earlier.workflow_id == later.parent_workflow_id
            if not related or earlier.root_trace_id != later.root_trace_id:  # EBMP2-077
                yield Finding(_CONTEXT, f"{name} follows {edge.id} from another context.")


def _has_cycle(contents: BundleContents) -> bool:
    graph = {
        name: [edge.id for edge in one.signed.payload.workflow.causal_predecessors]
        for name, one in contents.by_id.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _progress_findings(history: AttemptHistory, contents: BundleContents) -> Iterator[Finding]:
    steps = sorted(
        (record.workflow.sequence, record.object_id, record.event.state)
        for record in history.events
        if isinstance(record.event, Execution)
    )
    for before, after in pairwise(state for _, _, state in steps):
        if after not in _NEXT_STATES.get(before, ()):
            yield Finding(_TRANSITION, f"An attempt goes from {before} to {after}.")

    consumed, released = history.reached("consumed"), history.reached("released")
    granted = authorization(history.response)
    if history.reached("succeeded") and not (consumed and released):  # EBMP2-055
        problem = "An attempt succeeded without a recorded consumption and release."
    elif released and not consumed and granted and granted.use_policy == "single_use":
        problem = "A single-use authorization was released without being consumed."  # EBMP2-074
    else:
        return
    # An absent predecessor could be the missing event.
    messages = [signed.payload for signed in (history.request, history.response) if signed]
    if not any(map(contents.absent_predecessors, [*messages, *history.events])):
        yield binding_invalid(problem)


def _obligation_findings(
    released: Event[Execution], history: AttemptHistory, contents: BundleContents
) -> Iterator[Finding]:
    """As the rule's registry entry says, a proof that fails has an error code of its own."""
    assert history.response, "Stage 7 refuses a release that has no admit."
    response = history.response.payload
    if problem := obligations.listing_problem(released, response):
        yield Finding(_DISCHARGED, problem)
    if problem := obligations.staleness_problem(released):
        yield Finding(OBLIGATION_UNPROVEN, problem)
    for entry in obligations.entries_of(released):
        proof = contents.by_id.get(entry.proof.reference)
        obligation = obligations.obligation_of(entry, response)
        if proof and obligation:
            problem = obligations.proof_problem(
                entry,
                proof.signed,
                proof.keys,
                obligation=obligation,
                request=history.request,
                response=response,
                latest_write=obligations.write_deadline(released),
            )
            if problem:
                misnamed = entry.proof.digest != proof.signed.digest
                yield Finding(_DISCHARGED if misnamed else OBLIGATION_UNPROVEN, problem)
