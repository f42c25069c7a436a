"""The spawner's own check of the lock, and when it must make that check again."""

import json
import os
from types import SimpleNamespace

import pytest

from ecl_sidecar.claim.lock import read_lock
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.paths import Layout
from ecl_sidecar.spawner.allowlist import Allowlist
from harness.gateway import puppet

HOUR = 3600 * 10**9


@pytest.fixture(scope="module")
def instance(deploy_for_module):
    gateway = deploy_for_module(puppet(), separate=False, serve=False)
    return Instance.open(Layout.under(str(gateway.home)))


@pytest.fixture
def spawner(instance, monkeypatch):
    """It has just started the one server."""
    files = {path: path.read_bytes() for path in (instance.lock_file, instance.trust_policy_file)}
    state, fork = SimpleNamespace(now=Clock().wall(), children=[]), os.fork

    def counted():
        state.children.append(fork())
        return state.children[-1]

    monkeypatch.setattr(os, "fork", counted)
    [state.launch] = read_lock(instance, read_trust_policy(instance), state.now)[0].launches()
    state.find = Allowlist(instance, SimpleNamespace(wall=lambda: state.now)).find
    state.again = lambda: state.find(state.launch.fingerprint())
    assert state.again() == state.launch
    yield state
    for path, data in files.items():
        path.write_bytes(data)


def test_an_unchanged_lock_is_checked_once_and_gives_only_its_servers(spawner):
    spawner.now += HOUR
    assert spawner.again() == spawner.launch
    with pytest.raises(Problem, match="changed this server"):
        spawner.find("0" * 64)
    assert len(spawner.children) == 1


def test_an_edited_or_missing_lock_starts_nothing(instance, spawner):
    signed = instance.lock_file.read_bytes()
    replace_file(instance.lock_file, signed.replace(b"-IS", b"-IB"), 0o600)
    for _ in range(2):
        with pytest.raises(Problem, match="not what a review signed"):
            spawner.again()
    instance.lock_file.unlink()
    with pytest.raises(Problem, match="not what a review signed"):
        spawner.again()
    replace_file(instance.lock_file, signed, 0o600)
    assert spawner.again() == spawner.launch


def test_a_key_that_expires_stops_the_spawner_though_no_file_changes(instance, spawner):
    policy = json.loads(instance.trust_policy_file.read_text())
    for key in policy["keys"]:
        key["valid_until"] = timestamp(spawner.now + HOUR)
    replace_file(instance.trust_policy_file, json.dumps(policy).encode(), 0o644)
    assert spawner.again() == spawner.launch
    spawner.now += HOUR
    with pytest.raises(Problem, match="expired"):
        spawner.again()


def test_a_clock_set_back_before_the_key_stops_it_too(spawner):
    spawner.now = 0
    with pytest.raises(Problem, match="not yet valid"):
        spawner.again()
