import pytest

from harness.auditor import copy_of
from harness.gateway import puppet


@pytest.fixture(scope="module")
def stopped(deploy_for_module):
    gateway = deploy_for_module(puppet(), separate=False)
    gateway.client().call("echo", text="before")
    gateway.stop()
    return gateway


@pytest.fixture
def home(stopped, tmp_path):
    return copy_of(stopped, tmp_path)
