"""Trust policies, the two signature suites, and a decision as the gateway receives it."""

import hashlib

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from ecl_sidecar.ecl import keys
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.dcmp import pre_release_obligations, verify_response
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models.integrity import Signature
from ecl_sidecar.ecl.signing import ED25519, signing_input
from ecl_sidecar.ecl.trust import DECISION_REQUEST, DECISION_RESPONSE, TrustPolicy
from harness.exchanges import (
    APPROVAL,
    OTHER_DIGEST,
    POLICY,
    TRUST,
    Exchange,
    at,
    b64,
    digest,
    error,
    extension,
    policy,
    private_key,
    time,
)

SEMANTIC, INTEGRITY = error("semantic-invalid"), error("integrity-invalid")
RESPONSE, REQUEST = error("dependency-response-invalid"), error("request-binding-invalid")
ED25519_ORDER = 2**252 + 27742317777372353535851937790883648493
P256_ORDER = 2**256 - 2**224 + 2**192 - 0x4319055258E8617B0C46353D039CDAAF


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Invalid as invalid:
        return invalid.id
    return None


def little(number):
    return number.to_bytes(32, "little")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"surplus": 1}, error("schema-invalid")),
        ({"version": "x" * 2**18}, error("resource-limit-exceeded")),
        ({"keys.1.key_id": POLICY["keys"][0]["key_id"]}, SEMANTIC),
        ({"keys.1.public_key": POLICY["keys"][0]["public_key"]}, SEMANTIC),
        ({"keys.0.public_key": b64(bytes(31))}, SEMANTIC),
        ({"keys.0.public_key": b64(little(0))}, SEMANTIC),  # of order 4
        ({"keys.0.public_key": b64(little(1))}, SEMANTIC),  # the identity
        ({"keys.0.public_key": b64(little(2))}, SEMANTIC),  # not on the curve
        ({"keys.0.public_key": b64(little(2**255 - 19 + 3))}, SEMANTIC),  # not reduced
        ({"keys.0.suite_id": keys.P256}, SEMANTIC),
        ({"keys.0.suite_id": "ecl.sig.ml-dsa-65.v1"}, SEMANTIC),
        ({"keys.0.purposes": [DECISION_REQUEST, DECISION_RESPONSE]}, SEMANTIC),
        ({"keys.0.purposes": ["ecl.purpose.approval.v1"]}, SEMANTIC),
        ({"keys.0.purposes": ["ecl.purpose.made-up.v1"]}, SEMANTIC),
        ({"keys.0.valid_until": "2026-01-01T00:00:00Z"}, SEMANTIC),
        (
            {"revocations": [{"key_id": "urn:a:b", "effective_at": time(0), "reason": "?"}]},
            SEMANTIC,
        ),
    ],
)
def test_unusable_trust_policy(changes, expected):
    assert refusal(policy, changes) == expected


def test_a_trust_policy_has_one_digest_however_it_is_laid_out():
    assert TrustPolicy.load(verbatim(POLICY).replace(b",", b",\r\n")).reference == TRUST.reference


def test_ed25519_takes_exactly_the_signatures_of_tp1_008():
    key, message = private_key("gateway"), b"message"
    public, signature = key.public_key().public_bytes_raw(), key.sign(message)

    def verifies(signature, message):
        entry = Signature("urn:test:key:gateway", ED25519, b64(signature))
        return TRUST.keys[entry.key_id].signed(entry, message)

    assert verifies(signature, message)
    assert not verifies(signature, message + b"!")
    assert not verifies(signature + message[:1], message[1:])
    assert not verifies(signature[:63], signature[63:] + message)
    unreduced = little(int.from_bytes(signature[32:], "little") + ED25519_ORDER)
    assert not verifies(signature[:32] + unreduced, message)
    # With R the identity, S = ka meets the equation, though some libraries refuse such an R.
    seed = int.from_bytes(hashlib.sha512(key.private_bytes_raw()).digest()[:32], "little")
    secret = seed & (2**254 - 8) | 2**254
    challenge = int.from_bytes(hashlib.sha512(little(1) + public + message).digest(), "little")
    assert verifies(little(1) + little(challenge * secret % ED25519_ORDER), message)


@pytest.mark.parametrize(
    ("choose", "tail", "expected"),
    [(min, b"", None), (max, b"", INTEGRITY), (min, b"\0", INTEGRITY)],
)
def test_p256_takes_only_minimal_der_with_a_low_s(choose, tail, expected):
    key = ec.derive_private_key(256, ec.SECP256R1())
    form = serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    public = b64(key.public_key().public_bytes(*form))
    trust = policy({"keys.0.suite_id": keys.P256, "keys.0.public_key": public})
    changes = {"request": {"integrity_policy.accepted_suites": [keys.P256]}}
    request = Exchange(trust=trust, changes=changes).attempt.request
    envelope = request.envelope()
    message = signing_input(envelope["payload_type"], request.data)
    r, s = utils.decode_dss_signature(key.sign(message, ec.ECDSA(hashes.SHA256())))
    signature = utils.encode_dss_signature(r, choose(s, P256_ORDER - s)) + tail
    envelope["signatures"][0] |= {"suite_id": keys.P256, "signature": b64(signature)}
    assert refusal(open_envelope, envelope, trust, purpose=DECISION_REQUEST) == expected


@pytest.mark.parametrize(
    "respell",
    [
        lambda data: data + b"\n",
        *(
            lambda data, number=number: data.replace(b"{}", b'{"a":%b}' % number)
            for number in (b"-0", b"NaN", b"1e2", b"9007199254740992")
        ),
        lambda data: data.replace(b'"constraints":{}', b'"constraints":{"b":1,"a":1}'),
        lambda data: data.replace(b'"constraints":{}', b'"constraints":{"a":1,"a":1}'),
        lambda data: data.replace(b'"constraints":{}', b'"constraints":{"a":1.5}'),
        lambda data: data.replace(b'"constraints":{}', b'"constraints":{"a":"\\u0061"}'),
        lambda data: data.replace(b"{}", '{"\ufb33":1,"\U0001f600":1}'.encode()),
    ],
)
def test_a_payload_that_is_not_canonical_is_refused_though_it_is_signed(respell):
    exchange = Exchange()
    envelope, data = exchange.attempt.request.envelope(), respell(exchange.attempt.request.data)
    signature = exchange.signers["gateway"].signature(envelope["payload_type"], data)
    envelope |= {"payload": b64(data), "payload_digest": digest(data), "signatures": [signature]}
    assert refusal(open_envelope, envelope, TRUST, purpose=DECISION_REQUEST) == INTEGRITY


def received(exchange, issuer="urn:test:decision", now=20):
    attempt = exchange.attempt
    envelope = attempt.response.envelope()
    return refusal(
        verify_response, envelope, attempt.request, exchange.trust, issuer=issuer, at=at(now)
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"issuer.id": "urn:test:gateway"}, INTEGRITY),
        ({"safe_state": 1}, RESPONSE),
        ({"extensions": []}, RESPONSE),
        ({"obligations": [APPROVAL, APPROVAL]}, RESPONSE),
        ({"authorization.scope_digest": OTHER_DIGEST}, REQUEST),
        ({"request_id": "urn:test:other"}, REQUEST),
        ({"workflow.sequence": 1}, REQUEST),
    ],
)
def test_decision_response(changes, expected):
    assert received(Exchange(changes={"response": changes})) == expected


def test_a_response_needs_the_named_issuer_and_a_key_that_is_good_now():
    assert received(Exchange(), issuer="urn:test:other") == INTEGRITY
    exchange = Exchange(trust=policy({"keys.1.valid_until": time(100)}))
    assert (received(exchange, now=99), received(exchange, now=100)) == (None, INTEGRITY)


def test_a_deferred_witness_is_an_obligation_before_the_release():
    witness = {"outcome": "required_before_release", "reference": {"uri": "urn:test:witness"}}
    coupling = extension("ecl.ext.consequence-coupling.v1", {"witness_result": witness})
    changes = {
        "obligations": [APPROVAL, APPROVAL | {"id": "urn:a:b", "satisfaction": "after_execution"}],
        "extensions": lambda given: [*given, coupling],
    }
    response = Exchange(changes={"response": changes}).attempt.response.payload
    pending = [one.id for one in pre_release_obligations(response)]
    assert pending == [APPROVAL["id"], "urn:test:witness"]
