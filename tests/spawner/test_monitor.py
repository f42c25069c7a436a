"""What the spawner accepts from the launcher."""

import os
import socket

import msgspec

from ecl_sidecar.claim.lock import read_lock
from ecl_sidecar.clock import Clock
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.paths import Layout
from ecl_sidecar.spawner import monitor
from ecl_sidecar.spawner.messages import SupervisorMessage
from harness.gateway import puppet


def test_a_file_in_place_of_a_pipe_is_refused_and_keeps_its_owner(root, deploy, tmp_path):
    instance = Instance.open(Layout.under(str(deploy(puppet(), serve=False).home)))
    [launch] = read_lock(instance, read_trust_policy(instance), Clock().wall())[0].launches()
    (path := tmp_path / "roots-own").touch()
    launcher, spawner = socket.socketpair(type=socket.SOCK_SEQPACKET)
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with launcher, spawner, control, theirs, open(path) as file:
        descriptors = [file.fileno()] * 3 + [theirs.fileno()]
        socket.send_fds(launcher, [launch.fingerprint().encode()], descriptors)
        assert monitor._serve_one(instance, lambda _: launch, spawner)
        report = msgspec.json.decode(control.recv(1 << 16), type=SupervisorMessage)
    assert os.stat(path).st_uid == 0
    assert "pipes" in report.cause
