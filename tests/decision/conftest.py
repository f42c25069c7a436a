import contextlib

import pytest

from tests.decision.parties import Service
from tests.support.tls import Authority


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def service(authority):
    with contextlib.closing(Service(authority.server_context())) as running:
        yield running
