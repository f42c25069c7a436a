"""The bounds on arguments."""

import pytest

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.claim.parser import parse_claim
from ecl_sidecar.decision.bounds import out_of_bounds
from ecl_sidecar.ecl.canonical import read_number
from ecl_sidecar.errors import Problem

INSIDE, ONE_OF = Tool(inside={"path": "/srv/data/"}), Tool(one_of={"mode": ("read", 1)})


@pytest.mark.parametrize(
    "path",
    [
        "/srv/data",
        "/srv/data/a",
        "//srv/./data//a/",
        "/srv/data/..a",
        "/srv/data/a.. b/100%",
        ["/srv/data/a"],
    ],
)
def test_a_path_in_the_folder_passes(path):
    assert out_of_bounds(INSIDE, {"path": path}, ()) is None


@pytest.mark.parametrize(
    "path",
    [
        "/srv/data/../secret",
        "/srv/data//..//secret",
        "/srv/data/link/../a",
        "/tmp/link/../../srv/data/a",
        "/srv/data/.. ",
        "/srv/data/%2e%2E%2fsecret",
        "/srv/data/..\\secret",
        "/srv/database",
        "/srv",
        "srv/data/a",
        "~/srv/data",
        "file:///srv/data/a",
        "/srv/data/a\0",
        "",
        None,
        7,
        [],
        ["/srv/data/a", "/etc/passwd"],
        [["/srv/data/a"]],
        {"path": "/srv/data/a"},
    ],
)
def test_any_other_value_is_denied(path):
    assert "`inside` holds `path`" in out_of_bounds(INSIDE, {"path": path}, ()).detail


def test_one_of_compares_json_values():
    for mode in ("read", 1, ["read", 1]):
        assert out_of_bounds(ONE_OF, {"mode": mode}, ()) is None
    for mode in ("Read", "1", True, None, [], ["read", "write"], {"read": 1}):
        assert out_of_bounds(ONE_OF, {"mode": mode}, ()).outcome == "deny"


def test_a_bounded_argument_must_be_given():
    assert [out_of_bounds(each, {}, ()).outcome for each in (INSIDE, ONE_OF)] == ["deny"] * 2


@pytest.mark.parametrize("twin", ["PATH", "path\0x", "pa_th", "Pa-th"])
def test_a_twin_in_another_spelling_is_denied_unless_the_tool_declares_it(twin):
    arguments = {"path": "/srv/data/a", twin: "/etc/passwd"}
    assert out_of_bounds(INSIDE, arguments, {"path"}).outcome == "deny"
    assert out_of_bounds(INSIDE, arguments, {"path", twin}) is None


def tool(text):
    claim = parse_claim(f'[servers.s]\ncommand = ["/s"]\n[servers.s.tools.t]\n{text}', "claim")
    return claim.servers["s"].tools["t"]


def asked(bound, value):
    """The values that make a call ask."""
    verdict = out_of_bounds(tool(f'otherwise = "ask"\n{bound}'), {"x": value}, ())
    assert verdict is None or verdict.outcome == "challenge"
    assert (out_of_bounds(tool(bound), {"x": value}, ()) or [None])[0] == (verdict and "deny")
    return [each.value for each in verdict.unlisted] if verdict else []


HOSTS = '{ x = ["known.com", "*.wide.org", "port.net:8443"] }'


@pytest.mark.parametrize(
    "url",
    [
        "https://known.com",
        "HTTP://Known.com:80/a@b?c#d",
        "known.com/page",
        "https://a.b.wide.org/",
        "https://port.net:8443/",
    ],
)
def test_a_url_at_a_listed_host_passes(url):
    assert asked(f"url_host = {HOSTS}", url) == []


@pytest.mark.parametrize(
    "url",
    [
        "https://known.com.new.test/",
        "https://unknown.com",
        "https://wide.org",
        "https://notwide.org",
        "https://known.com:8443",
        "https://port.net",
        "https://known.com@new.test",
        "https://new.test\\@known.com",
        "https://new.test\\.wide.org",
        "https://new.test#.wide.org",
        "https://kn\N{CYRILLIC SMALL LETTER O}wn.com",
        "https://\N{KELVIN SIGN}nown.com",
        "https://known%2ecom",
        "https://known.com./",
        "https://known.com/\nhttps://new.test",
        " https://known.com",
        "file://known.com/etc/passwd",
        "http\N{LATIN SMALL LETTER LONG S}://known.com/../../etc/passwd",
        "https://known.com#@new.test/",
        "https://known.com?@new.test/",
        "https://known.com/a,https://new.test",
        "known.com/../../etc/passwd",
        ["https://known.com", "https://new.test"],
        {"href": "https://known.com"},
        None,
    ],
)
def test_any_other_url_asks(url):
    assert len(asked(f"url_host = {HOSTS}", url)) == 1


def test_only_the_strangers_among_the_recipients_ask():
    bound = 'mail_domain = { x = ["known.com", "Ann@Free.org"] }'
    assert asked(bound, ["a.b+c@KNOWN.com", "Ann@free.org; b@known.com"]) == []
    assert asked(bound, ["a@known.com, bob@free.org", "a@x.known.com"]) == [
        "bob@free.org",
        "a@x.known.com",
    ]
    for odd in (
        "ann@free.org",
        "a@new.test@known.com",
        "a%new.test@known.com",
        '"a@known.com" <b@new.test>',
        "a@known.com b@new.test",
        "a@known.com\nBcc: b@new.test",
        "a@known.com,",
        "known.com",
    ):
        assert len(asked(bound, odd)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "No link, e.g. in notes.txt at 10.30 or v1.2.3 // really",
        "See (https://known.com/a/main.py), “known.com” or _www.wide.org_.",
        '<a href="https://known.com">here</a>, or write to first.last@known.com',
        "<a style='color: red' title='see https://known.com now' href=' https://known.com\n'>",
        "x = https://known.com\nThanks, https://known.com\N{NO-BREAK SPACE}& goodbye",
    ],
)
def test_a_text_with_only_listed_links_passes(text):
    assert asked(f"link_hosts = {HOSTS}", text) == []


@pytest.mark.parametrize(
    "text",
    [
        "Check www.new.test",
        "new.test.",
        "[known.com](https://known.com/a)[b](https://new.test)",
        "![](//new/a.png)",
        "https://known.com/go?to=new.test",
        'https://known.com"@2130706433',
        "http:2130706433",
        "http://[::1]/",
        "10.0.0.1/a",
        "new&#46;test",
        "new&#" + "0" * 5000 + "46;test",
        "new%2etest",
        "new\\.test",
        "new。test",
        "new.\N{ZERO WIDTH SPACE}test",
        "\N{SNOWMAN}known.com",
        "1.5/new.test",
        "mail a@new.test",
        "secret.new.test@notes.txt",
        '<img src="ht\ntps:/\n/new.\ntest/?secret">',
        "<img src=h&#9;ttps:/&Tab;/new.&NewLine;test/?secret>",
        '<img alt="a=" src="ht\ntps:/\n/new.\ntest/">',
        '<img src="https://known.com @2130706433/?secret">',
        'Look:<img src="https://known.com @2130706433/?secret">',
        "x=y<img/src=h&#9;ttps:/&#9;/2130706433>",
        "![](https://known.com\N{NO-BREAK SPACE}@2130706433/?secret)",
        "![](<https://known.com @2130706433/?secret>)",
        "<p style='background: url(\\2f\\2f new\\2e test/?secret)'>",
        {"blocks": [{"text": "new.test"}]},
        pytest.param("a " * 200_000, id="too long"),
    ],
)
def test_any_other_link_asks(text):
    assert asked(f"link_hosts = {HOSTS}", text)


def test_a_range_is_exact_and_holds_only_numbers():
    bound = "range = { x = { min = 0.1, max = 9007199254740993 } }"
    for digits in ("0.1", "5", "9007199254740993"):
        assert asked(bound, read_number(digits)) == []
    for digits in ("0", "-1", "0.09999999999999999999", "9007199254740994", "1e300"):
        assert asked(bound, read_number(digits))
    for other in ("5", True, None, [], [5, 0]):
        assert asked(bound, other)


def test_an_optional_argument_may_be_left_out_or_empty():
    controls = tool('one_of = { cc = [] }\noptional = ["cc"]')
    for arguments in ({}, {"cc": None}, {"cc": []}, {"cc": ""}):
        assert out_of_bounds(controls, arguments, ()) is None
    for arguments in ({"cc": ["a"]}, {"cc": 0}, {"CC": "a"}):
        assert out_of_bounds(controls, arguments, ()).outcome == "deny"


def test_values_past_the_limits_cannot_be_remembered():
    controls = tool('one_of = { x = [] }\notherwise = "ask"')
    for value in ("a" * 5000, list(range(500))):
        assert out_of_bounds(controls, {"x": value}, ()).unlisted[-1].obstacle


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('otherwise = "ask"', "no effect without a bound"),
        ('one_of = { a = [] }\notherwise = "allow"', 'cannot be "allow"'),
        ('one_of = { a = [] }\noptional = ["b"]', "which has no bound"),
        ('url_host = { a = ["https://a.com"] }', "a host such as"),
        ("range = { a = { min = 2, max = 1 } }", "above its `max`"),
        ("range = { a = { max = nan } }", "must be a number"),
    ],
)
def test_a_mistaken_bound_is_named(text, cause):
    with pytest.raises(Problem, match=cause):
        tool(text)
