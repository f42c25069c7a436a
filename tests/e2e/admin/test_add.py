"""The mistakes that people make with `add` and `secret set`, and what a review shows."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from msgspec.structs import replace

from ecl_sidecar.admin.review.certificates import read_anchors
from ecl_sidecar.admin.review.workflow import lock_in_force
from ecl_sidecar.claim.launch import Launch, Remote
from ecl_sidecar.cli import lock_diff
from ecl_sidecar.cli.main import commands
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import Layout
from harness.gateway import PUPPET, PYTHON, puppet
from harness.tls import Authority

TOKEN = "ghp_Zq81LmT5xw92KdPa70Yr"
STARTS_ITS_SIBLING = """import runpy, sys
sys.tracebacklimit = 0
runpy.run_module("aid", run_name="__main__")
"""
RUN = ("--yes", "--", PYTHON, "-IS", PUPPET)


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    gateway = deploy_for_module(puppet(), serve=False)
    gateway.instance = Instance.open(Layout.under(str(gateway.home)))
    gateway.own = gateway.agent_home / "server"
    gateway.own.mkdir()
    shutil.copy(PUPPET, gateway.own / "aid.py")
    (gateway.own / "start.py").write_text(STARTS_ITS_SIBLING)
    os.chown(gateway.own, gateway.agent.uid, gateway.agent.gid)
    return gateway


def refusal(gateway, *words):
    """In this process, since nothing is started before these refusals."""
    before = gateway.instance.claim_file.read_text()
    done = CliRunner().invoke(commands, [*gateway.command[1:], *map(str, words)])
    assert done.exit_code and isinstance(done.exception, Problem | SystemExit), done.exception
    assert gateway.instance.claim_file.read_text() == before
    return f"{done.output}{done.exception}"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["add", "a", "--secret", f"TOKEN={TOKEN}", *RUN], "only the variable's name"),
        (["secret", "set", "a", "TOKEN", TOKEN], "standard input"),
        (["add", "a", "--env", f"GH={TOKEN}", *RUN], "--secret VAR"),
        (["add", "a", *RUN, "--header", f"Authorization: Bearer x{TOKEN}"], "--secret VAR"),
        (["add", "a", "--env", "NAME=\udcff", *RUN], "not UTF-8"),
        (["add", "a", "--code", "/no/such", *RUN], "/no/such does not exist"),
        (["add", "a", "--share=~/none", *RUN], "agent/none does not exist"),
    ],
)
def test_a_mistake_is_named_without_repeating_a_secret(gateway, words, advice):
    said = refusal(gateway, *words)
    assert advice in said and TOKEN not in said


def test_a_script_gets_the_modules_beside_it_with_code(gateway):
    command = ("--yes", "--", PYTHON, "-S", gateway.own / "start.py")
    assert f"--code {gateway.own}." in gateway.run("add", "s", *command, check=False).stderr
    gateway.run("add", "s", "--code", gateway.own, *command)


def test_code_that_the_agent_can_change_gets_no_secret_by_another_way(gateway):
    options = ["--secret", "TOKEN", "--share", gateway.own, "--env", f"PYTHONPATH={gateway.own}"]
    said = refusal(gateway, "add", "a", *options, "--yes", "--", PYTHON, "-m", "aid")
    assert "can change its code" in said


@pytest.mark.parametrize("option", ["--share", "--code"])
def test_a_link_of_the_agents_leads_no_further_than_the_agent_can_go(gateway, option):
    (inner := gateway.folder / f"closed{option}" / "inner").mkdir(parents=True)
    inner.parent.chmod(0o700)
    (link := gateway.own / f"link{option}").symlink_to(inner)
    assert "which is closed to it" in refusal(gateway, "add", "a", option, link, *RUN)
    inner.parent.chmod(0o755)
    assert "closed to it" not in refusal(gateway, "add", "p", option, link, *RUN)


def test_a_ca_file_gives_only_its_certificates_and_is_shown_by_name(gateway):
    authority, file = Authority(gateway.folder), gateway.folder / "bundle.pem"
    key = (gateway.home / "keys/review-1.pem").read_text()
    file.write_text(f"\ufeff# Café\n{key}{authority.pem}", newline="\r\n")
    assert read_anchors(str(file)) == authority.pem
    os.mkfifo(pipe := gateway.folder / "pipe")
    for wrong in pipe, gateway.folder / "none", gateway.home / "keys/review-1.pem":
        with pytest.raises(Problem, match=str(wrong)):
            read_anchors(str(wrong))

    lock = lock_in_force(gateway.instance)
    launch = Launch(name="p", remote=Remote("https://a.test", authority.pem))
    servers = {"p": replace(lock.servers["p"], launch=launch)}
    after = replace(lock, servers=servers, services={"decision": launch})
    shown = "\n".join(lock_diff.changes(gateway.instance, lock, after))
    certificate = x509.load_pem_x509_certificate(authority.pem.encode())
    fingerprint = certificate.fingerprint(hashes.SHA256()).hex()
    assert shown.count(f'sha256:{fingerprint} = "{certificate.subject.rfc4514_string()}"') == 2
    assert "BEGIN" not in shown


def test_expired_disclosures_are_put_to_the_reviewer_again(gateway, monkeypatch):
    lock = lock_in_force(gateway.instance)
    assert not lock_diff.changes(gateway.instance, lock, lock)
    later = SimpleNamespace(wall=lambda: time.time_ns() + 366 * 86_400 * 10**9)
    monkeypatch.setattr(lock_diff, "Clock", lambda: later)
    assert "agent-account: " in "".join(lock_diff.changes(gateway.instance, lock, lock))
