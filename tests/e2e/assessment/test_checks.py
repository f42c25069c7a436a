"""Each check passes on a good deployment, and fails once its fault is seeded."""

import base64
import contextlib
import grp
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from ecl_sidecar import linux
from ecl_sidecar.admin.assessment.checks import privileges
from ecl_sidecar.admin.assessment.checks.bypasses import program_of
from ecl_sidecar.admin.assessment.requirements import CHECKS, NOT_CHECKABLE, run_check
from ecl_sidecar.admin.assessment.target import Target
from ecl_sidecar.admin.install import units
from ecl_sidecar.claim.lock import Launch, Remote, write_lock
from ecl_sidecar.claim.parser import read_claim
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.paths import Layout
from harness.gateway import PUPPET, PYTHON, Gateway
from harness.tls import Authority

SECRET = "s3cret/value-of-the-token"
YEAR = 366 * 86_400 * 10**9
WITNESS = """[obligations."ecl.obligation.verify-witness.v1"]
verifier = "witness"
url = "https://witness.test"
issuers = ["urn:example:witness"]
"""
DECISION = '[decision]\nurl = "https://decide.test"\nprincipal = "urn:example:decider"\n'
OF_RUNNING_SERVERS = {"starts", "pins", "methods", "remotes"}


@pytest.fixture(scope="module")
def gateway(root):
    with Gateway(True) as gateway:
        gateway.code = gateway.folder / "code" / "notes_server.py"
        gateway.code.parent.mkdir()
        shutil.copy(PUPPET, gateway.code)
        gateway.run("secret", "set", "p", "TOKEN", stdin=SECRET)
        options = ["--secret", "TOKEN", "--share", gateway.agent_home, "--network", "any", "--yes"]
        gateway.run("add", "p", *options, "--", PYTHON, "-IS", gateway.code)
        yield gateway


class Bench(contextlib.ExitStack):
    """Ways to damage the deployment, each undone when the test ends."""

    def __init__(self, gateway, monkeypatch):
        super().__init__()
        self.gateway, self.home, self.agent = gateway, gateway.home, gateway.agent
        self.instance = Instance.open(Layout.under(str(self.home)))
        self.patch, self.later = monkeypatch.setattr, 0

    def target(self):
        return Target(self.instance.claim_file, self.instance, time.time_ns() + self.later)

    def check(self, name):
        return run_check(name, self.target())

    def keep(self, path):
        if path.exists():
            was = path.stat()
            self.callback(os.chown, path, was.st_uid, was.st_gid)
            self.callback(path.chmod, was.st_mode)
            if path.is_file():
                self.callback(path.write_bytes, path.read_bytes())
        else:
            self.callback(path.unlink, missing_ok=True)
        return path

    def chmod(self, path, mode):
        self.keep(path).chmod(mode)

    def give(self, path):
        os.chown(self.keep(path), self.agent.uid, -1)

    def write(self, path, text, mode=None):
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
            self.callback(shutil.rmtree, path.parent)
        self.keep(path).write_text(text)
        if mode:
            path.chmod(mode)

    def edit(self, path, old, new):
        assert old in path.read_text()
        self.write(path, path.read_text().replace(old, new, 1))

    def claim(self, more="", of_server=""):
        self.edit(self.instance.claim_file, "[servers.p]\n", f"{more}\n[servers.p]\n{of_server}\n")

    def disclose(self, path):
        self.edit(self.instance.claim_file, "[disclosures]\n", f'[disclosures]\n"{path}" = "Ok."\n')

    def sign(self, **changes):
        lock = replace(self.target().lock, **changes)
        self.keep(self.instance.lock_file)
        write_lock(self.instance, lock)

    def policy(self, change):
        document = json.loads(self.instance.trust_policy_file.read_text())
        change(document)
        self.write(self.instance.trust_policy_file, json.dumps(document))

    def trust(self, principal, purpose, **more):
        key = keys.make_key(self.instance, keys.Role("other", "service", (purpose,)), 1, 0)
        (self.instance.keys / "other-1.pem").unlink()
        key = msgspec.to_builtins(key) | {"principal": principal} | more
        self.policy(lambda policy: policy["keys"].append(key))

    def join(self, group):
        self.keep(Path("/etc/group"))
        self.keep(Path("/etc/gshadow"))
        subprocess.run(["/usr/sbin/groupadd", "-f", group], check=True)
        subprocess.run(["/usr/sbin/usermod", "-aG", group, self.agent.name], check=True)

    def start(self, *command, groups=(), **env):
        """As the agent. It runs until its input closes."""
        ids = {"user": self.agent.uid, "group": self.agent.gid, "extra_groups": groups}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        cwd = self.gateway.agent_home
        return self.enter_context(subprocess.Popen(command, cwd=cwd, env=env, **ids, **pipes))

    def serve(self, *prefix):
        self.patch(self.gateway, "command", [*prefix, *self.gateway.command])
        self.gateway.serve()
        self.callback(self.gateway.stop)

    def config(self, entry, name=".cursor/mcp.json"):
        self.write(self.gateway.agent_home / name, json.dumps({"mcpServers": {"x": entry}}))

    def sudo(self, rule, defaults="env_reset", lists_for="*"):
        """A stand-in that answers as sudo 1.9 does."""
        listing = (
            f"Matching Defaults entries for a on h:\n    {defaults}\n\n"
            f"User a may run the following commands on h:\n    {rule}"
        )
        script = f"#!/bin/sh\ncase $(id -u) in {lists_for}) echo '{listing}';; *) exit 1;; esac\n"
        self.write(self.gateway.folder / "bin" / "sudo", script, 0o755)
        self.patch(privileges, "PATH", str(self.gateway.folder / "bin"))

    def install(self):
        """The files by which a service counts as installed."""
        self.write(units.drop_in(units.unit_name(self.instance)), "")
        self.write(units.UNIT_FOLDER / units.SERVICE, "")
        self.write(self.gateway.folder / "release" / "module.py", "")
        self.patch(units, "CURRENT", self.gateway.folder / "release")
        self.patch(units, "PROGRAM", self.gateway.folder / "command")
        self.write(units.PROGRAM, "")
        return self

    def mount(self, options="size=100m", flags=0):
        owner = f"mode=700,uid={self.instance.gateway.uid}"
        linux.mount("tmpfs", str(self.instance.evidence), f"{options},{owner}", flags)
        self.callback(subprocess.run, ["umount", self.instance.evidence], check=True)


@pytest.fixture
def bench(gateway, monkeypatch):
    monkeypatch.chdir(gateway.folder)
    monkeypatch.setattr(privileges, "PATH", str(gateway.folder / "bin"))
    with Bench(gateway, monkeypatch) as bench:
        yield bench


def remap(b):
    server = b.target().lock.servers["p"]
    tools = server.tools | {"echo": replace(server.tools["echo"], definition='{"name":"echo"}')}
    b.sign(servers={"p": replace(server, tools=tools)})


def replace_key(b):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    pem = Ed25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption())
    b.write(b.instance.keys / "gateway-1.pem", pem.decode())


def revoke(name):
    def seed(b):
        entry = {"key_id": f"{b.instance.urn}:key:{name}", "effective_at": timestamp(10**18)}
        b.policy(lambda policy: policy["revocations"].append(entry | {"reason": "lost"}))

    return seed


def open_operator_socket(b):
    b.instance.run.mkdir(exist_ok=True)
    listener = b.enter_context(socket.socket(socket.AF_UNIX))
    (path := b.instance.run / "operator.sock").unlink(missing_ok=True)
    listener.bind(str(path))
    listener.listen()
    b.callback(path.unlink)
    path.chmod(0o666)


def join_operators(b):
    b.instance.identity = replace(b.instance.identity, operator_group="ecl-operators")
    b.join("ecl-operators")


def link_through_home(b):
    """Both ends of the chain are root's. The link between them is the agent's."""
    b.install()
    b.keep(hop := b.gateway.agent_home / "hop").symlink_to(b.gateway.code)
    (units.CURRENT / "linked.py").symlink_to(hop)


def edit_rules(b):
    b.edit(b.instance.claim_file, "format = 1", 'format = 1\nrules = "rules.cedar"')
    b.write(b.home / "rules.cedar", "// reviewed\r\n")
    b.sign(claim=read_claim(b.instance.claim_file), rules="// reviewed\n")
    assert b.check("edits").status == "pass"
    b.write(b.home / "rules.cedar", "// edited\n")


def edit_anchors(b):
    authority = Authority(b.gateway.folder)
    b.claim(f'{DECISION}ca_file = "{authority.ca_file}"')
    launch = Launch(name="_decision", remote=Remote("https://decide.test", authority.pem))
    b.sign(claim=read_claim(b.instance.claim_file), services={"decision": launch})
    assert b.check("edits").status == "pass"
    authority.ca_file.write_text(Authority(b.gateway.folder).pem)


def slow_disk(b):
    b.claim("[limits]\nrelease_guard_ms = 5")
    b.patch(os, "fdatasync", lambda _: time.sleep(0.01))


def serve_from_the_agents_process(b):
    """As `sudo` leaves it: the gateway is all root's, and its parent is the agent's."""
    wrapper = (
        "import os, signal, subprocess, sys\n"
        "child = subprocess.Popen(sys.argv[1:])\n"
        "signal.signal(signal.SIGTERM, lambda *_: child.terminate())\n"
        f"os.setresuid({b.agent.uid}, 0, 0)\n"
        "child.wait()"
    )
    b.serve(sys.executable, "-c", wrapper)


def expose(b, folder, name):
    """The folder can be entered and not listed, so the agent needs the name."""
    b.chmod(folder, 0o711)
    b.write(folder / name, "x", 0o644) if name == "x" else b.chmod(folder / name, 0o644)


def group_of(b):
    return grp.getgrgid(b.instance.gateway.gid).gr_name


def link_evidence_away(b):
    b.keep(b.instance.evidence / "elsewhere").symlink_to(b.gateway.code.parent)


def second_name_of(b):
    passwd, agent = Path("/etc/passwd"), b.agent
    b.write(passwd, f"{passwd.read_text()}twin:x:{agent.uid}:{agent.gid}::/:/bin/false\n")
    return replace(agent, name="twin")


def relaunch(b, *command, **env):
    """`{}` stands for the agent's home, where `lib/start` and `lib/start.py` are."""
    home, server = b.gateway.agent_home, b.target().lock.servers["p"]
    for name in "start", "start.py":
        b.write(home / "lib" / name, "")
    command = tuple(str(word).format(home) for word in command)
    env = {name: value.format(home) for name, value in env.items()}
    launch = replace(server.launch, command=command or server.launch.command, env=env)
    b.sign(servers={"p": replace(server, launch=launch)})


def interpreter_by_name(b):
    b.write(program := b.gateway.code.with_name("program"), "#!/usr/bin/env runtime\n", 0o755)
    b.write(program.with_name("runtime"), "", 0o777)
    relaunch(b, program)


def other_project(b, name, text, listing=".claude.json"):
    """One that is neither shared nor the current folder, and that a client has been used in."""
    folder = b.gateway.agent_home / "my work"
    lists = {
        ".claude.json": json.dumps({"projects": {str(folder): {}}}),
        ".codex/config.toml": f'[projects."{folder}"]\ntrust_level = "trusted"',
    }
    opened = json.dumps({"folder": folder.as_uri()})
    b.write(b.gateway.agent_home / listing, lists.get(listing, opened))
    b.write(folder / name, text)


def open_root_socket(b):
    b.write(path := b.gateway.folder / "docker.sock", "", 0o666)
    b.patch(privileges, "ROOT_SOCKETS", [str(path)])


def connecting(b):
    return {"command": "ecl-sidecar", "args": ["--home", str(b.home), "connect", "p"]}


def direct_copy(b):
    b.disclose("direct:x")  # which MG1-001 allows, and MG1-009 does not
    return {"command": "python3", "args": [str(b.gateway.code)]}


def second_way_to_a_remote(b):
    b.claim('[servers.r]\nurl = "https://mcp.test/a"')
    b.config({"url": "https://MCP.test/b", "headers": {"X-Key": "another-value"}})


def serve_from_another_installation(b):
    own = shutil.copy(b.gateway.command[0], b.keep(b.gateway.agent_home / "ecl-sidecar"))
    b.patch(b.gateway, "command", [str(own), *b.gateway.command[1:]])
    b.install().serve()


def at_home(b, name, text):
    b.write(b.gateway.agent_home / name, text)


ENCODED = base64.b64encode(f"me:{SECRET}".encode()).decode()
ANOTHER_TOKEN = {"GH_TOKEN": "not-the-brokered-one"}
DIRECT = '{"mcpServers": {"x": {"command": "x"}}}'
OPENED_IN_CURSOR = ".config/Cursor/User/workspaceStorage/1/workspace.json"

# The check, words of its message, and the fault.
SEEDS = [
    ("claim", "Did you mean `grant`", lambda b: b.claim(of_server='grnat = "allow"')),
    ("claim", "names no server", lambda b: b.write(b.instance.claim_file, "format = 1")),
    ("claim", "--npm x", lambda b: b.claim('[servers.n]\ncommand = ["npx", "-y", "x"]')),
    ("claim", "No such file", lambda b: b.keep(b.instance.claim_file).unlink()),
    ("annex", "/srv", lambda b: b.edit(b.instance.claim_file, "share = [", 'share = ["/srv", ')),
    ("annex", "network", lambda b: b.edit(b.instance.claim_file, 'network = "The', 'x = "The')),
    ("annex-age", "expired", lambda b: setattr(b, "later", YEAR)),
    ("accounts", "the group of", lambda b: b.join(group_of(b))),
    ("accounts", "has the id of", lambda b: setattr(b.instance, "gateway", second_name_of(b))),
    ("accounts", "has gone", lambda b: b.edit(Path("/etc/passwd"), f"{group_of(b)}-p:", "gone:")),
    ("files", "claim.toml", lambda b: b.chmod(b.instance.claim_file, 0o606)),
    ("files", "claim.lock", lambda b: b.give(b.instance.lock_file)),
    ("files", "/var/tmp/ecl-", lambda b: b.chmod(b.gateway.folder, 0o757)),
    ("units", ".service", lambda b: b.install().chmod(units.UNIT_FOLDER / units.SERVICE, 0o666)),
    ("units", "/etc/systemd", lambda b: b.give(units.UNIT_FOLDER.parent)),
    ("code", "module.py", lambda b: b.install().give(units.CURRENT / "module.py")),
    ("code", "agent", link_through_home),
    ("code", "agent", lambda b: b.patch(sys, "executable", str(b.gateway.agent_home / "python"))),
    ("server-code", "notes_server.py", lambda b: b.chmod(b.gateway.code, 0o666)),
    ("server-code", "/code.", lambda b: b.give(b.gateway.code.parent)),
    ("code", "/command", lambda b: b.install().give(units.PROGRAM)),
    ("server-code", "aid.py", lambda b: b.write(b.gateway.code.with_name("aid.py"), "", 0o666)),
    ("server-code", "/runtime", interpreter_by_name),
    ("server-code", "/agent", lambda b: relaunch(b, PYTHONPATH="{}/lib")),
    ("server-code", "/agent", lambda b: relaunch(b, PATH="/usr/bin:{}/lib")),
    ("server-code", "/agent", lambda b: relaunch(b, NODE_OPTIONS="--require={}/lib/start")),
    ("server-code", "/agent", lambda b: relaunch(b, "/bin/uv", "--directory", "{}", "run", "a")),
    ("server-code", "/agent", lambda b: relaunch(b, "/bin/python3", "-X", "dev", "{}/lib/start")),
    ("server-code", "/agent", lambda b: relaunch(b, "/bin/env", "A=b", "node", "{}/lib")),
    ("server-code", "/agent", lambda b: relaunch(b, "/bin/sh", "-c", "cd {}/lib; ./start")),
    ("signal", "can signal", lambda b: b.serve("setpriv", f"--ruid={b.agent.uid}", "--")),
    ("signal", "was started from", serve_from_the_agents_process),
    ("signal", "can signal", lambda b: setattr(b.instance, "gateway", b.agent)),
    ("operator", "can connect", open_operator_socket),
    ("operator", "approve its own", join_operators),
    ("sudo", "anything", lambda b: b.sudo("(ALL : ALL) NOPASSWD: ALL")),
    ("sudo", "anything", lambda b: b.sudo("(ALL) ALL", defaults="!authenticate")),
    ("sudo", "anything", lambda b: b.sudo("(ALL) NOPASSWD: ALL", lists_for="0")),
    ("sudo", "some commands", lambda b: b.sudo("(root) NOPASSWD: /usr/bin/id, PASSWD: ALL")),
    ("sudo", "anything", lambda b: b.sudo("(ALL) ALL", defaults=f"exempt_group={b.agent.name}")),
    ("groups", "docker.sock", open_root_socket),
    ("groups", "docker", lambda b: b.join("docker")),
    ("groups", "disk", lambda b: b.start("/bin/cat", groups=["disk"])),
    ("configs", "mcp.json", lambda b: b.config({"command": "npx", "args": ["server"]})),
    ("configs", ".mcp.json", lambda b: b.config({"url": "https://mcp.test"}, ".mcp.json")),
    ("configs", "x", lambda b: b.config({"command": "ecl-sidecar", "args": ["connect", "p"]})),
    ("configs", "work/.mcp.json'`", lambda b: other_project(b, ".mcp.json", DIRECT)),
    ("configs", "my work", lambda b: other_project(b, ".mcp.json", DIRECT, ".codex/config.toml")),
    ("configs", "my work", lambda b: other_project(b, ".mcp.json", DIRECT, OPENED_IN_CURSOR)),
    ("config-secrets", "work/.env", lambda b: other_project(b, ".env", f"T={SECRET}")),
    ("plain-secrets", "argument", lambda b: b.edit(b.instance.claim_file, "-IS", f"sk-{'a1' * 9}")),
    ("config-secrets", "GH_TOKEN", lambda b: b.config(connecting(b) | {"env": ANOTHER_TOKEN})),
    ("config-secrets", "GH_TOKEN", lambda b: b.config(direct_copy(b) | {"env": ANOTHER_TOKEN})),
    ("config-secrets", "not wrapped", lambda b: b.config({"command": "x", "env": ANOTHER_TOKEN})),
    ("config-secrets", "hosts.yml", lambda b: at_home(b, ".config/gh/hosts.yml", SECRET)),
    ("config-secrets", "1.jsonl", lambda b: at_home(b, ".codex/sessions/1.jsonl", ENCODED)),
    ("environments", "TOKEN of p", lambda b: b.start("/bin/cat", BASIC=ENCODED)),
    ("configs", "VSCodium", lambda b: at_home(b, ".config/VSCodium/User/mcp.json", DIRECT)),
    ("config-secrets", "X-Key", second_way_to_a_remote),
    ("code", "/agent", serve_from_another_installation),
    ("copies", "A copy of p", lambda b: b.start(PYTHON, "-IS", str(b.gateway.code))),
    ("lock", "not what a review signed", lambda b: b.edit(b.instance.lock_file, "ask", "allow")),
    ("lock", "revoked", revoke("review-1")),
    ("mappings", "p / echo", remap),
    ("mappings", "register", lambda b: b.sign(register=None)),
    ("decider", "urn:example:decider", lambda b: b.claim(DECISION)),
    ("decider", "decision-response", revoke("decision-1")),
    ("edits", "`servers.p`", lambda b: b.claim(of_server='grant = "allow"')),
    ("edits", "`limits`", lambda b: b.claim("[limits]\nconnections = 3")),
    ("edits", "rules.cedar", edit_rules),
    ("edits", ".pem", edit_anchors),
    ("plain-secrets", "API_KEY", lambda b: b.claim(of_server=f'env.API_KEY = "{SECRET}"')),
    ("plain-secrets", "`GH`", lambda b: b.claim(of_server=f'env.GH = "ghp_{"a1" * 18}"')),
    ("plain-secrets", "`DB`", lambda b: b.claim(of_server='env.DB = "pg://me:word@db/x"')),
    (
        "plain-secrets",
        "--token",
        lambda b: b.edit(b.instance.claim_file, '"-IS"', f'"--token", "{SECRET}"'),
    ),
    ("secrets-set", "damaged", lambda b: b.write(b.instance.secrets / "p.TOKEN", "x" * 40)),
    ("secrets-set", "not set", lambda b: b.keep(b.instance.secrets / "p.TOKEN").unlink()),
    ("secrets-closed", "p.TOKEN", lambda b: expose(b, b.instance.secrets, "p.TOKEN")),
    ("secrets-closed", "server's own", lambda b: expose(b, b.instance.server_homes / "p", "x")),
    ("keys-closed", "gateway-1.pem", lambda b: expose(b, b.instance.keys, "gateway-1.pem")),
    ("keys-closed", ".pem", lambda b: b.join(group_of(b))),
    ("launcher-keys", "review-1", lambda b: b.chmod(b.instance.keys / "review-1.pem", 0o604)),
    ("config-secrets", "TOKEN of p", lambda b: b.config({"env": {"ANY": SECRET}})),
    ("config-secrets", ".bashrc", lambda b: b.write(b.gateway.agent_home / ".bashrc", SECRET)),
    ("environments", "TOKEN of p", lambda b: b.start("/bin/cat", ANY=f"Bearer {SECRET}")),
    ("own-keys", "does not verify", replace_key),
    ("own-keys", "revoked", revoke("approval-1")),
    ("own-keys", "24 months", lambda b: setattr(b, "later", 2 * YEAR)),
    ("own-keys", "not a valid trust", lambda b: b.write(b.instance.trust_policy_file, "{}")),
    (
        "own-keys",
        "also holds",
        lambda b: b.policy(lambda p: p["keys"][0]["purposes"].append("ecl.purpose.approval.v1")),
    ),
    ("controls", "RE2", lambda b: b.claim(of_server='redact_patterns = ["("]')),
    (
        "tls",
        "plain HTTP",
        lambda b: b.claim('[servers.r]\nurl = "http://127.0.0.1:1"\nplain_http_for_testing = true'),
    ),
    ("issuers", "urn:example:witness", lambda b: b.claim(WITNESS)),
    (
        "issuers",
        "observation",
        lambda b: (b.claim(WITNESS), b.trust("urn:example:witness", "evidence-event")),
    ),
    ("agent-key", "agent's", lambda b: b.trust(b.instance.actor.id, "observation")),
    ("guard", "max_age_seconds", lambda b: b.claim(f"{WITNESS}max_age_seconds = 2")),
    ("flush", "release guard of 5 ms", slow_disk),
    ("evidence-mode", "chmod 700", lambda b: b.chmod(b.instance.evidence, 0o750)),
    ("evidence-mode", "symbolic link", link_evidence_away),
    ("evidence-closed", "evidence/x", lambda b: expose(b, b.instance.evidence, "x")),
    ("durable", "tmpfs", lambda b: b.mount()),
    ("room", "MiB is free", lambda b: b.mount("size=1m")),
    ("room", "read-only", lambda b: b.mount(flags=linux.READ_ONLY)),
]


def test_each_check_has_a_seeded_fault():
    """`test_command.py` seeds those of running servers."""
    assert {name for name, _, _ in SEEDS} == CHECKS.keys() - OF_RUNNING_SERVERS


@pytest.mark.parametrize("name", sorted(CHECKS.keys() - OF_RUNNING_SERVERS))
def test_a_good_deployment_passes(bench, name):
    outcome = bench.check(name)
    assert outcome.status == "pass" or (name, outcome.status) == ("durable", NOT_CHECKABLE), outcome


@pytest.mark.parametrize(("name", "words", "seed"), SEEDS, ids=[seed[0] for seed in SEEDS])
def test_a_seeded_fault_fails_with_its_fix(bench, name, words, seed):
    seed(bench)
    outcome = bench.check(name)
    assert outcome.status == "fail"
    assert any(words in f"{each.cause} {each.fix}" for each in outcome.faults), outcome
    assert all(each.fix for each in outcome.faults)
    assert SECRET not in repr(outcome)


@pytest.mark.parametrize(
    ("name", "arrange"),
    [
        ("sudo", lambda b: b.sudo("(ALL : ALL) ALL", lists_for="0")),
        ("sudo", lambda b: b.sudo("(ALL) ALL", defaults="exempt_group=root")),
        ("server-code", lambda b: relaunch(b, "/bin/sh", "-e", b.gateway.code, "{}/lib/start.py")),
        ("server-code", lambda b: relaunch(b, "/bin/env", "python3", "-m", "server", "{}")),
        ("server-code", lambda b: relaunch(b, "/bin/cat", "--root", "{}")),
        ("units", lambda b: b.install()),
        ("code", lambda b: b.install()),
        ("code", lambda b: b.install().write(units.CURRENT / ".lock", "", 0o666)),
        ("configs", lambda b: (b.config({"command": "other"}), b.disclose("direct:x"))),
        ("configs", lambda b: b.config(connecting(b))),
        ("config-secrets", lambda b: b.config({"command": "x", "env": {"TOKEN": "${env:TOKEN}"}})),
        ("config-secrets", lambda b: b.config(connecting(b) | {"env": {"COLOUR": "purple"}})),
        ("copies", lambda b: b.start("/bin/cat", "-", str(b.gateway.code))),
        ("plain-secrets", lambda b: b.claim(of_server='env.TOKEN_LIMIT = "1000000"')),
        ("issuers", lambda b: (b.claim(WITNESS), b.trust("urn:example:witness", "observation"))),
        (
            "decider",
            lambda b: (b.claim(DECISION), b.trust("urn:example:decider", "decision-response")),
        ),
    ],
)
def test_what_only_resembles_a_fault_passes(bench, name, arrange):
    arrange(bench)
    assert bench.check(name).status == "pass"


@pytest.mark.parametrize(
    ("name", "arrange"),
    [
        ("sudo", lambda b: b.sudo("", lists_for="nobody")),
        ("sudo", lambda b: (b.sudo("(root) NOPASSWD: /usr/bin/id"), b.disclose("sudo"))),
        ("configs", lambda b: b.write(b.gateway.agent_home / ".claude.json", "{")),
        ("mappings", lambda b: b.write(b.instance.lock_file, "")),
        ("annex", lambda b: b.write(b.instance.claim_file, "[")),
    ],
)
def test_what_could_not_be_looked_at_does_not_pass(bench, name, arrange):
    arrange(bench)
    outcome = bench.check(name)
    assert (outcome.status, bool(outcome.why_unchecked)) == (NOT_CHECKABLE, True)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npm exec @scope/server-x@1.2 /data", "@scope/server-x"),
        ("/usr/bin/uv tool uvx mcp-server-git==1.0 --repository x", "mcp-server-git"),
        ("python3.12 -I -m mcp_server_git", "mcp-server-git"),
        ("node node_modules/@scope/server-x/dist/index.js", "@scope/server-x"),
        ("node", None),
    ],
)
def test_a_server_is_known_whatever_starts_it(tmp_path, command, name):
    (script := tmp_path / "node_modules/@scope/server-x/dist/index.js").parent.mkdir(parents=True)
    script.touch()
    assert program_of(command.split(), str(tmp_path)) == name
