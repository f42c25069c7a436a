"""What `scripts/systemd-test` does. Each step builds on those before it."""

import argparse
import contextlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness.client import Client, eventually, text_of
from harness.machine import CHECKOUT
from harness.manual import documented_steps
from harness.tls import Authority
from scripts.support.container import Container

PASSWORD, STORED, CREDENTIAL = "open-sesame", "st0red9Xq2Lm7Vb4Tz", "g1ven8Kp3Rw6Yd5Hs"
SERVICE = "ecl-sidecar@alice.service"
ANSWERS = {r"password for \w+: $": PASSWORD, r"\[(y/N|Y/n|n)\]: $": "y"}
PUPPET = "/usr/bin/python3 /usr/local/lib/puppet.py"
IP = shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin")
STEPS = []


def step(function):
    STEPS.append(function)
    return function


class Desktop(Container):
    def type(self, script, user="alice"):
        """Runs it at a terminal, gives the password and agrees to all. Returns what was shown."""
        in_terminal = f"cd ~/ecl-sidecar; script -qec {shlex.quote('set -e; ' + script)} /dev/null"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        shown = ""
        with subprocess.Popen(self.command(in_terminal, user, network=True), **pipes) as terminal:
            while chunk := terminal.stdout.read(1 << 16):
                shown += chunk.decode(errors="replace")
                for prompt, answer in ANSWERS.items():
                    if re.search(prompt, shown[-80:]):
                        terminal.stdin.write(answer.encode() + b"\n")
        assert terminal.returncode == 0 and "Traceback" not in shown, f"{script}\n{shown}"
        return shown

    def client(self, name, user="alice", options=""):
        command = self.command(f"exec /usr/local/bin/ecl-sidecar {options} connect {name}", user)
        return contextlib.closing(Client(command))

    def refuses(self, script, user, saying):
        done = self.run(script, user, check=False)
        said = done.stdout + done.stderr
        assert done.returncode and re.search(saying, said), f"{user} ran {script}: {said}"

    def show(self, name, unit=SERVICE):
        return self.run(f"systemctl show --value -p {name} {unit}").stdout.strip()

    def put(self, path, text):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def echoes(self, user="alice", options=""):
        with self.client("puppet", user, options) as client:
            assert text_of(client.call("echo", text="hello")) == "hello"

    def release(self):
        return (self.root / "opt/ecl-sidecar/current").readlink()

    def runs_nothing_from_a_home(self):
        processes = f"/sys/fs/cgroup{self.show('ControlGroup')}/cgroup.procs"
        maps = self.run(
            f"for pid in $(cat '{processes}'); do cat /proc/$pid/maps || :; done"
        ).stdout
        assert str(self.release()) in maps, maps
        assert not re.search(f" /home/| /root/| {re.escape(sys.base_prefix)}/lib/libpy", maps), maps


def evaluate(client, expression):
    return text_of(client.call("run", code=f"result = text({expression})"))


def approve_next(desktop):
    pending = "ecl-sidecar --for alice pending --json"
    eventually(lambda: json.loads(desktop.run(pending).stdout))
    desktop.type(f"sudo ecl-sidecar approve {json.loads(desktop.run(pending).stdout)[0]['id']}")


def set_up(desktop):
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"]
    names = os.fsdecode(subprocess.check_output(listing, cwd=CHECKOUT)).split("\0")
    for name in (name for name in names if (CHECKOUT / name).is_file()):
        (copy := desktop.root / "etc/skel/ecl-sidecar" / name).parent.mkdir(0o755, True, True)
        shutil.copy(CHECKOUT / name, copy)
    shutil.copy(CHECKOUT / "harness/puppet.py", desktop.root / "usr/local/lib")
    for user in ("alice", "bob"):
        desktop.run(f"useradd -m -s /bin/bash -G sudo {user}; chmod 700 /home/{user}")
        desktop.run("chpasswd", stdin=f"{user}:{PASSWORD}")
    desktop.run("groupadd keepers; useradd -m -G keepers carol")
    desktop.put("/etc/pip.conf", "[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n")
    desktop.put("/etc/npmrc", "cafile=/etc/ssl/certs/ca-certificates.crt\n")
    desktop.run("git init -q project; echo mine > project/notes; chmod 600 project/notes", "alice")


@step
def the_documented_steps_work(desktop):
    for line in documented_steps().splitlines():
        started = time.monotonic()
        shown = desktop.type(line)
        print(f"      {time.monotonic() - started:5.1f} s  $ {line}")
        assert " add " not in line or '"command": "/usr/local/bin/ecl-sidecar"' in shown, shown
    with desktop.client("git") as client:
        assert "notes" in text_of(client.call("git_status", repo_path="/home/alice/project"))
    desktop.runs_nothing_from_a_home()
    assert not desktop.run("find /home/alice ! -user alice").stdout


@step
def a_commit_is_the_same_as_a_direct_one(desktop):
    identity = "[user]\nname = Alice Example\nemail = alice@example.org\n"
    desktop.run("cat > .gitconfig", "alice", stdin=identity)
    desktop.run("mkdir -p .config/git; echo .env > .config/git/ignore", "alice")
    desktop.run("echo KEY=private > project/.env; cp -a project twin", "alice")
    desktop.type("pipx install mcp-server-git")
    direct = Client(desktop.command("exec .local/bin/mcp-server-git", "alice"))
    with contextlib.closing(direct), desktop.client("git") as through:
        for tool, arguments in ("git_add", {"files": ["."]}), ("git_commit", {"message": "First"}):
            text_of(direct.call(tool, repo_path="/home/alice/twin", **arguments))
            call = through.start(tool, repo_path="/home/alice/project", **arguments)
            approve_next(desktop)
            text_of(through.answer(call))
    show = "show --name-only --format='%an <%ae>, %cn <%ce>, %T'"
    ours, theirs = (desktop.run(f"git -C {each} {show}", "alice") for each in ("project", "twin"))
    assert ours.stdout == theirs.stdout, (ours.stdout, theirs.stdout)
    assert ours.stdout.startswith("Alice Example") and ours.stdout.endswith("\n\nnotes\n")


@step
def a_server_gets_its_folder_and_secrets(desktop):
    desktop.run("systemd-creds encrypt --name=puppet.GIVEN - /etc/given.cred", stdin=CREDENTIAL)
    setting = "[Service]\nLoadCredentialEncrypted=puppet.GIVEN:/etc/given.cred\n"
    desktop.put(f"/etc/systemd/system/{SERVICE}.d/override.conf", setting)
    desktop.run(f"systemctl daemon-reload; systemctl restart {SERVICE}")
    desktop.run("ecl-sidecar secret set puppet STORED", stdin=STORED)
    options = "--share ~/project --secret STORED --secret GIVEN --grant allow --yes"
    desktop.type(f"sudo ecl-sidecar add puppet {options} -- {PUPPET}")
    with desktop.client("puppet") as client:
        assert text_of(client.call("read", path="/home/alice/project/notes")) == "mine\n"
        text_of(client.call("write", path="/home/alice/project/made", text="by the server"))
        for variable, value in ("STORED", STORED), ("GIVEN", CREDENTIAL):
            assert evaluate(client, f"os.environ['{variable}'][::-1]") == value[::-1]
            assert value not in evaluate(client, f"os.environ['{variable}']")
        status = evaluate(client, "open('/proc/self/status').read()")
        assert "CapBnd:\t0000000000000000" in status and "Seccomp:\t2" in status, status
        assert evaluate(client, "os.listdir('/run')") == "[]"
    assert desktop.run("stat -c %U /home/alice/project/made").stdout == "alice\n"
    journal = desktop.run("journalctl").stdout
    assert "serving alice" in journal and STORED not in journal and CREDENTIAL not in journal


@step
def a_node_server_works(desktop):
    if desktop.run("npm --version", check=False).returncode:
        return "this machine has no Node to lend"
    package = "@modelcontextprotocol/server-filesystem"
    options = "--share ~/project:ro --grant allow --yes"
    desktop.type(f"sudo ecl-sidecar add files --npm {package} {options} -- ~/project")
    with desktop.client("files") as client:
        assert text_of(client.call("read_text_file", path="/home/alice/project/notes")) == "mine\n"
    return None


@contextlib.contextmanager
def neighbour(desktop):
    """A web site at 11.0.0.2, on a wire that leads only to the container."""
    serve = ["unshare", "--net", sys.executable, "-um", "http.server", "--bind=0.0.0.0", "80"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(serve, cwd=desktop.root / "usr/local/lib", **pipes) as site:
        try:
            assert site.stdout.readline().startswith(b"Serving")
            steps = [(site.pid, f"link add wire type veth peer name wire netns {desktop.init}")]
            for number, pid in enumerate((desktop.init, site.pid), 1):
                steps += [(pid, f"address add 11.0.0.{number}/24 dev wire")]
                steps += [(pid, "link set wire up")]
            for pid, words in steps:
                subprocess.run(["nsenter", f"-t{pid}", "--net", IP, *words.split()], check=True)
            yield "http://11.0.0.2/"
        finally:
            site.kill()


@step
def the_hardening_leaves_egress_working(desktop):
    if not IP:
        return "this machine has no iproute2"
    desktop.type(f"sudo ecl-sidecar add web --network public --grant allow --yes -- {PUPPET}")
    with neighbour(desktop) as url, desktop.client("web") as web, desktop.client("puppet") as none:
        fetch = f"import urllib.request as r\nresult = text(r.urlopen('{url}').read().decode())"
        assert "puppet.py" in text_of(web.call("run", code=fetch))
        attempt = "__import__('socket').socket().connect_ex(('11.0.0.2', 80))"
        assert evaluate(none, f"os.strerror({attempt})") == "Network is unreachable"
    desktop.type("sudo ecl-sidecar remove web")
    return None


@step
def an_operator_approves_and_releases(desktop):
    desktop.type(f"sudo ecl-sidecar add held --grant ask --output quarantine --yes -- {PUPPET}")
    with desktop.client("held") as client:
        call = client.start("echo", text="from the server")
        approve_next(desktop)
        held = json.loads(text_of(client.answer(call)))["quarantine_id"]
        desktop.type(f"sudo ecl-sidecar quarantine release {held}")
        assert text_of(client.call("ecl_fetch_released", quarantine_id=held)) == "from the server"
    desktop.type("sudo ecl-sidecar remove held")


@step
def the_documented_unit_serves_decisions(desktop):
    manual = (CHECKOUT / "docs/decision-service.md").read_text()
    unit = re.search(r"```ini\n(.*?)```", manual, re.S)[1].replace("10.0.0.5", "127.0.0.1")
    desktop.put("/etc/systemd/system/ecl-decisions.service", unit)
    (folder := desktop.root / "etc/ssl/decisions").mkdir()
    authority = Authority(folder)
    shutil.copy(authority.issue().rename(folder / "key.pem"), folder / "chain.pem")
    # The gateway is its own only desktop.
    own, file = "ecl-sidecar --for alice", "/etc/ecl-sidecar/alice/claim.toml"
    principal = json.loads(desktop.run(f"{own} desktops list --json").stdout)["principal"]
    policy, claim = file.replace("claim.toml", "trust-policy.json"), desktop.run(f"cat {file}")
    desktop.run(f"{own} desktops add self {policy} | {own} secret set _decision TOKEN")
    table = f'[decision]\nurl = "https://127.0.0.1:8443/decide"\nprincipal = "{principal}"\n'
    table += f'ca_file = "/{authority.ca_file.relative_to(desktop.root)}"\n'
    desktop.put(file, f"{claim.stdout}\n{table}")
    desktop.run(f"{own} review --yes; systemctl enable --now ecl-decisions")
    eventually(lambda: "Deciding at" in desktop.run("journalctl -u ecl-decisions").stdout)
    desktop.echoes()
    desktop.run("systemctl disable --now ecl-decisions")
    assert desktop.show("Result", "ecl-decisions") == "success"
    assert "echo: admit" in desktop.run("journalctl -u ecl-decisions").stdout
    desktop.put(file, claim.stdout)
    desktop.run(f"rm /etc/systemd/system/ecl-decisions.service; {own} review --yes")


COLLECTOR = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/root/collected", "ab") as file:
            file.write(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200 if self.headers["x-key"] == "%s" else 401)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", 4318), Handler).serve_forever()
"""


@step
def telemetry_reaches_a_file_and_a_collector(desktop):
    own, file = "ecl-sidecar --for alice", "/etc/ecl-sidecar/alice/claim.toml"
    claim, manual = desktop.run(f"cat {file}").stdout, (CHECKOUT / "docs/telemetry.md").read_text()

    def export_to(settings):
        desktop.put(file, f"{claim}\n[telemetry]\n{settings}\n")
        desktop.run(f"{own} review --yes")
        desktop.echoes()

    logs = "/var/log/ecl-sidecar/alice/evidence.jsonl"
    desktop.type(re.search("^sudo install .*", manual, re.M)[0])
    export_to(f'file = "{logs}"')
    eventually(
        lambda: desktop.run(f"grep -q execution_terminal {logs}", check=False).returncode == 0
    )
    assert "holds the kept head" in desktop.run(f"{own} verify --heads {logs}").stdout
    assert desktop.run(f"stat -c '%G %a' {logs}").stdout == "adm 640\n"

    desktop.type("pipx install --force '.[otel]'; ~/.local/bin/ecl-sidecar install")
    desktop.put("/root/collector.py", COLLECTOR % STORED[::-1])
    desktop.run("touch collected; systemd-run --unit collector python3 /root/collector.py")
    desktop.run(f"{own} secret set _telemetry KEY", stdin=STORED[::-1])
    url = 'url = "http://127.0.0.1:4318"\nplain_http_for_testing = true'
    export_to(url + "\nheaders.X-Key = '${KEY}'")
    eventually(
        lambda: desktop.run("zgrep -q execution_terminal collected", check=False).returncode == 0
    )
    eventually(
        lambda: not json.loads(desktop.run(f"{own} status --json").stdout)["telemetry_problem"]
    )
    desktop.put(file, claim)
    desktop.run(f"{own} review --yes; {own} secret remove _telemetry KEY; systemctl stop collector")


@step
def verify_claim_finds_free_sudo_and_wrap_closes_a_config(desktop):
    program, *words = PUPPET.split()
    entry = {"command": program, "args": words, "env": {"API_TOKEN": "was-in-the-config"}}
    config = "/home/alice/.cursor/mcp.json"
    text = json.dumps({"mcpServers": {"direct": entry}})
    desktop.run(f"mkdir .cursor; cat > {config}", "alice", stdin=text)
    desktop.put(rule := "/etc/sudoers.d/alice", "alice ALL=(ALL) NOPASSWD: ALL\n")
    shown = desktop.type("! sudo ecl-sidecar verify-claim")
    assert "sudo runs anything for alice" in shown and config in shown, shown
    desktop.run(f"rm {rule}")
    desktop.type("sudo ecl-sidecar wrap --grant allow --yes; sudo ecl-sidecar verify-claim")
    entry = json.loads(desktop.run(f"cat {config}", "alice").stdout)["mcpServers"]["direct"]
    command = desktop.command(shlex.join(["exec", entry["command"], *entry["args"]]), "alice")
    with contextlib.closing(Client(command)) as client:
        assert evaluate(client, "os.environ['API_TOKEN'].upper()[::-1]") == "GIFNOC-EHT-NI-SAW"


@step
def the_user_cannot_stop_or_change_it(desktop):
    pid = desktop.show("MainPID")
    for verb in ("stop", "restart", "kill", "mask", "disable"):
        for unit in (SERVICE, "ecl-sidecar@alice.socket"):
            desktop.refuses(f"systemctl {verb} {unit}", "alice", "denied|authentication")
    for each in desktop.run(f"echo {pid}; cat /proc/{pid}/task/{pid}/children").stdout.split():
        desktop.refuses(f"kill {each}", "alice", "not permitted|No such process")
    desktop.refuses("rm /run/ecl-sidecar/alice/agent.sock", "alice", "denied")
    desktop.refuses("ecl-sidecar halt", "alice", "not an operator")
    desktop.refuses("ecl-sidecar uninstall", "alice", "Only root")
    places = "/opt/ecl-sidecar /etc/systemd/system /usr/local/bin"
    assert not desktop.run(f"find {places} ! -type l -writable", "alice").stdout
    assert desktop.show("MainPID") == pid
    desktop.echoes()


@step
def a_second_users_gateway_is_apart(desktop):
    desktop.type("UV_SYSTEM_CERTS=1 /opt/ecl-sidecar/current/bin/uv tool install -q .", "bob")
    desktop.type("~/.local/bin/ecl-sidecar install --agent bob --operators keepers", "bob")
    desktop.type(f"sudo ecl-sidecar add puppet --grant allow --yes -- {PUPPET}", "bob")
    desktop.echoes("bob")
    for user, other in ("alice", "bob"), ("bob", "alice"):
        assert not desktop.run(f"find /run/ecl-sidecar/{other} -writable", user).stdout
        desktop.refuses(f"ecl-sidecar --for {other} log", user, "not an operator")
        for name in ("claim.toml", "claim.lock", "keys/secrets.key"):
            desktop.refuses(f"cat /etc/ecl-sidecar/{other}/{name}", user, "denied")
        desktop.refuses(f"ls /var/lib/ecl-sidecar/{other}/evidence", user, "denied")
        inside = f"/proc/{desktop.show('MainPID', f'ecl-sidecar@{user}')}/root"
        for folder in ("etc", "var/lib"):
            assert desktop.run(f"ls -A {inside}/{folder}/ecl-sidecar").stdout == f"{user}\n"
        assert not desktop.run(f"ls -A {inside}/run/ecl-sidecar").stdout
    assert len(json.loads(desktop.run("ecl-sidecar --for bob status --json", "carol").stdout))
    desktop.refuses("ecl-sidecar --for alice status", "carol", "not an operator")


@contextlib.contextmanager
def call_in_flight(desktop):
    """It lasts until it is let go. Each differs, as a repeat of an unknown call needs approval."""
    folder = desktop.root / "home/alice/project"
    wait = "while os.path.exists(mark): time.sleep(0.05)"
    code = f"mark = '/home/alice/project/waiting'\nopen(mark, 'w').close()\n{wait}"
    code += f"  # {time.monotonic()}"
    with desktop.client("puppet") as client:
        call = client.start("run", code=code)
        eventually((folder / "waiting").exists)
        yield client, call, (folder / "waiting").unlink


@step
def a_stop_lets_a_call_finish(desktop):
    with call_in_flight(desktop) as (client, call, let_go):
        desktop.run("systemctl stop --no-block ecl-sidecar@alice.socket")
        eventually(lambda: desktop.show("SubState") == "stop-sigterm")
        time.sleep(3)  # longer than a server is given to exit
        let_go()
        assert text_of(client.answer(call)) == "done"
    eventually(lambda: not desktop.run("ls -A /run/ecl-sidecar/alice").stdout)
    assert desktop.show("Result") == "success"
    assert "not running" in desktop.run("ecl-sidecar --for alice status").stdout


@step
def a_connection_starts_it(desktop):
    desktop.run("systemctl start ecl-sidecar@alice.socket ecl-sidecar-operator@alice.socket")
    assert desktop.show("ActiveState") == "inactive"
    desktop.echoes()
    desktop.run(f"systemctl stop {SERVICE}")
    desktop.refuses("ecl-sidecar --for alice serve", "root", "systemd holds")
    assert "is running" in desktop.run("ecl-sidecar --for alice status").stdout


@step
def it_restarts_after_a_kill(desktop):
    for victim in ("{0}", "$(cut -d' ' -f1 /proc/{0}/task/{0}/children)"):  # spawner, launcher
        pid = desktop.show("MainPID")
        with call_in_flight(desktop) as (client, call, let_go):
            desktop.run(f"kill -KILL {victim.format(pid)}")
            assert "error" in client.answer(call)
            let_go()
        eventually(lambda pid=pid: desktop.show("MainPID") not in ("0", pid))
        desktop.echoes()
    unknown = desktop.run("ecl-sidecar --for alice log --outcome unknown --json").stdout
    assert len(json.loads(unknown)) == 2, unknown


@step
def a_second_install_upgrades(desktop):
    desktop.type("~/.local/bin/ecl-sidecar install")
    pid, before = desktop.show("MainPID"), desktop.release()
    assert "up to date" in desktop.type("~/.local/bin/ecl-sidecar install")
    assert "installed copy" in desktop.type("sudo ecl-sidecar install")
    assert desktop.show("MainPID") == pid
    desktop.type("pipx uninstall ecl-sidecar; echo '# newer' >> ecl_sidecar/__init__.py")
    desktop.type("python3 -m pip install -q --user --break-system-packages .")
    with desktop.client("puppet") as client:
        assert text_of(client.call("echo", text="before")) == "before"
        desktop.type("~/.local/bin/ecl-sidecar install")
        assert text_of(client.call("echo", text="after")) == "after"
    assert desktop.release() != before
    desktop.runs_nothing_from_a_home()
    bobs = desktop.show("MainPID", "ecl-sidecar@bob")
    assert str(desktop.release()) in desktop.run(f"cat /proc/{bobs}/cmdline").stdout


@step
def a_broken_upgrade_changes_nothing(desktop):
    before = desktop.release()
    launcher = "~/.local/lib/python3*/site-packages/ecl_sidecar/launcher.py"
    for fault, saying in ("run = None", "earlier code is back"), ("1 / 0", "does not work"):
        desktop.run(f"echo '{fault}' >> {launcher}", "alice")
        assert saying in desktop.type("! ~/.local/bin/ecl-sidecar install")
        assert desktop.release() == before
        desktop.echoes()


@step
def an_interpreter_in_a_home_is_copied(desktop):
    if not lent_python():
        return "this machine's Python is the system's"
    desktop.run(f"{lent_python()}/bin/python3 -m venv /root/env")
    desktop.run("/root/env/bin/pip install -q -e /etc/skel/ecl-sidecar", network=True)
    desktop.run("/root/env/bin/ecl-sidecar install --agent alice; rm -r /root/env")
    desktop.run(f"umount {lent_python()}; systemctl restart {SERVICE}")
    desktop.runs_nothing_from_a_home()
    desktop.echoes()
    desktop.type("sudo ecl-sidecar add time --pypi mcp-server-time --grant allow --yes")
    with desktop.client("time") as client:
        assert "UTC" in text_of(client.call("get_current_time", timezone="UTC"))
    return None


@step
def a_gateway_with_a_home_installs(desktop):
    home = "--home /srv/ecl"
    desktop.type(f"sudo ecl-sidecar {home} init --agent alice")
    desktop.type(f"sudo ecl-sidecar {home} add puppet --grant allow --yes -- {PUPPET}")
    desktop.type(f"sudo ecl-sidecar {home} install")
    desktop.echoes(options=home)


@step
def all_start_at_boot(desktop):
    desktop.reboot()
    running = desktop.run("systemctl list-units --plain --state=running 'ecl-*.service'").stdout
    assert running.count("ecl-sidecar@") == 3, running
    assert "ordering cycle" not in desktop.run("journalctl -b").stdout
    desktop.echoes(options="--home /srv/ecl")
    desktop.type("sudo ecl-sidecar --home /srv/ecl uninstall")
    desktop.echoes()


@step
def verify_claim_still_passes(desktop):
    desktop.type("sudo ecl-sidecar verify-claim")


@step
def uninstall_keeps_the_evidence(desktop):
    calls = json.loads(desktop.run("ecl-sidecar --for alice log --json").stdout)
    desktop.type("sudo ecl-sidecar uninstall")
    assert desktop.show("ActiveState") == "inactive"
    desktop.echoes("bob")
    desktop.type("sudo ecl-sidecar uninstall", "bob")
    left = desktop.run("find /opt /usr/local/bin /etc/systemd ! -type d -path '*ecl-*'").stdout
    assert left == f"/etc/systemd/system/{SERVICE}.d/override.conf\n", left
    original = "/home/bob/.local/bin/ecl-sidecar"
    assert calls and json.loads(desktop.run(f"{original} --for alice log --json").stdout) == calls
    desktop.run(f"{original} --for alice verify; {original} install --agent alice")
    desktop.echoes()


def upgrade_from(commit):
    """The step that deploys an earlier commit, and upgrades it while a client is connected."""

    def an_earlier_release_is_upgraded(desktop):
        (earlier := desktop.root / "opt/earlier").mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        desktop.type(
            "cp -r /opt/earlier ~; pipx install ~/earlier; ~/.local/bin/ecl-sidecar install"
        )
        options = "--pypi mcp-server-git --share ~/project --grant allow --yes"
        desktop.type(f"sudo ecl-sidecar add git {options}")
        before = desktop.release()
        with desktop.client("git") as client:
            assert "notes" in text_of(client.call("git_status", repo_path="/home/alice/project"))
            desktop.type("pipx install --force .; ~/.local/bin/ecl-sidecar install")
            assert "notes" in text_of(client.call("git_status", repo_path="/home/alice/project"))
        assert desktop.release() != before
        desktop.type("sudo ecl-sidecar verify; sudo ecl-sidecar verify-claim")

    return an_earlier_release_is_upgraded


def lent_python():
    """This machine's interpreter, if it is one in root's home, as pyenv's or uv's would be."""
    return sys.base_prefix if sys.base_prefix.startswith("/root/") else None


def lent_node():
    if not (node := shutil.which("node")) or not (npm := shutil.which("npm")):
        return []
    package = Path(npm).resolve().parents[1]
    return [f"{Path(node).resolve()}:/usr/bin/node", f"{package}:/usr/lib/node_modules/npm"]


def main():
    parser = argparse.ArgumentParser(prog="scripts/systemd-test")
    own = platform.freedesktop_os_release().get("VERSION_CODENAME")
    parser.add_argument("--debian", default=own, help="a codename; this machine's by default")
    parser.add_argument("--upgrade-from", metavar="COMMIT", help="test only that upgrade")
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("Only root can boot a container. Run it again with sudo.")
    os.umask(0o022)
    with Desktop(options.debian, [*filter(None, [lent_python()]), *lent_node()]) as desktop:
        if lent_node():
            desktop.run("ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/bin/npm")
        set_up(desktop)
        for each in [upgrade_from(options.upgrade_from)] if options.upgrade_from else STEPS:
            name, started = each.__name__.replace("_", " "), time.monotonic()
            try:
                skipped = each(desktop)
            except BaseException:
                print(desktop.run("journalctl -n 40 -t ecl-sidecar -t systemd").stdout)
                print(f"FAIL  {name}")
                raise
            outcome = f"skip  {name}: {skipped}" if skipped else f"ok    {name}"
            print(f"{outcome} ({time.monotonic() - started:.0f} s)")


if __name__ == "__main__":
    main()
