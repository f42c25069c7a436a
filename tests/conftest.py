import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import machine
from harness.gateway import Gateway
from harness.parties import Service
from harness.rig import Rig
from harness.tls import Authority


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_machine():
    """Whether accounts can be made. They exist only in this process's mount namespace."""
    os.environ.pop("ECL_SIDECAR_HOME", None)
    os.environ.pop("SUDO_USER", None)
    return os.geteuid() == 0 and machine.enter(*filter(None, [shutil.which("node")]))


@pytest.fixture(scope="session")
def root(private_machine):
    if not private_machine:
        pytest.skip("separate accounts need root")


def _deployments(private_machine):
    with contextlib.ExitStack() as stack:

        def deploy(claim=None, *, separate=private_machine, serve=True):
            gateway = stack.enter_context(Gateway(separate))
            if claim is not None:
                gateway.declare(claim)
            return gateway.serve() if serve else gateway

        yield deploy


@pytest.fixture
def deploy(private_machine):
    """Makes a gateway from the text of a claim, with separate accounts wherever that can be."""
    yield from _deployments(private_machine)


@pytest.fixture(scope="module")
def deploy_for_module(private_machine):
    yield from _deployments(private_machine)


@pytest.fixture
def open_folder():
    """Like `tmp_path`, but other accounts can enter it."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def service(authority):
    with contextlib.closing(Service(authority.server_context())) as running:
        yield running


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig
