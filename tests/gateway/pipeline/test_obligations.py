"""MG1-013. A test named `test_matrix_…` is that row of the standard's matrix for gateways."""

import json
from unittest import mock

import pytest

from ecl_sidecar.ecl.dcmp import APPROVAL_OBLIGATION, WITNESS_OBLIGATION
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore import keys
from harness.client import PATIENCE, code_of, eventually, text_of
from harness.exchanges import digest, extension
from harness.parties import Party, opened, trusting
from harness.rig import CLAIM, Rig

DECIDER = Party("decider", "decision-response")
OBSERVER = Party("observer", "observation")
APPROVALS = Party("approvals", "evidence-event", "approval")
UNLISTED = Party("unlisted", "observation")
CLERK = Party("clerk", "evidence-event")
PREPARE = trusting(DECIDER, OBSERVER, APPROVALS, UNLISTED, CLERK)
STATE, MANAGER = "urn:test:state", "urn:test:manager"


def obligation(name, kind, value):
    return {"id": f"urn:test:{name}", "type": kind, "value": value} | {
        "satisfaction": "before_release"
    }


WITNESS = obligation("witness", WITNESS_OBLIGATION, STATE)
APPROVAL = obligation("approval", APPROVAL_OBLIGATION, {"approver": MANAGER})
LOCAL = f"""
[obligations."{APPROVAL_OBLIGATION}"]
verifier = "approval"
approvers = {{ "{MANAGER}" = "root" }}
"""


def deferring(uri, **more):
    result = {"outcome": "required_before_release", "reference": {"uri": uri}} | more
    return [extension("ecl.ext.consequence-coupling.v1", {"witness_result": result}, True)]


class Bench:
    """A gateway whose decisions and proofs all come over TLS."""

    def __init__(self, service, authority):
        self.service, self._ca = service, authority.ca_file
        self.decision = self._table("decision", "decide", f'principal = "{DECIDER.id}"')
        self.witness = self.source(WITNESS_OBLIGATION, "witness", OBSERVER)
        self.approval = self.source(APPROVAL_OBLIGATION, "approval", APPROVALS)
        self.rig = Rig(CLAIM + self.decision + self.witness + self.approval, prepare=PREPARE)
        service.answers["/witness"] = lambda asked: OBSERVER.witness(asked, self.now())
        service.answers["/approval"] = lambda asked: APPROVALS.approve(asked, self.now())

    def _table(self, name, path, more):
        return f'[{name}]\nurl = "{self.service.url}/{path}"\nca_file = "{self._ca}"\n{more}\n'

    def source(self, kind, verifier, party):
        more = f'verifier = "{verifier}"\nissuers = ["{party.id}"]\nmax_age_seconds = 30'
        return self._table(f'obligations."{kind}"', verifier, more + "\ntimeout_seconds = 60")

    def now(self):
        return self.rig.clock.wall()

    def declare(self, tables):
        self.rig.review(CLAIM + self.decision + tables)

    def admits(self, *obligations, more=()):
        self.service.answers["/decide"] = lambda request: DECIDER.decide(
            opened(request), self.now(), obligations=obligations, more=more
        )

    def refuses(self, state="cancelled", code=-31010):
        """Makes a call, and returns what the operator is told of its refusal."""
        sent = len(self.rig.server.received)
        assert code_of(self.rig.call()) == code
        assert len(self.rig.server.received) == sent
        last = self.rig.last()
        assert last.terminal["state"] == state
        assert ("prepared" in last.record) == (state == "cancelled")
        return last.summary["why"]


@pytest.fixture
def bench(service, authority):
    made = Bench(service, authority)
    made.admits(WITNESS)
    with made.rig:
        yield made


def entries(evidence):
    return evidence.record["obligation_discharge"]["obligations"]


def test_matrix_a_valid_proof_of_each_obligation_and_of_the_deferred_witness(bench):
    bench.admits(WITNESS, APPROVAL, more=deferring(STATE))
    assert text_of(bench.rig.call(text="hi")) == "hi"
    listed = entries(bench.rig.last())
    assert [each["obligation_id"] for each in listed] == [WITNESS["id"], APPROVAL["id"], STATE]
    assert listed[0]["proof"] == listed[2]["proof"]
    assert {instant(each["fresh_until"]) for each in listed} == {bench.now() + 30 * SECOND}
    assert bench.service.paths() == ["/decide", "/approval", "/witness"]


def test_matrix_the_bundle_carries_each_proof(bench):
    bench.admits(WITNESS, APPROVAL)
    bench.rig.call()
    last = bench.rig.last()
    bundle, (witness, approval) = last.history.bundle(), entries(last)
    for part, entry, kind in (
        ("observations", witness, "verification"),
        ("envelopes", approval, "human_intervention"),
    ):
        (proof,) = [
            one for one in map(opened, bundle[part]) if one.id == entry["proof"]["reference"]
        ]
        assert (digest(proof.data), proof.payload.event_type) == (entry["proof"]["digest"], kind)
    (discharge,) = last.record["released"]["extensions"]
    assert discharge["critical"] and discharge["value"] == last.record["obligation_discharge"]
    assert "prerelease-obligations-discharge-recorded" in last.report.established
    assert "prerelease-obligations-met" in last.report.unchecked


def test_matrix_a_deferred_witness_that_no_obligation_names(bench):
    bench.admits(APPROVAL, more=deferring(STATE, source=OBSERVER.id))
    assert text_of(bench.rig.call(text="hi")) == "hi"
    asked = bench.service.seen[-1][2]["obligation"]
    assert (asked["id"], asked["value"], asked["type"]) == (STATE, STATE, WITNESS_OBLIGATION)
    assert entries(bench.rig.last())[1]["obligation_id"] == STATE


def test_matrix_no_obligation_policy_an_undeclared_type_or_a_witness_without_a_source(bench):
    listed = bench.witness + 'witnesses = ["urn:test:other"]\n'
    for tables, obligations, more in (
        ("", [WITNESS], ()),
        (bench.witness, [WITNESS, obligation("x", "ecl.obligation.novel.v1", STATE)], ()),
        (bench.approval, [APPROVAL], deferring(STATE)),
        (bench.witness, [WITNESS], deferring(STATE, source=UNLISTED.id)),
        (listed, [WITNESS], ()),
        (LOCAL, [APPROVAL | {"value": {"approver": "urn:test:stranger"}}], ()),
        (bench.approval, [APPROVAL | {"value": 7}], ()),
    ):
        bench.declare(tables)
        bench.admits(*obligations, more=more)
        assert "does not declare" in bench.refuses("denied")
        assert set(bench.service.paths()) == {"/decide"}


def forged(asked, now):
    impostor = Party("observer", "observation")
    return impostor.witness(asked, now)


def elsewhere(asked, now):
    other = {"id": "urn:test:another-request", "digest": digest(b"another")}
    return OBSERVER.witness(asked, now, workflow={"causal_predecessors": [other]})


BAD_WITNESSES = {
    "HTTP 404": lambda asked, now: (404, {}, b""),
    "stale": lambda asked, now: OBSERVER.witness(asked, now - 30 * SECOND),
    "future": lambda asked, now: OBSERVER.witness(asked, now + 10 * SECOND),
    "and this request": elsewhere,
    "answered `fail`": lambda asked, now: OBSERVER.witness(asked, now, decision="fail"),
    "of that obligation and": lambda asked, now: OBSERVER.witness(
        asked, now, subject={"uri": "urn:test:other"}
    ),
    "does not accept": UNLISTED.witness,
    "does not verify": forged,
    "no key": Party("stranger", "observation").witness,
    "not signed as": lambda asked, now: asked["response"],
    "gateway's own": lambda asked, now: OBSERVER.witness(
        asked, now, object_id=opened(asked["request"]).id + ":released"
    ),
    "does not follow": lambda asked, now: OBSERVER.witness(asked, now, workflow={"sequence": 1}),
}
BAD_APPROVALS = {
    "had expired": lambda asked, now: APPROVALS.approve(asked, now - 9 * SECOND, seconds=9),
    "stale": lambda asked, now: APPROVALS.approve(asked, now - 31 * SECOND),
    "answered `reject`": lambda asked, now: APPROVALS.approve(asked, now, operation="reject"),
    "and this request": lambda asked, now: APPROVALS.approve(asked, now, target_id="urn:test:x"),
    "of that obligation and": lambda asked, now: APPROVALS.approve(
        asked, now, actor={"id": "urn:test:intern", "type": "ecl.principal.human.v1"}
    ),
    "does not accept": CLERK.approve,
}


def test_matrix_a_proof_that_is_absent_stale_for_another_request_failed_or_untrusted(bench):
    for path, wanted, cases in (
        ("/witness", WITNESS, BAD_WITNESSES),
        ("/approval", APPROVAL, BAD_APPROVALS),
    ):
        bench.admits(wanted)
        for words, answer in cases.items():
            bench.service.answers[path] = lambda asked, answer=answer: answer(asked, bench.now())
            assert words in bench.refuses()


def test_an_approval_needs_a_key_with_the_approval_purpose(service, authority):
    second = Party("approvals", "evidence-event")
    second.entry["key_id"] += "-2"
    with mock.patch(f"{__name__}.PREPARE", trusting(DECIDER, OBSERVER, APPROVALS, second)):
        bench = Bench(service, authority)
    with bench.rig:
        bench.admits(APPROVAL)
        service.answers["/approval"] = lambda asked: second.approve(asked, bench.now())
        assert "without the purpose" in bench.refuses()


def test_matrix_several_obligations_only_some_proven(bench):
    bench.admits(APPROVAL, WITNESS)
    bench.service.answers["/witness"] = lambda asked: (404, {}, b"")
    assert "witness was not proven" in bench.refuses()
    assert bench.service.paths() == ["/decide", "/approval", "/witness"]


def test_matrix_a_proof_replayed_for_a_later_request(bench):
    given = []

    def first_only(asked):
        given.append(OBSERVER.witness(asked, bench.now()))
        return given[0]

    bench.service.answers["/witness"] = first_only
    assert text_of(bench.rig.call(text="hi")) == "hi"
    assert "already used" in bench.refuses()
    bench.rig.restart()
    assert "this request" in bench.refuses()


def test_matrix_the_proof_service(bench):
    def good(asked):
        return json.dumps(OBSERVER.witness(asked, bench.now())).encode()

    bench.service.answers["/moved"] = lambda asked: (200, {}, good(asked))
    cases = {
        "HTTP 500": lambda asked: (500, {}, good(asked)),
        "HTTP 307": lambda asked: (307, {"location": bench.service.url + "/moved"}, b""),
        "not one envelope": lambda asked: (200, {}, b"[" + good(asked) + b"]"),
        "not one JSON value": lambda asked: (200, {}, good(asked) * 2),
        "more than 262144 bytes": lambda asked: (200, {}, good(asked) + b" " * 262_144),
        "before it had answered": lambda asked: None,
    }
    for words, answer in cases.items():
        bench.service.answers["/witness"] = answer
        assert words in bench.refuses()
    assert bench.service.paths() == ["/decide", "/witness"] * len(cases)
    credentials = {headers["authorization"] for _, headers, _ in bench.service.seen}
    assert credentials == {"Bearer token-of-the-rig"}
    bench.declare(bench.witness.replace("timeout_seconds = 60", "timeout_seconds = 1"))
    bench.service.answers["/witness"] = bench.service.stall
    assert "no answer in 1 s" in bench.refuses()


def test_matrix_the_declared_release_guard_and_obligation_types(bench):
    novel = "ecl.obligation.novel.v1"
    bench.declare(bench.source(novel, "witness", OBSERVER) + "[limits]\nrelease_guard_ms = 345\n")
    bench.admits(obligation("novel", novel, STATE))
    assert text_of(bench.rig.call(text="hi")) == "hi"
    last = bench.rig.last()
    assert (last.record["release_guard_milliseconds"], entries(last)[0]["type"]) == (345, novel)
    for kind, verifier in (WITNESS_OBLIGATION, "witness"), (APPROVAL_OBLIGATION, "approval"):
        with pytest.raises(Problem, match=f"no {verifier} key of {CLERK.id}.*keys trust"):
            bench.declare(bench.source(kind, verifier, CLERK))


def test_matrix_expiry_during_each_blocking_step_the_proofs(bench):
    def slowly(asked):
        bench.rig.clock.advance(59)
        return OBSERVER.witness(asked, bench.now())

    bench.service.answers["/witness"] = slowly
    bench.refuses(code=-31006)


def test_a_proof_must_still_be_fresh_at_the_final_observation_and_the_write(bench):
    bench.service.answers["/witness"] = lambda asked: OBSERVER.witness(
        asked, bench.now() - 28 * SECOND
    )
    assert "went stale" in bench.refuses()
    bench.service.answers["/witness"] = lambda asked: OBSERVER.witness(
        asked, bench.now() - 28 * SECOND + 1000
    )
    assert text_of(bench.rig.call(text="hi")) == "hi"
    bench.rig.server.opening = lambda: bench.rig.clock.advance(3)
    assert "went stale" in bench.refuses()


def test_matrix_a_storage_failure_with_an_obligation_pending(bench):
    bench.rig.disk.fail("flush", "prepared")
    bench.refuses()
    assert bench.service.paths() == ["/decide"]


def test_matrix_a_crash_after_the_discharge(bench):
    rig, images = bench.rig, []
    rig.disk.when("write", "released", lambda: images.append(rig.disk.image()))
    rig.call()
    rig.restart(images[0])
    last = rig.last()
    assert last.record["recovery"]["classification"] == "not-released"
    (proof,) = map(opened, last.history.bundle()["observations"])
    assert entries(last)[0]["proof"]["digest"] == digest(proof.data)


def answer(rig, operation, operator="root"):
    (waiting,) = eventually(lambda: rig.ask("pending", []))
    shown = digest(waiting["text"].encode())["value"]
    rig.ask("answer", waiting["id"], operation, shown, waiting["shown_at"], by=operator)


def test_the_named_operator_alone_proves_an_approval(bench):
    rig = bench.rig
    bench.declare(LOCAL)
    bench.admits(APPROVAL)
    response = rig.begin(text="hi")
    with pytest.raises(Problem, match="Only root"):
        answer(rig, "approve", "another")
    answer(rig, "approve")
    assert text_of(response.result(PATIENCE)) == "hi"
    assert entries(rig.last())[0]["proof"]["issuer"].endswith(":approval")
    response = rig.begin(text="hi")
    answer(rig, "reject", "another")
    assert code_of(response.result(PATIENCE)) == -31010
    bench.declare(LOCAL + "[limits]\napproval_wait_seconds = 0\n")
    assert "no answer" in bench.refuses()
    assert (rig.ask("pending", []), len(rig.server.received)) == ([], 1)


def test_two_approvals_of_one_call_are_both_carried(bench):
    bench.declare(LOCAL)
    bench.admits(APPROVAL, APPROVAL | {"id": "urn:test:again"})
    assert text_of(bench.rig.call_and_approve("echo", text="hi")) == "hi"
    assert len({each["proof"]["reference"] for each in entries(bench.rig.last())}) == 2


def test_the_embedded_point_attaches_the_obligations_that_the_claim_names(bench):
    tool = f'tools.echo = {{ grant = "ask", witness = "{STATE}", approver = "{MANAGER}" }}\n'
    claim = CLAIM.partition("tools =")[0] + tool
    bench.rig.review(claim + bench.witness + LOCAL)
    assert text_of(bench.rig.call_and_approve("echo", text="hi")) == "hi"
    kinds = [each["type"] for each in entries(bench.rig.last())]
    assert kinds == [APPROVAL_OBLIGATION, WITNESS_OBLIGATION]
    for tables, words in (
        (LOCAL, "could never be proven"),
        (bench.witness + LOCAL + bench.decision, "cannot go with `decision`"),
        (bench.witness + LOCAL.replace(MANAGER, "urn:test:x"), "is not listed"),
        (bench.witness + LOCAL.partition("approvers")[0], "needs one source"),
        (bench.witness.replace('"witness"', '"approval"') + LOCAL, "cannot prove this type"),
    ):
        with pytest.raises(Problem, match=words):
            bench.rig.review(claim + tables)


def test_each_wait_of_one_call_has_an_id_of_its_own(bench):
    """`watch` shows an id once."""
    rig, tool = bench.rig, f'tools.echo = {{ grant = "ask", approver = "{MANAGER}" }}\n'
    rig.review(CLAIM.partition("tools =")[0] + tool + LOCAL)
    response, seen = rig.begin(), []
    for _ in range(2):
        seen += (each["id"] for each in eventually(lambda: rig.ask("pending", [])))
        answer(rig, "approve")
    assert "result" in response.result(PATIENCE)
    assert len(set(seen)) == 2


def test_a_review_that_drops_a_source_or_a_service_stops_a_call_that_waits_for_a_proof(bench):
    rig = bench.rig
    bench.admits(APPROVAL)
    for tables in (LOCAL.replace("root", "bo") + bench.decision, LOCAL):
        bench.declare(LOCAL)
        response = rig.begin()
        eventually(lambda: rig.ask("pending", []))
        rig.review(CLAIM + tables)
        assert code_of(rig.approve(response)) == -31006
    assert not rig.server.received


@pytest.mark.parametrize(
    ("party", "during", "code"),
    [(OBSERVER, "/witness", -31010), (DECIDER, "/decide", -31005), (DECIDER, "/witness", -31006)],
)
def test_a_key_that_is_revoked_during_the_call_releases_nothing(bench, party, during, code):
    instance, answer = bench.rig.instance, bench.service.answers[during]

    def revoke_and_answer(asked):
        held = keys.read_trust_policy(instance).document.keys
        revocation = {"key_id": party.entry["key_id"], "reason": "lost"}
        revocation["effective_at"] = timestamp(bench.now())
        keys.write_trust_policy(instance, 3, held, [revocation])
        return answer(asked)

    bench.service.answers[during] = revoke_and_answer
    bench.rig.evidence_is_sound = False  # the rig knows one version of the trust policy
    assert code_of(bench.rig.call()) == code
    assert not bench.rig.server.received
