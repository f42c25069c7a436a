"""Fractions and 64-bit integers, from either kind of client to either kind of server."""

import json

import pytest

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.claim.adaptation import without_declaration
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import Layout
from harness.client import META, code_of, eventually, text_of
from harness.gateway import puppet

BIG = 725653563933458433
ERAS = ("modern", "legacy")
MEMBERS = {
    "kg": {"type": "number", "maximum": 500.0, "default": 0.1},
    "id": {"type": "integer", "maximum": 2**63 - 1},
    "either": {"type": ["number", "string"]},
    "doc": {"type": "object"},
    "code": {"type": "string"},
}
NAMES = ("weigh", "asked", "listed", "save", "load")
TOOLS = [{"name": name, "inputSchema": {"type": "object", "properties": MEMBERS}} for name in NAMES]
CONTROLS = f"""grant = "allow"
[servers.NAME.tools]
asked = "ask"
listed = {{ one_of = {{ kg = [0.5, 2], id = [{BIG}] }} }}
[servers.NAME.tools.save.read_back]
tool = "load"
arguments = {{ id = "/arguments/id" }}
match = {{ "/structuredContent/kg" = "/arguments/kg", "/structuredContent/id" = "/arguments/id" }}
"""
RULE = """forbid (principal, action == Action::"weigh", resource)
when { context.arguments has kg && context.arguments.kg > 100 };"""
eras = pytest.mark.parametrize("era", ERAS)


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module("".join(puppet(era, era) for era in ERAS))
    for era in ERAS:
        gateway.instruct(era, tools=TOOLS)
    (gateway.home / "rules.cedar").write_text(RULE)
    servers = (puppet(era, era, CONTROLS.replace("NAME", era)) for era in ERAS)
    gateway.declare('rules = "rules.cedar"\n' + "".join(servers))
    return gateway


def last_line(gateway, server):
    return (gateway.home / "servers" / server / "received").read_text().splitlines()[-1]


@eras
@pytest.mark.parametrize("client_era", ERAS)
def test_they_arrive_as_written_and_are_recorded_as_strings(gateway, era, client_era):
    client = gateway.client(era, client_era)
    doc = '{"a":[1e-7,"0.5",{"$number":"0.5"}]}'
    arguments = f'{{"doc":{doc},"either":"0.5","id":{BIG},"kg":72.50}}'
    meta = f',"_meta":{json.dumps(META)}' if client.modern else ""
    params = f'{{"name":"weigh","arguments":{arguments}{meta}}}'
    client.raw(f'{{"jsonrpc":"2.0","id":"n","method":"tools/call","params":{params}}}')
    assert "result" in client.answer("n")
    assert arguments in last_line(gateway, era)
    shown = gateway.last_call()
    assert shown["record"]["decision_request"]["action"]["parameters"] == {
        "kg": "72.50",
        "id": str(BIG),
        "either": "0.5",
        "doc": {"a": [{"$number": "1e-7"}, "0.5", {"$$number": "0.5"}]},
    }
    assert arguments in "".join(gateway.run("show", shown["summary"]["id"]).stdout.split())


@eras
def test_a_long_integer_in_a_string_stays_one_since_javascript_would_round_it(gateway, era):
    assert "result" in gateway.client(era, era).call("weigh", id=str(BIG), kg="0.5")
    assert gateway.received(era)[-1]["params"]["arguments"] == {"id": str(BIG), "kg": 0.5}


@eras
@pytest.mark.parametrize("client_era", ERAS)
def test_the_model_sees_the_servers_own_definitions(gateway, era, client_era):
    client = gateway.client(era, client_era)
    client.request("tools/list")
    assert json.dumps(TOOLS, separators=(",", ":"))[1:].encode() in client.lines[-1]


@pytest.mark.parametrize(
    ("tool", "arguments", "passes"),
    [
        ("weigh", {"kg": 99.9}, True),
        ("weigh", {"kg": "99.9", "id": "1", "doc": '{"a": 0.5}'}, True),
        ("weigh", {"kg": 100.1}, False),
        ("weigh", {"kg": "100.1"}, False),
        ("weigh", {"id": 2**63 - 1}, True),
        ("weigh", {"id": 2**63}, False),
        ("weigh", {"id": str(2**63)}, False),
        ("weigh", {"kg": str(BIG)}, False),
        ("weigh", {"id": 1.5}, False),
        ("load", {"kg": 500.5}, False),
        ("listed", {"kg": 0.5, "id": BIG}, True),
        ("listed", {"kg": 0.5, "id": BIG + 1}, False),
        ("listed", {"kg": 0.5, "id": str(BIG)}, True),
        ("listed", {"kg": 0.5, "id": str(BIG + 1)}, False),
        ("listed", {"kg": 2.5, "id": BIG}, False),
    ],
)
def test_bounds_lists_and_rules_hold(gateway, tool, arguments, passes):
    answer = gateway.client("modern").call(tool, **arguments)
    assert "result" in answer if passes else code_of(answer) == -31001


def test_a_call_may_hold_many_but_not_without_limit(gateway):
    client, vector = gateway.client("modern"), [n + 0.5 for n in range(20_000)]
    assert "result" in client.call("load", doc={"v": vector})
    assert gateway.received("modern")[-1]["params"]["arguments"] == {"doc": {"v": vector}}
    refusal = client.call("load", doc={"v": [0.5] * 100_001})["error"]
    assert refusal["code"] == -31001 and "at most 100,000" in refusal["message"]
    assert "check_schema" not in refusal["message"]  # it would not help


def test_an_approval_and_a_dry_run_read_the_number(gateway):
    client = gateway.client("modern")
    identifier = client.start("asked", kg=0.25, either=BIG)
    [waiting] = eventually(lambda: gateway.json("pending"))
    shown = gateway.run("approve", waiting["id"]).stdout
    assert '"kg": 0.25' in shown and f'"either": {BIG}' in shown
    assert "result" in client.answer(identifier)
    client.call("weigh", kg=50.5)
    (gateway.home / "rules.cedar").write_text(RULE.replace("100", "50"))
    [change] = gateway.json("dry-run", "-n", "1")["changes"]
    (gateway.home / "rules.cedar").write_text(RULE)
    assert (change["now"], change["draft"]) == ("allow", "deny")


@pytest.mark.parametrize(("stored", "confirmed"), [(72.5, True), (72.6, False), ("72.5", False)])
def test_read_back_compares_the_number(gateway, stored, confirmed):
    code = f"result['structuredContent'] = request['params']['arguments'] | {{'kg': {stored!r}}}"
    gateway.instruct("modern", tools=TOOLS, on={"tools/call": code})
    answer = gateway.client("modern").call("save", kg=72.5, id=BIG)
    gateway.instruct("modern", tools=TOOLS)
    assert answer["result"].get("isError", False) is not confirmed
    assert gateway.received("modern")[-1]["params"]["arguments"] == {"id": BIG}


def test_an_answer_to_a_question_may_hold_them(gateway):
    client = gateway.client("legacy", "legacy", capabilities={"elicitation": {}})
    code = "result = text(ask('elicitation/create', message='?', requestedSchema={})['result'])"
    identifier = client.start("weigh", code=code)
    answer = {"action": "accept", "content": {"kg": 0.5, "id": BIG, "note": "0.5"}}
    client.post(id=client.notice("elicitation/create")["id"], result=answer)
    assert json.loads(text_of(client.answer(identifier))) == answer


def test_another_spelling_does_not_repeat_an_unknown_outcome_unasked(gateway):
    client, code = gateway.client("modern"), "os._exit(1)"
    assert code_of(client.call("weigh", kg=1.5, code=code)) == -31009
    identifier = client.start("weigh", kg="15e-1", code=code)
    [waiting] = eventually(lambda: gateway.json("pending"))
    gateway.run("reject", waiting["id"])
    assert code_of(client.answer(identifier)) == -31001


def lock_as_the_first_release_did(gateway):
    """With definitions that have no declaration, and only their RFC 8785 form."""
    review = Review(Instance.open(Layout.under(str(gateway.home))))
    server = review.before.servers["p"]
    tools = {name: without_declaration(each.definition) for name, each in server.tools.items()}
    seen = Survey(era="modern", name="puppet", version="1", tools=tools)
    review.seen["p"] = server.launch, seen
    review.accept(review.proposal())


def test_an_older_lock_works_as_it_is_and_gains_the_adapter_at_a_review(deploy):
    def declared():
        shown = gateway.run("verify-claim", "--json", check=False).stdout
        assert "differs from its review" not in shown
        report = json.loads(shown)
        about = report["declarations"]["servers"]["p"]
        return about["adapter"], about["tools_with_numbers_as_strings"]

    gateway = deploy(puppet())
    gateway.instruct(tools=TOOLS[:1])
    gateway.run("review", "--yes")
    lock_as_the_first_release_did(gateway)
    client = gateway.client()
    assert code_of(client.call("weigh", kg=0.5)) == -31007
    assert "result" in client.call("weigh", kg=5)
    assert declared() == (False, [])
    assert "p / weigh: changed" in gateway.run("review", "--yes").stdout
    assert "result" in client.call("weigh", kg=0.5)
    assert gateway.received()[-1]["params"]["arguments"] == {"kg": 0.5}
    assert declared() == (True, ["echo", "run", "write", "read", "weigh"])
    assert "Nothing has changed" in gateway.run("review", "--yes").stdout


@eras
def test_a_number_that_an_open_schema_does_not_declare_works_behind_the_adapter(gateway, era):
    assert "result" in gateway.client(era).call("echo", text="é", ratio=0.5, id=BIG)
    assert gateway.received(era)[-1]["params"]["arguments"] == {
        "text": "é",
        "ratio": 0.5,
        "id": BIG,
    }


def test_the_key_that_two_refusals_name_lets_their_calls_through(deploy):
    gateway = deploy(puppet())
    schema = {
        "type": "object",
        "properties": {"text": {"enum": ["a"]}},
        "additionalProperties": False,
    }
    gateway.instruct(tools=[{"name": "closed", "inputSchema": schema}])
    gateway.run("review", "--yes")
    client, calls = gateway.client(), [{"text": "A"}, {"text": "a", "ratio": 0.5, "id": BIG}]
    for arguments, code in zip(calls, (-31001, -31007), strict=True):
        refusal = client.call("closed", **arguments)
        assert code_of(refusal) == code
        assert "`check_schema = false` under `[servers.p]`" in refusal["error"]["message"]
    (gateway.home / "claim.toml").write_text(puppet() + "check_schema = false\n")
    assert "left to the server" in gateway.run("review", "--yes").stdout
    for arguments in calls:
        assert "result" in client.call("closed", **arguments)
        assert gateway.received()[-1]["params"]["arguments"] == arguments
    shown = gateway.run("verify-claim", "--json", check=False).stdout
    assert "p / closed" in shown and "differs from its review" not in shown
    assert "Nothing has changed" in gateway.run("review", "--yes").stdout
