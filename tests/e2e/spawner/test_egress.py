"""The gateway runs in one network namespace and its hosts in another. Neither has a way out."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ecl_sidecar.claim.hosts import check_hosts, is_public, rules_of
from ecl_sidecar.egress import dns
from ecl_sidecar.egress.proxy import LOGGED_PER_MINUTE
from ecl_sidecar.errors import Problem
from harness.client import eventually, text_of
from harness.gateway import Gateway, puppet
from harness.inside import value
from harness.sdks import NODE, server_command
from harness.tls import Authority

IP = shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin")
OWN, SITE, OTHER, PRIVATE = "11.0.0.1", "11.0.0.2", "11.0.0.3", "10.9.0.2"
NAMES = {
    "site.test": [SITE],
    "slow.test": ["11.0.0.4"],
    "a.wild.test": ["11.0.0.5"],
    "other.test": [OTHER],
    "intranet.test": [PRIVATE],
    "mixed.test": [PRIVATE, SITE],
    "loop.test": ["127.0.0.1"],
    "own.test": [OWN],
    "db.test": [PRIVATE],
    "later.test": [SITE],
}
LISTED = """
grant = "allow"
network = "hosts"
secrets = ["TOKEN"]
[servers.listed.hosts]
"Site.test" = 100
"site.test:7" = 100
"slow.test" = 2
"*.wild.test" = 100
"intranet.test" = 100
"moving.test" = 100
"localhost:8081" = 100
"localhost:8082" = 100
"db.test:8080" = 100
"later.test:8080" = 100
"10.9.0.2:7" = 100
"""
PUBLIC = 'grant = "allow"\nnetwork = "public"'
GET = """
import http.client
def get(host, port=80, path="/"):
    connection = http.client.HTTPConnection(host, port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    except OSError:
        return "refused"
"""
LOCAL_SERVICES = """
import socket, sys, threading
def serve(listener):
    while True:
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nlocal")
for host, port in ("", 8081), ("::1", 8082), ("", 8083):
    family = socket.AF_INET6 if host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    threading.Thread(target=serve, args=[listener], daemon=True).start()
print(flush=True)
sys.stdin.read()
"""
NODE_SERVER = """
const tools = [{name: "get", inputSchema: {type: "object"}}];
const get = (url) => fetch(url).then((reply) => reply.text(), () => "refused");
require("readline").createInterface({input: process.stdin}).on("line", async (line) => {
  const {id, method, params} = JSON.parse(line);
  const serverInfo = {name: "n", version: "1"};
  const text = params?.arguments && await get(params.arguments.url);
  const result = {
    initialize: {protocolVersion: "2025-11-25", capabilities: {}, serverInfo},
    "tools/list": {tools},
    "tools/call": {content: [{type: "text", text}]},
  }[method];
  const answer = result ? {result} : {error: {code: -32601, message: "no"}};
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, ...answer}));
});
"""


class Net(Gateway):
    def connect_command(self, name):
        return [*self.as_agent, *self.command[4:], "connect", name]

    def serve(self):
        """The usual word of readiness cannot leave a network namespace."""
        with open(self.folder / "serve.log", "ab") as log:
            self.launcher = subprocess.Popen([*self.command, "serve"], stdout=log, stderr=log)
        eventually(lambda: "serving" in self.service_log())
        return self

    def names(self, **more):
        (self.folder / "names.json").write_text(json.dumps(NAMES | more))

    def asked(self):
        return (self.folder / "asked").read_text()

    def refusals(self, server):
        rows = self.json("log", "-n", "0", "--outcome", "egress-refused", "--server", server)
        return [row["why"] for row in rows]


def ip(words, stdin=None):
    subprocess.run([IP, *words.split()], input=stdin, check=True, capture_output=True)


@pytest.fixture(scope="module")
def net(root):
    if not IP:
        pytest.skip("needs iproute2")
    with contextlib.ExitStack() as stack:
        for name in ("desk", "world"):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip("-n desk link add wire type veth peer name wire netns world")
        for name, addresses in {
            "desk": [OWN, "10.9.0.1"],
            "world": [SITE, OTHER, "11.0.0.4", "11.0.0.5", PRIVATE],
        }.items():
            for address in addresses:
                ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        ip("-n desk address add 11.9.0.1/24 dev lo")  # which makes that whole range its own
        ip("netns exec desk tee /proc/sys/net/ipv4/ip_nonlocal_bind", b"1")  # as failover needs
        os.makedirs("/etc/netns/desk", exist_ok=True)
        Path("/etc/netns/desk/resolv.conf").write_text(f"nameserver {SITE}\n")
        gateway = stack.enter_context(Net(True))
        gateway.command[:0] = [IP, "netns", "exec", "desk"]
        gateway.names()
        (gateway.folder / "asked").touch()
        program = [sys.executable, Path(__file__).with_name("world.py"), gateway.folder]
        program.append(Authority(gateway.folder).issue("site.test"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        world = subprocess.Popen([IP, "netns", "exec", "world", *program], **pipes)
        assert stack.enter_context(world).stdout.readline()
        gateway.run("secret", "set", "listed", "TOKEN", stdin="Hunter2-hunter2")
        claim = puppet("listed", more=LISTED) + puppet("closed")
        claim += puppet("public", more=PUBLIC) + puppet("flood", more=PUBLIC)
        claim += puppet("open", more='grant = "allow"\nnetwork = "any"')
        gateway.declare(claim)
        yield gateway.serve()


@pytest.fixture(scope="module")
def listed(net):
    return net.client("listed")


@pytest.fixture(scope="module")
def public(net):
    return net.client("public")


def get(client, *where):
    return value(client, f"get(*{where!r})", GET)


def test_any_reaches_the_private_host_and_the_default_reaches_nothing(net):
    assert get(net.client("open"), "intranet.test") == f"page of {PRIVATE}"
    closed = net.client("closed")
    assert [get(closed, host) for host in ("site.test", SITE, PRIVATE)] == ["refused"] * 3
    assert value(closed, "[name for _, name in socket.if_nameindex()]") == ["lo"]


def test_public_reaches_any_port_by_name_or_address(public):
    assert get(public, "site.test") == get(public, "mixed.test") == f"page of {SITE}"
    assert get(public, OTHER, 8080) == f"page of {OTHER}"
    assert get(public, "unknown.test") == get(public, SITE, 81) == "refused"


@pytest.mark.parametrize(
    ("host", "logged"),
    [
        ("intranet.test", f"intranet.test was refused: it resolves to {PRIVATE}"),
        ("loop.test", "loop.test was refused: it resolves to 127.0.0.1"),
        (PRIVATE, f"{PRIVATE}:80 was refused: that address is not public"),
        (f"::ffff:{PRIVATE}", f"{PRIVATE}:80 was refused: that address is not public"),
        ("own.test", "own.test:80 was refused: that address is this machine's own"),
        ("11.9.0.7", "11.9.0.7:80 was refused: that address is this machine's own"),
    ],
)
def test_public_refuses_and_logs_what_is_not_public(net, public, host, logged):
    before = net.service_log().count(logged)
    assert get(public, host, 80, "/never") == "refused"
    assert net.service_log().count(logged) > before
    assert "/never" not in net.asked()


def test_hosts_reaches_only_the_listed_names_and_ports(net, listed):
    assert get(listed, "SITE.test") == f"page of {SITE}"
    assert get(listed, "a.wild.test") == "page of 11.0.0.5"
    for where in (
        ("site.test", 8080),
        (OTHER, 80),
        ("intranet.test", 80),
        ("wild.test", 80),
        ("notwild.test", 80),
    ):
        assert get(listed, *where, "/never") == "refused", where
    assert value(listed, "get(os.environ['TOKEN'] + '.other.test', 80, '/never')", GET) == "refused"
    assert not any(word in net.asked() for word in ("/never", "unter2", "notwild"))
    refusals = net.refusals("listed")
    assert "site.test:8080 was refused: it is not in `hosts`." in refusals
    assert "[secret TOKEN].other.test was refused: it is not in `hosts`." in refusals
    assert "unter2" not in net.service_log()


def test_a_name_that_turns_private_is_refused_from_then_on(net, listed):
    net.names(**{"moving.test": [SITE]})
    assert get(listed, "moving.test") == f"page of {SITE}"
    net.names(**{"moving.test": [PRIVATE]})
    assert get(listed, "moving.test", 80, "/never") == "refused"
    assert "/never" not in net.asked()


def test_a_listed_port_of_this_machine_or_a_private_host_is_all_that_opens(net, listed):
    program = [sys.executable, "-c", LOCAL_SERVICES]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([IP, "netns", "exec", "desk", *program], **pipes) as services:
        assert services.stdout.readline()
        for where in ("localhost", 8081), ("127.0.0.1", 8081), ("localhost", 8082):
            assert get(listed, *where) == "local"
        assert get(listed, "db.test", 8080) == f"page of {PRIVATE}"
        net.names(**{"later.test": [PRIVATE], "db.test": ["127.0.0.1"]})
        for where in (
            ("localhost", 8083),
            ("127.0.0.2", 8081),
            ("10.9.0.1", 8081),
            (PRIVATE, 80),
            ("later.test", 8080),
            ("db.test", 8080),
        ):
            assert get(listed, *where, "/never") == "refused", where
    net.names()
    assert "/never" not in net.asked()
    assert "db.test was refused: it resolves to 127.0.0.1" in net.service_log()


def test_a_listed_host_does_not_open_another_site_at_its_address(net, listed):
    ask = """
        def ask(host):
            with socket.create_connection(("site.test", 80)) as connection:
                connection.sendall(f"GET /{host} HTTP/1.1\\r\\nHost: {host}\\r\\n\\r\\n".encode())
                return connection.recv(12).decode()
        def ask_over_tls(name):
            import ssl
            context = ssl._create_unverified_context()
            plain = socket.create_connection(("site.test", 443))
            with context.wrap_socket(plain, server_hostname=name) as connection:
                connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
                return connection.recv(12).decode()
    """
    assert value(listed, "ask_over_tls('site.test')", ask) == "HTTP/1.0 200"
    assert value(listed, "attempt(ask_over_tls, 'neighbour.test')", ask) == "ECONNRESET"
    assert value(listed, "ask('site.test')", ask) == "HTTP/1.0 200"
    assert value(listed, "attempt(ask, 'neighbour.test')", ask) == "ECONNRESET"
    assert "neighbour" not in net.asked()
    assert "neighbour.test:80 was refused: it is not in `hosts`." in net.service_log()


def test_a_rate_is_shared_by_all_of_a_servers_processes(net, listed):
    twice = "[get('slow.test') for _ in range(3)]"
    assert value(listed, twice, GET) == ["page of 11.0.0.4"] * 2 + ["refused"]
    another = net.client("listed")
    assert get(another, "slow.test") == "refused"
    assert get(another, "site.test") == f"page of {SITE}"
    assert "slow.test has had its 2 connections a minute" in net.service_log()


def test_a_stream_arrives_whole_and_a_reset_stays_a_reset(listed):
    exchange = """
        def exchange(data):
            with socket.create_connection(("site.test", 7)) as connection:
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                return connection.makefile("rb").read() == data
    """
    assert value(listed, "exchange(bytes(1) + os.urandom(8 << 20))", exchange) is True
    assert value(listed, "attempt(exchange, b'reset')", exchange) == "ECONNRESET"


def test_another_resolver_other_datagrams_and_the_rules_are_out_of_reach(net, listed):
    tries = f"""
        def datagram(port, data):
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.settimeout(20)
                sender.connect(("{SITE}", port))
                sender.send(data)
                return sender.recv(512)
        query = b"id\\1\\0\\0\\1" + bytes(6) + b"\\6direct\\4test\\0\\0\\1\\0\\1"
    """
    assert value(listed, "datagram(53, query)[3] & 15", tries) == dns.NO_SUCH_NAME
    assert "direct" not in net.asked()
    assert value(listed, "attempt(datagram, 443, b'x')", tries) == "ECONNREFUSED"
    assert value(listed, f"subprocess.call(['{IP}', 'link', 'set', 'lo', 'down'])") != 0
    assert value(listed, "[name for _, name in socket.if_nameindex()]") == ["lo"]


def test_a_flood_of_refusals_is_counted_and_not_listed(net):
    client = net.client("flood")
    value(client, f"[get('{PRIVATE}') for _ in range({LOGGED_PER_MINUTE + 30})]", GET)
    client.close()
    eventually(lambda: "more lookups or connections were refused" in net.service_log())
    *listed, count = net.refusals("flood")
    assert (len(listed), count.split()[0]) == (LOGGED_PER_MINUTE, "30")


def test_mcp_server_fetch(net):
    command = server_command("fetch")
    without_npm = ["--env", "PATH=/nonexistent"]  # or it would try to install a parser of HTML
    options = ["--network", "public", "--grant", "allow", "--yes", *without_npm]
    net.run("add", "fetch", *options, "--", *command)
    client = net.client("fetch")
    assert f"page of {SITE}" in text_of(client.call("fetch", url="http://site.test/html"))
    for url in ("http://intranet.test/never", "http://site.test/inward"):
        response = client.call("fetch", url=url)
        assert "error" in response or response["result"]["isError"]
    assert "/never" not in net.asked() and "from-a-redirect" not in net.asked()
    assert net.service_log().count("egress of fetch: intranet.test was refused") >= 2


@pytest.mark.skipif(not NODE, reason="needs Node")
def test_the_fetch_of_node(net):
    (script := net.folder / "server.js").write_text(NODE_SERVER)
    options = ["--network", "site.test,intranet.test", "--grant", "allow", "--yes"]
    net.run("add", "node", *options, "--", NODE, script)
    client = net.client("node")
    assert text_of(client.call("get", url="http://site.test/")) == f"page of {SITE}"
    for url in ("http://other.test/never", "http://site.test/inward", f"http://{OTHER}/never"):
        assert text_of(client.call("get", url=url)) == "refused"
    assert "/never" not in net.asked() and "from-a-redirect" not in net.asked()


def test_a_trial_review_shows_no_limit_as_if_it_held(deploy):
    gateway = deploy(separate=False, serve=False)
    claim = puppet(more='network = "hosts"\nhosts = {"site.test" = 5}')
    (gateway.home / "claim.toml").write_text(claim)
    summary = gateway.run("review", check=False).stdout
    assert "all that you can" in summary and "site.test" not in summary
    shown = gateway.run("review", "--yes", "--full").stdout
    limits = [line for line in shown.splitlines() if "site.test" in line or "network " in line]
    assert len(limits) == 2 and all("(not enforced)" in line for line in limits)
    assert "It runs as you, unconfined" in shown


def test_which_addresses_are_public():
    private = "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.2 169.254.1.1 172.31.0.1 192.0.0.9 192.168.0.1"
    private += " 198.18.0.1 203.0.113.1 224.0.1.1 240.0.0.1 255.255.255.255"
    assert not any(map(is_public, private.split()))
    assert all(map(is_public, (SITE, "172.32.0.1", "100.128.0.1")))


@pytest.mark.parametrize(
    "entry", ["localhost", "10.0.0.1", "224.0.0.1:80", "a..b", ".", "a.test:70000"]
)
def test_an_entry_that_could_never_work_is_refused(entry):
    with pytest.raises(Problem, match="is not a"):
        check_hosts({entry: 1})


def test_the_most_specific_rule_comes_first():
    entries = ["a.b.test:443", "a.b.test", "*.b.test", "*.test"]
    assert [rule.entry for rule in rules_of(dict.fromkeys(entries[::-1], 1))] == entries


def test_no_packet_upsets_the_dns_reader():
    query = b"id\1\0\0\1" + bytes(6) + b"\4Site\4test\0\0\1\0\1"
    assert dns.read_question(query).name == "site.test"
    assert dns.read_question(query.replace(b"Site", b"a.\x1bb")) is None
    chance = random.Random(1)
    for _ in range(5000):
        packet = bytearray(query[: chance.randint(1, len(query) + 20)])
        packet[chance.randrange(len(packet))] = chance.randrange(256)
        if question := dns.read_question(bytes(packet)):
            assert question.name.isprintable()
            assert len(question.answer(dns.FOUND, [SITE] * 99)) <= 512
