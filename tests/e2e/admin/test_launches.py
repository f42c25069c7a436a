"""Entries that need more than a package: a secret argument, a project's script, an image."""

import hashlib
import http.server
import io
import json
import re
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

import psutil
import pytest

from ecl_sidecar.admin.packages.secret_arguments import with_prelude
from harness.client import text_of
from harness.gateway import PUPPET, PYTHON
from harness.inside import below, value
from harness.sdks import NODE
from tests.e2e.admin.test_wrap import TOKEN, Desk
from tests.markers import needs_node

STARTS = {
    "a.cjs": """const fs = require("fs"), children = require("child_process");
    const isMain = require.main === module;""",
    "a.mjs": """import fs from "fs"; import * as children from "child_process";
    const isMain = typeof require == "undefined";""",
}
SHOW = """
const line = () => fs.readFileSync("/proc/self/cmdline", "utf8").includes(process.env.KEY);
const refused = ["spawn", "spawnSync", "execFileSync"].filter(name => {
  try { children[name]("true", process.argv.slice(2)); } catch (e) { return /secret/.test(e); }
});
children.execFileSync("true", ["harmless"]);
process.title = process.env.KEY;
console.log(JSON.stringify([process.argv.slice(2), line(), refused.length, isMain]));
"""


@needs_node
@pytest.mark.parametrize("name", STARTS)
def test_node_gets_a_secret_argument_that_no_command_line_shows(tmp_path, name):
    (script := tmp_path / name).write_text(f"#!{NODE}\n{STARTS[name]}{SHOW}")
    command = with_prelude([str(script), "--key=${KEY}", "${OTHER}"], ["KEY"], look=True)
    said = subprocess.check_output(command, env={"KEY": TOKEN, "PATH": "/usr/bin:/bin"})
    assert json.loads(said) == [[f"--key={TOKEN}", "${OTHER}"], False, 3, True]


def test_a_projects_script_runs_from_a_copy_with_its_secret_argument(root, deploy):
    desk = Desk(gateway := deploy())
    desk.write("project/helper.py", "RELEASE = 1")
    script = desk.write("project/server.py", f"import helper\n{PUPPET.read_text()}")
    python = shutil.which("python3", path="/usr/bin") or PYTHON  # which is quicker to check
    entry = {"command": python, "args": ["-S", str(script), "modern", "--api-key", TOKEN]}
    desk.write("project/.mcp.json", json.dumps({"mcpServers": {"p": entry}}))
    assert "a copy of its code" in desk.run("wrap", "--dry-run")
    desk.run("wrap", "--yes", "--grant", "allow")
    assert TOKEN not in (gateway.home / "claim.toml").read_text()

    [copy] = gateway.home.glob("packages/*/files")
    assert sorted(each.name for each in copy.rglob("*") if each.is_file()) == [
        "helper.py",
        "server.py",
    ]

    desk.write("project/helper.py", "RELEASE = 2")
    client = gateway.client()
    assert value(client, "[helper.RELEASE, sys.argv[-1][::-1]]") == [1, TOKEN[::-1]]
    assert value(client, "attempt(subprocess.call, ['true', sys.argv[-1]])") == "PermissionError"
    assert value(client, "attempt(subprocess.call, ['true'])") == "ok"
    lines = [
        " ".join(each.cmdline()) for each in below(gateway) if each.status() != psutil.STATUS_ZOMBIE
    ]
    assert any("${ARG_API_KEY}" in each for each in lines) and TOKEN not in str(lines)
    assert "Nothing has changed" in gateway.run("review", "--yes").stdout
    gateway.run("review", "--upgrade", "--yes")
    assert value(gateway.client(), "helper.RELEASE") == 2


def test_the_dry_run_refuses_what_a_real_run_would(root, deploy):
    desk = Desk(deploy(serve=False))
    entries = {
        "archive": {"command": "npx", "args": ["https://example.com/a.tgz"]},
        "image": {"command": "docker", "args": ["run", "Not An Image"]},
        "folder": {"command": "/bin/true"},
    }
    desk.write("project/.mcp.json", json.dumps({"mcpServers": entries}))
    said = desk.run("wrap", "--dry-run", "--share", "folder=/absent", status=1)
    for cause in "does not name a package", "does not name an image", "/absent does not exist":
        assert cause in said


SERVER = r"""
while read -r line; do
  id=${line#*\"id\":}; id=${id%%[,\}]*}
  case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"a","version":"1"}}';;
    *tools/list*) result='{"tools":[{"name":"look","inputSchema":{"type":"object"}}]}';;
    *tools/call*) read -r note < /data/note; echo "$GH_TOKEN" > /data/token; echo > /app/new
      while read -r key held; do [ "$key" = CapPrm: ] && break; done < /proc/1/status
      result='{"content":[{"type":"text","text":"'"$(echo $note $MADE $PWD $1 $held /app/* /usr/bi*)"'"}]}';;
    *'"id"'*) echo '{"jsonrpc":"2.0","id":'$id',"error":{"code":-32601,"message":"no"}}'; continue;;
    *) continue;;
  esac
  echo '{"jsonrpc":"2.0","id":'$id',"result":'$result'}'
done
"""  # noqa: E501


def shell_image():
    """The manifest and blobs of an image that holds a shell, by their paths in a registry."""
    files = {"bin/sh": Path("/bin/sh").read_bytes(), "app/server": SERVER.encode()}
    for path in re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True)):
        files[path[1:]] = Path(path).read_bytes()
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            tar.addfile(entry, io.BytesIO(data))
        link = tarfile.TarInfo("data")  # which must not redirect the volume
        link.type, link.linkname = tarfile.SYMTYPE, "/app"
        tar.addfile(link)
    served = {}

    def blob(kind, data):
        served[digest := f"sha256:{hashlib.sha256(data).hexdigest()}"] = data
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": digest,
            "size": len(data),
        }

    layers = [blob("layer.v1.tar", layer.getvalue())]
    process = {
        "Entrypoint": ["sh", "server"],
        "Cmd": ["a"],
        "Env": ["MADE=in"],
        "WorkingDir": "/app",
    }
    rootfs = {"type": "layers", "diff_ids": [layers[0]["digest"]]}
    config = json.dumps({"os": "linux", "config": process, "rootfs": rootfs}).encode()
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": layers}
    served["1"] = json.dumps(manifest).encode()
    return served, blob("manifest.v1+json", served["1"])["digest"]


@pytest.mark.skipif(not all(map(shutil.which, ["skopeo", "umoci"])), reason="needs skopeo, umoci")
def test_docker_run_becomes_an_image_in_the_sandbox(root, deploy):
    served, digest = shell_image()

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
            self.end_headers()
            self.wfile.write(served.get(self.path.rpartition("/")[2], b""))

        def handle(self):
            if self.request.recv(1, 2) == b"G":  # skopeo tries TLS first
                super().handle()

        def log_message(self, *_):
            pass

    desk = Desk(gateway := deploy())
    data = desk.write("data/note", "noted\n").parent
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry:
        threading.Thread(target=registry.serve_forever, args=[0.02], daemon=True).start()
        line = f"run -i --rm -e GH_TOKEN -v {data}:/data 127.0.0.1:{registry.server_port}/demo:1 b"
        entry = {"command": "docker", "args": line.split(), "env": {"GH_TOKEN": TOKEN}}
        desk.write("project/.mcp.json", json.dumps({"mcpServers": {"p": entry}}))
        try:
            assert digest in desk.run("wrap", "--yes", "--grant", "allow", "--network", "none")
        finally:
            registry.shutdown()
    seen = text_of(gateway.client().call("look"))
    assert seen == f"noted in /app b {'0' * 16} /app/server /usr/bi*"
    assert (data / "token").read_text() == f"{TOKEN}\n"
    assert (data / "token").stat().st_uid == gateway.agent.uid
