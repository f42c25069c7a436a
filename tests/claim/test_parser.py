"""A claim reads the same however it was saved, and a mistake is named with its fix."""

import pytest

from ecl_sidecar.claim.parser import MAX_BYTES, parse_claim, read_claim
from ecl_sidecar.errors import Problem

SERVER = '[servers.a]\ncommand = ["/bin/a"]\n'
CLEAN = f'# Mine\nformat = 1\n\n{SERVER}grant = "deny"\n\n[servers.a.tools]\nRead = "allow"\n'
REMOTE = '[servers.a]\nurl = "https://example.com/mcp"\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", "  # a remark\n\t"),
        CLEAN.replace("deny", "Deny").replace("allow", "ALLOW"),
        CLEAN.replace('"allow"', '{ grant = "allow" }'),
        "servers.a = { command = ['/bin/a'], grant = 'deny', tools.Read = 'allow' }",
    ],
)
def test_ways_of_writing_one_claim(tmp_path, text):
    (path := tmp_path / "claim.toml").write_bytes(text.encode())
    server = read_claim(path).servers["a"]
    assert server.command == ("/bin/a",)
    assert server.controls("tools/call", "Read").grant == "allow"
    assert server.controls("tools/call", "read").grant == "deny"


def test_what_is_left_out_is_closed():
    server = parse_claim(SERVER, "claim.toml").servers["a"]
    assert (server.network, server.share, server.sampling) == ("none", (), False)
    assert server.controls("tools/call", "any").grant == "ask"


@pytest.mark.parametrize(
    ("text", "cause", "fix"),
    [
        ("[server.a]", "`server` is not a setting", "Did you mean `servers`?"),
        (SERVER + 'Grant = "ask"', "`servers.a.Grant` is not a setting", "`grant`"),
        (SERVER + 'grant = "alow"', '`servers.a.grant` cannot be "alow"', "`allow`"),
        (SERVER + 'grant = ""', "`servers.a.grant`", "Choose from: allow, ask, deny."),
        (SERVER + 'tools."x.y" = "denied"', '`servers.a.tools."x.y"`', "`deny`"),
        (SERVER + 'tools = ["x"]', "`servers.a.tools` must be a table", "[servers.a.tools]"),
        (SERVER + 'share = "/srv"', "`servers.a.share` must be a list", '["/srv"]'),
        (SERVER + 'share = ["~/x"]', "`servers.a.share`", "an absolute path"),
        (SERVER + 'sampling = "no"', "`servers.a.sampling`", "true or false"),
        (SERVER + "env.PORT = 80", "`servers.a.env.PORT`", "text in quotes"),
        (SERVER + 'env.T = "x"\nsecrets = ["T"]', "`servers.a.env.T` is also a secret", "Remove"),
        (SERVER + 'npm = "a"', "`servers.a.npm` cannot go with `command`", "Keep one"),
        (SERVER + 'args = ["x"]', "`servers.a.args` has no effect", "Remove"),
        (SERVER + 'network = "hosts"', "`servers.a.hosts`", "both"),
        (SERVER + "tools.x.read_back.tool = 'y'", "`servers.a.tools.x.read_back.match`", "Add"),
        (
            SERVER + "methods = { 'prompts/get' = 'deny', 'Prompts/Get' = 'allow' }",
            "`servers.a.methods` has one key in two spellings",
            "Keep one",
        ),
        ("[servers.a]", "`servers.a.command` is missing", "Add command"),
        ('[servers.a]\ncommand = "a -v"', "`servers.a.command`", "a list of words"),
        ('[servers."my a"]\nnpm = "a"', '`servers."my a"`', "letters, digits"),
        (REMOTE.replace("https", "http"), "`servers.a.url` must start with https://", ""),
        (REMOTE.replace("example", "[example"), "`servers.a.url` must be a URL", "https://"),
        (REMOTE.replace(".com", ".com:99999"), "`servers.a.url` must be a URL", "https://"),
        ("limits.call_seconds = 0", "`limits.call_seconds` cannot be 0", "from 1 to 86400"),
        ("limits.call_seconds = true", "`limits.call_seconds` cannot be true", "whole number"),
        ("limits.authorization_seconds = 1", "`limits.release_guard_ms`", "shorter"),
        ('format = "1"', "`format`", "without quotes"),
        ("format = 2", "`format` cannot be 2", "reads only 1"),
        (SERVER + "grant = allow", "line 3", "straight quotes"),
        (SERVER + "grant = \u201callow\u201d", "line 3", "left double quotation mark"),
        (SERVER + 'grant =\u00a0"allow"', "line 3", "no-break space"),
        (SERVER.replace("\n", "\r"), "line 1", "bare CR"),
        (f"```toml\n{SERVER}```", "line 1", "Markdown"),
        (SERVER + SERVER, "twice", ""),
        pytest.param("a = " + "[" * 100_000, "not valid TOML", "", id="nested"),
    ],
)
def test_a_mistake_is_reported_with_its_key_and_a_fix(text, cause, fix):
    with pytest.raises(Problem) as raised:
        parse_claim(text, "claim.toml")
    assert raised.value.cause.startswith("claim.toml")
    assert cause in raised.value.cause and fix in raised.value.fix


@pytest.mark.parametrize(
    "text",
    [
        REMOTE.replace("//", "//me:hunter22@"),
        REMOTE.replace("mcp", "mcp?token=hunter22"),
        REMOTE + 'headers.Authorization = "Bearer hunter22"',
        SERVER + "env.TOKEN = hunter22",
        '"\\u001b[2J" = 1',
        '[servers]\n"a" = "\\u001b[2J"',
    ],
)
def test_a_message_repeats_no_credential_and_no_control_character(text):
    with pytest.raises(Problem) as raised:
        parse_claim(text, "claim.toml")
    assert "hunter22" not in str(raised.value) and str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(CLEAN.encode("utf-16"), "not UTF-8"), (b"#" * (MAX_BYTES + 1), "larger than 4 MiB")],
    ids=["utf-16", "huge"],
)
def test_a_file_that_cannot_be_a_claim(tmp_path, data, cause):
    (path := tmp_path / "claim.toml").write_bytes(data)
    with pytest.raises(Problem, match=cause):
        read_claim(path)


@pytest.mark.parametrize("header", ['X-Session = "main"', 'X-Site = "aB3dE5fG7hI9jK1lM3nO"'])
def test_a_header_that_may_be_a_setting_does_not_stop_the_claim(header):
    assert parse_claim(f"{REMOTE}headers.{header}", "claim.toml").servers["a"].headers
