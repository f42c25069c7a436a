"""The gateway's own decisions agree with the register that `verify-claim` writes."""

import json

from harness.client import eventually
from harness.gateway import puppet


def test_each_decision_agrees_with_its_register_and_with_no_other(deploy):
    gateway = deploy(puppet(more='grant = "allow"\ntools.run.grant = "ask"'), separate=False)
    client = gateway.client()
    client.call("echo", text="hello")
    client.call("echo", text=1)
    sent = client.start("run", code="result = text('ran')")
    (request,) = eventually(lambda: gateway.json("pending"))
    gateway.run("approve", request["id"])
    client.answer(sent)
    gateway.run("verify-claim", "--write", gateway.folder / "out", check=False)
    path = gateway.folder / "out/register.json"
    found = gateway.json("verify", "--register", path)
    assert found["established"]["decision-basis-register"] == 3
    path.write_text(json.dumps(json.loads(path.read_text()) | {"register_version": "0"}))
    done = gateway.run("verify", "--register", path, check=False)
    assert done.returncode == 1 and "another version of the register" in done.stdout
    path.write_text("{}")
    assert gateway.run("verify", "--register", path, check=False).returncode == 2
