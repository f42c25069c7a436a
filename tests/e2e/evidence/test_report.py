"""What the HTML report says of reviews, and that its totals count each call once."""

import json
import re

from harness.client import eventually
from harness.gateway import puppet


def test_it_says_who_changed_what_and_counts_an_approved_call_once(deploy):
    gateway = deploy(puppet() + puppet("q"), separate=False)
    (shared := gateway.folder / "shared").mkdir()
    more = f'share = ["{shared}:ro"]\nnetwork = "any"\nenv = {{TEAM = "private"}}\n'
    asking = puppet(more=more + 'grant = "allow"\ntools.echo.grant = "ask"')
    gateway.declare("[evidence]\nkeep_days = 400\n" + asking)
    client = gateway.client()
    sent = client.send("tools/call", name="echo", arguments={"text": "hello"})
    (request,) = eventually(lambda: gateway.json("pending"))
    gateway.run("approve", request["id"])
    client.answer(sent)
    gateway.run("keys", "rotate")
    gateway.run("export", gateway.folder / "out", "--html")
    page = (gateway.folder / "out/report.html").read_text()
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    rows = [[data["words"][each] for each in row[2:]] for row in data["rows"][:-1]]
    reviews = [row[4].split("\n") for row in rows if row[3] == "review"]
    assert re.fullmatch(r"\S+ signed review \d+\.", reviews[-1][0])
    assert reviews[-1][1:] == [
        "Removed the server `q`.",
        "Changed the network of `p` from `none` to `any`.",
        f"Gave `p` the folder `{shared}:ro`.",
        "Changed `env.TEAM` of `p`.",
        "Changed `p / echo` from `allow` to `ask`.",
        "Changed `evidence.keep_days`.",
    ]
    assert "private" not in page
    assert any("Added the key `gateway-2`." in row[4] for row in rows if row[3] == "trust-policy")
    assert [row[-1] for row in rows if row[0] == "call"] == ["issuer-asserted"]
    assert data["about"]["evidence_levels"] == {"issuer-asserted": 2}  # one for each attempt
