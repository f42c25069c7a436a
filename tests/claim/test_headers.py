"""A doubtful header is reported by `add` and `verify-claim`, and does not stop a claim opening."""

import pytest

from ecl_sidecar.admin.review.validation import plain_credentials
from ecl_sidecar.claim.headers import faults
from ecl_sidecar.claim.model import Server

URL = "https://mcp.example.com/mcp"


@pytest.mark.parametrize(
    "server",
    [
        Server(url=URL, headers={"X-Session": "3f2b8c1e-9a4d-4e7b-b1c2-5d6e7f8a9b0c"}),
        Server(url=URL, headers={"X-License": "enterprise-edition-for-all"}),
        Server(url=URL, headers={"X-Pin": "12", "X-Pass": "all"}),
        Server(url=URL, headers={"X-Token": "none1"}),
        Server(url=URL, headers={"X-Plan": "sk-Enterprise-Plan"}),
        Server(url=f"{URL}?session=my-long-running-research"),
    ],
)
def test_what_an_earlier_release_accepted_opens_and_is_reported(server):
    assert not list(faults(server)) and plain_credentials(server)


@pytest.mark.parametrize(
    "server",
    [
        Server(url=URL, headers={"Authorization": "Bearer abcdef123"}),
        Server(url=URL, headers={"X-Api-Key": "sunshine"}),
        Server(url=URL, headers={"X-Any": "ghp_Zq8x2LmN4vB7kP1sD9fG3hJ6"}),
        Server(url=f"{URL}?token=abcdef123"),
    ],
)
def test_an_evident_credential_is_refused(server):
    assert any("seems to hold a credential" in fault for _, fault, _ in faults(server))
