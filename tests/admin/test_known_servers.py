"""What is known of a server applies however the server is named."""

import pytest

from ecl_sidecar.admin.packages.known_servers import default_roots, known_server
from ecl_sidecar.claim.model import Server

SHARE = ("/srv/docs:ro", "/srv/app")


@pytest.mark.parametrize(
    "server",
    [
        Server(npm="@playwright/mcp@latest", share=SHARE),
        Server(command=("/bin/node", "/opt/node_modules/@playwright/mcp/cli.js"), share=SHARE),
    ],
)
def test_a_browser_gets_its_writable_shares_as_roots(server):
    assert default_roots(server) == ("/srv/app",)


def test_other_servers_get_no_roots():
    assert known_server(git := Server(pypi="MCP_server_git==1.0", share=SHARE)).offline
    assert not default_roots(git) and not default_roots(Server(npm="other", share=SHARE))
