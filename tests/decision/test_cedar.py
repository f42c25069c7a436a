"""Cedar rules: what they decide, what `review` refuses, and what a dry run lists."""

import json
import random
import subprocess
import sys
import time
from unittest import mock

import anyio
import psutil
import pytest

from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Server
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.decision.cedar.evaluator import Rules
from ecl_sidecar.decision.cedar.validator import validate
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.errors import Problem
from harness.client import code_of, eventually, text_of
from harness.gateway import puppet

NOON = instant("2027-01-06T12:00:00Z")
ETC = 'context.arguments has path && context.arguments.path like "/etc/*"'


def forbid(condition, action="action", resource="resource", word="when"):
    return f"forbid (principal, {action}, {resource}) {word} {{ {condition} }};\n"


def judged(text, arguments, server="p", tool="write", at=NOON):
    async def check():
        rules = Rules(text)
        try:
            return await rules.check("local", server, tool, arguments, {"path"}, at)
        finally:
            rules.close()

    verdict = anyio.run(check)
    return verdict and f"{verdict.outcome}: {verdict.detail}"


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_a_rule_sees_the_server_the_tool_and_the_arguments():
    rule = '// a comment; "\n\n@id("a;b")\n'
    rule += forbid(ETC, 'action == Action::"write"', 'resource == Server::"p"')
    assert judged(rule, {"path": "/etc/x"}) == "deny: the rule `a;b` (line 3) forbids it"
    assert judged(rule, {"path": "/srv/x"}) is None
    assert judged(rule, {"path": "/etc/x"}, tool="read") is None
    assert judged(rule, {"path": "/etc/x"}, server="q") is None


def test_a_rule_sees_the_time():
    local = time.localtime(NOON // 10**9)
    now = f"context.hour == {local.tm_hour} && context.weekday == {local.tm_wday + 1}"
    rule = forbid(f'{now} && context.time == datetime("2027-01-06T12:00:00Z")')
    assert judged(rule, {}) == "deny: the rule at line 1 forbids it"
    assert judged(rule, {}, at=NOON + 10**9) is None


def test_a_denial_and_an_error_each_outrank_an_ask():
    asks = "@ask " + forbid("true")
    assert judged(asks, {}) == "challenge: the rule at line 1 asks"
    assert judged(asks + forbid("true"), {}) == "deny: the rule at line 2 forbids it"
    for failing in ("context.arguments.n > 0", "9223372036854775807 + context.arguments.m > 0"):
        found = judged(asks + "@ask " + forbid(failing), {"m": 1})
        assert found == "deny: the rule at line 2 could not be evaluated"


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": {"__entity": {"type": "Server", "id": "p"}}},
        {"path": {"__extn": {"fn": "unknown", "arg": "x"}}},
        {"path": [{"__expr": "1"}]},
        {"path": [None]},
        {"path": 7},
        {"path": nested(100)},
        {"PATH": "/etc/x"},
        {"path": "/etc/x", "__entity": {"type": "Server", "id": "p"}, "other": None},
        {"path": "/etc/" + "x" * 1_000_000},
    ],
    ids=lambda arguments: json.dumps(arguments)[:40],
)
def test_no_argument_gets_round_a_rule(arguments):
    assert judged(forbid(ETC), arguments).startswith("deny")


def test_what_no_rule_reads_is_not_looked_at():
    odd = {"text": "x" * 4_000_000, "list": [None], "deep": nested(100), "__expr": 1}
    with mock.patch("ecl_sidecar.decision.worker._fork", side_effect=AssertionError):
        assert judged(forbid(ETC), odd | {"path": "/srv/x"}) is None
        assert judged(forbid("context.arguments has text"), odd).startswith("deny")


def test_a_rule_on_a_member_of_an_argument_holds_too():
    rule = forbid("context.arguments has options.force && context.arguments.options.force")
    assert judged(rule, {"options": {"force": False}}) is None
    assert judged(rule, {"options": {"force": True}}).endswith("forbids it")
    assert judged(rule, {"options": {"Force": True}}).endswith("case or spelling")
    assert judged(forbid("context.arguments has a.b"), {"a": {"b": 1}}).endswith("forbids it")


def test_null_counts_as_left_out():
    inside = 'context.arguments has path && context.arguments.path like "/srv/*"'
    assert judged(forbid(inside, word="unless"), {"path": None}).endswith("forbids it")
    assert judged(forbid("context.arguments == {}"), {"path": None}).endswith("forbids it")
    assert judged(forbid("context.arguments == {}"), {"other": 1}) is None


def test_the_search_that_spares_rules_changes_no_verdict():
    draw = random.Random(5)
    letters = ["a", "b", "A", ".", "|", "é", "😀", "\n", "\0", "\\", "*", "(", "b" * 20]

    def word():
        return "".join(draw.choices(letters, k=draw.randrange(4)))

    def condition():
        name, literal = draw.choice("xy"), lambda: "".join(f"\\u{{{ord(c):x}}}" for c in word())
        pattern = "*".join(literal() for _ in range(draw.randint(1, 3)))
        like, has = f'context.arguments.{name} like "{pattern}"', f"context.arguments has {name}"
        others = has, "context.arguments has y.z", "context.arguments.y > 0"
        return draw.choice([like, like, f"{has} && {like}", f"!({like})", *others])

    def rule():
        body = draw.choice([" && ", " && ", " || "]).join(
            condition() for _ in range(draw.randint(1, 2))
        )
        return draw.choice(["", "@ask "]) + forbid(
            body, word=draw.choice(["when"] * 5 + ["unless"])
        )

    async def compare():
        seen = set()
        for _ in range(300):
            text = "".join(rule() for _ in range(draw.randint(1, 3)))
            with mock.patch("ecl_sidecar.decision.cedar.parser._needs", return_value=None):
                plain = Rules(text)
            searching = Rules(text)
            for _ in range(12):
                values = {n: draw.choice([word() + word()] * 6 + [None, 1, ["a"]]) for n in "xy"}
                call = "local", "p", "w", values, (), NOON
                verdict = await plain.check(*call)
                assert await searching.check(*call) == verdict, (text, values)
                seen.add(verdict and verdict.detail.split()[-1])
        return seen

    assert anyio.run(compare) == {None, "it", "evaluated", "asks"}


def test_a_long_list_of_words_is_searched_without_cedar():
    rules = "".join(forbid(f'context.arguments.path like "*<{n}>*"') for n in range(250))
    assert judged(rules, {"path": "a <249> <120>"}) == "deny: the rule at line 121 forbids it"
    with mock.patch("cedarpy.is_authorized", side_effect=AssertionError):
        assert judged(rules, {"path": "a <250>"}) is None


def test_a_costly_evaluation_is_cut_short_and_holds_nothing_up():
    async def race():
        rules, ticks = Rules(forbid('context.arguments.path like "*xxxxxxxx*y"') * 2000), []

        async def tick():
            ticks.append(1)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(tick)
            verdict = await rules.check("local", "p", "w", {"path": "x" * 4_000_000}, (), NOON)
            assert ticks
        return verdict

    with mock.patch("ecl_sidecar.decision.worker.CHECK_SECONDS", 1):
        verdict = anyio.run(race)
    assert verdict.outcome == "deny" and "did not finish" in verdict.detail


def server(name, **schemas):
    tools = {tool: json.dumps({"name": tool, "inputSchema": s}) for tool, s in schemas.items()}
    seen = Survey(era="modern", name=name, version="1", features=("resources",), tools=tools)
    return lock_server(Server(), Launch(name=name), seen)


WRITE = {
    "properties": {
        "path": {"type": "string"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "tree": {"$ref": "#/$defs/tree"},
        "anything": {},
    },
    "required": ["path", "limit", "tags", "tree"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"size": {"type": "number"}, "left": {"$ref": "#/$defs/tree"}},
            "required": ["size"],
        }
    },
}
SERVERS = {
    "p": server("p", write=WRITE, list={}),
    "q": server("q", write={"properties": {"path": {"type": "integer"}}}),
}
ON_WRITE = 'action == Action::"write"', 'resource == Server::"p"'


@pytest.mark.parametrize(
    "text",
    [
        "// nothing yet\n",
        forbid(ETC, resource=ON_WRITE[1]),
        forbid(
            'context.arguments.tags.contains("x") || context.arguments.tree.size > 3', *ON_WRITE
        ),
        forbid("context.arguments has limit && context.arguments.limit > 3", *ON_WRITE),
        forbid('context.arguments has anything && context.arguments.anything like "x*"'),
        forbid('context.arguments.uri like "file:*"', 'action == Action::"resources/read"'),
        forbid('principal == Desktop::"ann" && action == Action::"list" && context.hour < 8'),
        forbid("true", 'action in [Action::"write", Action::"list"]'),
        forbid("true", 'action == Action::"any"', 'resource == Server::"unreviewed"'),
    ],
)
def test_review_accepts(text):
    validate(text, SERVERS, [*SERVERS, "unreviewed"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n\nforbid (principal, action) when { true };", "line 3 is not valid Cedar"),
        (forbid("context.arguments.path == \u201cx\u201d"), "straight quotes"),
        ("forbid (principal, action, resource)", "does not end"),
        ("permit (principal, action, resource);", "cannot widen"),
        ("forbid (principal == ?principal, action, resource);", "template"),
        ("@Ask " + forbid("true"), "annotation @Ask"),
        (forbid("(" * 5000 + "true" + ")" * 5000), "levels of brackets"),
        (forbid("true || " * 5000 + "true"), "operators"),
        (forbid("true", 'action == Action::"wirte"'), "Did you mean `write`"),
        (forbid("true", 'action == Action::"list"', 'resource == Server::"q"'), "not on offer"),
        (forbid('resource == Server::"pp"'), "server `pp`"),
        (forbid("true", resource='resource == Tool::"write"'), "unknown type `Tool`"),
        (forbid("context.arguments has pth"), "Did you mean `path`"),
        (forbid("context.arguments.limit > 3", *ON_WRITE), "context.arguments has limit &&"),
        (forbid("context.arguments.path > 3", *ON_WRITE), "p / write: .*expected Long"),
        (forbid(ETC), "q / write: .*expected String"),
        (forbid("context.hours > 3"), "`context.hours`.*Did you mean `hour`"),
        (forbid("context has argument"), "Did you mean `arguments`"),
        (forbid("context.arguments.tree has sise", *ON_WRITE), "Did you mean `size`"),
    ],
    ids=lambda value: value[-40:],
)
def test_review_refuses(text, words):
    with pytest.raises(Problem, match=words):
        validate(text, SERVERS, SERVERS)


def test_cedar_is_imported_only_for_rules():
    code = "import sys, ecl_sidecar.launcher, ecl_sidecar.cli.servers; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"ecl_sidecar.decision.engine" in loaded and b"cedarpy" not in loaded


TEXT = "context.arguments has text && context.arguments.text"
RULES = f"""\ufeff@id("no-secrets") {forbid(f'{TEXT} like "*hunter2*"')}\
@id("careful") @ask {forbid(f'{TEXT} == "careful"')}""".replace("\n", "\r\n")
GRANTS = 'grant = "allow"\ntools = { write = "ask", read = { inside = { path = "/srv" } } }'
CLAIM = 'rules = "my.cedar"\n' + puppet(more=GRANTS)


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(serve=False)
    (gateway.home / "my.cedar").write_text(RULES)
    assert "rule | @id" in gateway.declare(CLAIM).stdout
    return gateway.serve()


def effects(call):
    (basis,) = call["record"]["decision"]["response"]["extensions"]
    inputs = {each["input"].rpartition(":")[2]: each for each in basis["value"]["inputs"]}
    assert inputs["rules"]["class"] == inputs["arguments"]["class"] == "actor_supplied"
    acting = {name: each["effect"] for name, each in inputs.items() if each["effect"] != "none"}
    return basis["value"]["verifiable_only_outcome"], acting


SUPPORT = dict.fromkeys(("grant", "caller", "controls"), "supports")


def test_the_operator_learns_which_rule_decided_and_the_agent_does_not(gateway):
    client = gateway.client()
    assert text_of(client.call("echo", text="x" * 100_000)) == "x" * 100_000
    refusal = client.call("echo", text="it is hunter2")
    assert code_of(refusal) == -31001
    assert not any(word in json.dumps(refusal) for word in ("no-secrets", "hunter2", "forbid"))
    call = gateway.last_call()
    assert effects(call) == ("admit", SUPPORT | {"rules": "restricts"})
    assert "the rule `no-secrets` (line 1)" in gateway.run("show", call["summary"]["id"]).stdout
    assert code_of(client.call("read", path="/srv/../etc/passwd")) == -31001
    assert effects(gateway.last_call()) == ("admit", SUPPORT | {"arguments": "restricts"})


def test_only_an_answer_to_the_call_meets_a_rules_ask(gateway):
    gateway.run("approve", "--tool", "p", "write", "--for", "1h")
    client = gateway.client()
    assert "result" in client.call("write", path="a", text="plain")
    sent = client.start("write", path="a", text="careful")
    (waiting,) = eventually(lambda: gateway.json("pending"))
    assert waiting["why"] == "the rule `careful` (line 2) asks"
    gateway.run("approve", waiting["id"])
    assert text_of(client.answer(sent)) == "careful"


def test_a_review_leaves_no_process_of_the_earlier_rules(gateway):
    client, counts = gateway.client(), []
    for n in range(3):
        gateway.declare(f"{CLAIM}[limits]\ncall_seconds = {100 + n}")
        assert "result" in client.call("echo", text="x" * 10_000)
        (launcher,) = (
            p for p in psutil.Process(gateway.launcher.pid).children() if p.num_threads() > 1
        )
        counts.append(len(launcher.children()))
    gateway.declare(CLAIM)
    assert counts == [1, 1, 1]


def test_an_edit_waits_for_review_and_a_dry_run_shows_its_effect(gateway):
    client, file = gateway.client(), gateway.home / "my.cedar"
    for text in ("old", "new"):
        assert text_of(client.call("run", code="", text=text)) == "done"
    file.write_text(forbid(f'{TEXT} == "new"'))
    (gateway.home / "claim.toml").write_text(CLAIM.replace("tools = {", 'tools = { run = "ask",'))
    assert "my.cedar has edits" in gateway.run("status").stdout
    found = gateway.json("dry-run", "--tool", "run")
    assert [(each["now"], each["draft"], each["why"]) for each in found["changes"]] == [
        ("allow", "ask", "the grant is `ask`"),
        ("allow", "deny", "the rule at line 1 forbids it"),
    ]
    assert "Of 1 recorded calls, 1 would change." in gateway.run("dry-run", "-n", "1").stdout
    assert text_of(client.call("echo", text="new")) == "new"
    gateway.run("review", "--yes")
    assert code_of(client.call("echo", text="new")) == -31001
    file.write_text("forbid;")
    assert "my.cedar: The rule at line 1" in gateway.run("review", "--yes", check=False).stderr
