"""What carries over from one policy to the next."""

import os

import pytest

from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policies
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import Layout
from harness.gateway import puppet


@pytest.mark.anyio
async def test_reviews_leave_no_schema_worker_behind(deploy):
    home = deploy(puppet(), separate=False, serve=False).home
    instance = Instance.open(Layout.under(str(home)))
    policies, workers = Policies(instance, Clock()), set()
    for _ in range(3):
        checker = policies.current().point._restrictions.checkers["p"]
        assert await checker.mismatch(b'{"pattern":"a"}', b'"b"')
        workers.add(checker._worker._process[0])
        instance.write_for_gateway(instance.lock_file, instance.lock_file.read_bytes())
    policies.current().point.close()
    assert [pid for pid in workers if os.path.exists(f"/proc/{pid}")] == []
