"""What is known of a server applies however the server is named."""

import pytest

from ecl_sidecar.admin.packages.known_servers import (
    default_args,
    default_roots,
    known_server,
    vouched_for,
    with_helpers,
)
from ecl_sidecar.admin.wrap.networks import narrowest_network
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


POSTGRES, GITLAB = (f"@modelcontextprotocol/server-{each}" for each in ("postgres", "gitlab"))


@pytest.mark.parametrize(
    ("package", "words", "env", "reach"),
    [
        (POSTGRES, ["postgresql://localhost/db"], {}, "localhost:5432"),
        (POSTGRES, ["postgres://me:p@ss@DB.corp:6543/db?sslmode=require"], {}, "db.corp:6543"),
        (POSTGRES, ["postgresql://a:1,127.0.0.1/db"], {}, "a:1 localhost:5432"),
        (POSTGRES, ["postgresql:///db"], {}, "any"),
        (POSTGRES, ["postgresql://[::1]/db"], {}, "any"),
        (POSTGRES, ["postgresql://a/db?host=b"], {}, "any"),
        (POSTGRES, ["${input:url}"], {}, "any"),
        (GITLAB, [], {"GITLAB_API_URL": "https://gitlab.com/api/v4"}, "gitlab.com"),
        (GITLAB, [], {"GITLAB_API_URL": "https://git.corp/api/v4"}, "gitlab.com git.corp:443"),
        (GITLAB, [], {"GITLAB_API_URL": "${input:url}"}, "any"),
        (GITLAB, [], {"HTTPS_PROXY": "http://proxy.test:3128"}, "any"),
        ("firecrawl-mcp", [], {}, "public"),
        ("firecrawl-mcp", [], {"FIRECRAWL_API_URL": "http://localhost:3002"}, "any"),
        ("unknown", ["postgresql://localhost/db"], {}, "any"),
    ],
)
def test_the_narrowest_network_that_works(package, words, env, reach):
    network, hosts = narrowest_network(known_server(Server(npm=package)), words, env)
    assert (" ".join(hosts) or network) == reach


def test_a_browser_is_headless_unless_it_has_a_display_or_was_told():
    server = Server(npm="chrome-devtools-mcp@latest", args=("--channel=beta",))
    assert (default_args(server, False), default_args(server, True)) == (["--headless"], [])
    assert not default_args(Server(npm="chrome-devtools-mcp", args=("-e", "--no-headless")), False)


def test_serena_gets_uv_from_any_source_and_only_the_usual_one_is_vouched_for():
    from_git = Server(pypi="git+https://github.com/oraios/serena.git@v1")
    assert with_helpers(from_git).with_packages == ("uv",)
    elsewhere = Server(pypi="serena-agent", registry="https://example.com/simple")
    assert vouched_for(Server(pypi="serena-agent"))
    assert not (vouched_for(from_git) or vouched_for(elsewhere))
