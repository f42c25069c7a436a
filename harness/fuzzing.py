"""Seeded fuzzing of every reader of outside bytes.

A target takes a `Random`, feeds its reader one damaged input, and returns what came of it.
It raises if the reader does anything but return or raise its declared exception.
"""

import base64
import contextlib
import random
from functools import cache

import orjson

from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import Unreadable, canonical, content, parse, verbatim
from ecl_sidecar.ecl.dcmp import verify_response
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.record import check_record
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.trust import Trust, TrustPolicy
from ecl_sidecar.ecl.verification import verify_exchange
from ecl_sidecar.evidence.entries import Damaged, History, Note, entry_line, whole_lines
from ecl_sidecar.wire.channel import Lines
from ecl_sidecar.wire.rpc import Oversize, outline
from harness.exchanges import (
    APPROVAL,
    LATER,
    OWN,
    POLICY,
    TRUST,
    Exchange,
    at,
    b64,
    digest,
    members_of,
    plain,
    resign,
    time,
)

PIECES = [
    *b'" \\ { } [ ] , : -0 1e999 0.1 1e-400 NaN null true \\ud800 \\uffff \\u0000 "id":'.split(),
    *(b"\n", b"\0", b"\r", b"\xff", b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\xf0\x9f\x98\x80"),
    *(b"[" * 300, b'{"a":' * 300, b"9" * 5000, b"\\" * 999, b" " * 3000, b"\0" * 512),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 2**53 - 1, -31001, -31009, "", "x", "\u00e9", [], {}, [{}]),
    *("urn:a:b", "http://[::1]/", "http://[", "urn:%zz", "urn:a:b\n", "urn:" + "a" * 509),
    *("0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999999Z", "2027-02-29T00:00:00Z", time(0)),
    *("deny", "admit", "released", "consumed", "cancelled", "execution_observed", "control", OWN),
    *({"rfc8785": b64(b"[0.5]")}, {"rfc8785": b64(b"0.5")}, {"rfc8785": 1}, {"text_digest": 1}),
    {"recovered_at": time(900), "classification": "outcome-recorded"},
]
MESSAGE = (
    b'{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"a\\u00e9","arguments":'
    b'{"x":[1.5e3,-2,null,true,"\xf0\x9f\x98\x80"],"\xee\x80\x80":{}}},"last":"\\""}'
)


@cache
def samples():
    """Exchanges that between them reach every kind of object."""
    effect = {"uri": "urn:test:note", "digest": digest(b"note")}
    return [
        *map(Exchange, ("unanswered", "cancelled", "deny", "unavailable", "unbound", "unmapped")),
        Exchange(changes={"terminal": {"event.side_effects": [effect]}}).observe(effect),
        Exchange(obligations=[APPROVAL], answer=parse(b'{"result":{"share":0.5}}')),
        Exchange(continued=True, answer={"error": {"code": -31001, "message": "No."}}),
        Exchange(method="resources/read"),
        Exchange("unreadable"),
        Exchange("hold", method="tasks/get"),
    ]


def damaged(source, data):
    data = bytearray(data)
    for _ in range(source.choice((1, 1, 2, 5))):
        start = source.randrange(len(data) + 1)
        end, other = start + source.choice((0, 1, 1, 8, 300)), source.randrange(len(data) + 1)
        data[start:end] = source.choice(
            (b"", source.randbytes(1), source.choice(PIECES), data[other : other + 40])
        )
    return bytes(data[: source.randrange(len(data) + 1)] if source.random() < 0.1 else data)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def reshaped(source, value):
    """A copy that is still JSON, with a member or two removed, replaced or added."""
    value = plain(value)
    for _ in range(source.choice((1, 1, 2))):
        everywhere = list(places(value))
        near_top = [(value, key) for key in value]
        holder, key = source.choice(near_top if source.random() < 0.2 else everywhere)
        donor, name = source.choice(everywhere)
        namesakes = [other[key] for other, same in everywhere if same == key]
        new = source.choice((source.choice(ODD_VALUES), source.choice(namesakes), donor[name]))
        if source.random() < 0.25:
            del holder[key]
        elif source.random() < 0.1 and isinstance(holder, dict):
            holder[source.choice((str(name), "recovery"))] = plain(new)
        else:
            holder[key] = plain(new)
    return value


def spoiled(source, value):
    if source.random() < 0.25:
        return damaged(source, verbatim(value))
    return verbatim(reshaped(source, value))


def resigned(source, exchange, signed):
    """An envelope with a good signature on a wrong payload, which reaches the later checks."""
    signer = exchange.signers[signed.signatures[0].key_id.split(":")[-1]]
    altered = resign(signer, signed, reshaped(source, members_of(signed)))
    return altered.envelope() | {"payload_type": signed.envelope()["payload_type"]}


def outcome(report):
    verbatim(report.as_json())
    assert (report.primary is None) == report.passed
    return report.verdict


def message(source):
    data = damaged(source, MESSAGE)
    with contextlib.suppress(Invalid):
        assert parse_strict(data) == parse(data, max_depth=200)
    try:
        read = content(parse(data))
    except Unreadable:
        return "refused"
    assert (
        canonical(parse(read.canonical)) == read.canonical == canonical(parse(verbatim(read.value)))
    )
    return "read"


def message_outline(source):
    data = damaged(source, MESSAGE)
    found = outline(source.choice((data, Oversize(data[:2048], data[-2048:]))))
    return "read" if "id" in found else "refused"


def lines(source):
    data, limit = damaged(source, (MESSAGE + b"\n") * 3) + b"\n", source.choice((100, 200, 4096))
    reader, start = Lines(limit), 0
    while start < len(data):
        end = start + source.choice((1, 7, 150, 5000))
        reader.feed(data[start:end])
        start = end
    sent = [line for line in data.split(b"\n") if line.strip() or len(line) > limit]
    for line, read in zip(sent, reader.ready, strict=True):
        if len(line) > limit:
            assert line.startswith(read.head) and line.endswith(read.tail)
        else:
            assert read == line
    return "refused" if any(len(line) > limit for line in sent) else "read"


def journal(source):
    exchange = source.choice(samples())
    members = plain(exchange.members)
    roles = [
        (name, one)
        for name, held in members.items()
        for one in exchange.signed
        if members_of(one) == held
    ]
    loose = {name: held for name, held in members.items() if name not in dict(roles)}
    written = [
        entry_line("x", 0, "open", loose, roles[:1], Note(at="now")),
        entry_line("x", 1, "end", {}, roles[1:], Note()),
    ]
    number = source.randrange(2)
    written[number] = spoiled(source, orjson.loads(written[number])) + b"\n"
    try:
        History("x", whole_lines(b"".join(written) + bytes(source.choice((0, 100)))))
    except Damaged:
        return "refused"
    return "read"


def envelope(source):
    exchange = source.choice([one for one in samples() if one.attempt.response])
    response = exchange.attempt.response
    if source.random() < 0.5:
        answer = resigned(source, exchange, response)
    else:
        answer = reshaped(source, response.envelope())
    try:
        verify_response(
            answer, exchange.attempt.request, TRUST, issuer="urn:test:decision", at=at(20)
        )
    except Invalid:
        return "refused"
    return "read"


def record(source):
    exchange = source.choice(samples())
    label = {"schema_version": OWN} if source.random() < 0.3 else {}
    data = spoiled(source, exchange.members | label)
    outcome(check_record(data))
    return outcome(verify_exchange(data, exchange.bundle(), Trust(TRUST, [], LATER)))


def bundle(source):
    exchange = source.choice(samples())
    parts = orjson.loads(exchange.bundle())
    if source.random() < 0.25:
        return outcome(verify_bundle(spoiled(source, parts), Trust(TRUST, [], LATER)))
    number, members = source.randrange(len(exchange.signed)), dict(exchange.members)
    signed = exchange.signed[number]
    parts["envelopes"][number] = resigned(source, exchange, signed)
    if source.random() < 0.2:
        del parts["envelopes"][source.randrange(len(exchange.signed))]
    elif (
        members_of(signed) == members["terminal"]
    ):  # Nothing names it, so both can be made to agree.
        members["terminal"] = orjson.loads(base64.b64decode(parts["envelopes"][number]["payload"]))
    return outcome(verify_exchange(verbatim(members), verbatim(parts), Trust(TRUST, [], LATER)))


def trust_policy(source):
    revocation = {"key_id": "urn:test:key:observer", "effective_at": time(5), "reason": "Lost."}
    try:
        TrustPolicy.load(spoiled(source, POLICY | {"revocations": [revocation]}))
    except Invalid:
        return "refused"
    return "read"


TARGETS = (message, message_outline, lines, journal, envelope, record, bundle, trust_policy)


def attempt(target, seed):
    try:
        return target(random.Random(seed))
    except Exception as error:
        error.add_note(f"To repeat: scripts/fuzz --only {target.__name__} --seed {seed}")
        raise
