"""The MCP servers of a stored deployment. `scripts/store-release` copies this file into it.

`modern` and `legacy` serve those eras over stdio. `remote PORT` serves over HTTPS on loopback, is
its own OAuth provider, and keeps its certificate and the tokens that it issued beside this file.
It runs under the system's Python, so it uses only the standard library.
"""

import hashlib
import http.server
import json
import os
import secrets
import ssl
import sys
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

HERE = Path(__file__).parent
TOKEN_SECONDS = 3600
TOOLS = {
    "echo": "Returns the text.",
    "guarded": "Returns the text, and is meant to need approval.",
    "held": "Returns the text, and is meant to be quarantined.",
    "forbidden": "Returns the text, and is meant to be denied.",
    "secret_digest": "Returns the SHA-256 of the variable that the text names.",
    "stall": "Adds the text to the file `stalled` in the server's home, and never answers.",
}


def call(tool, text):
    if tool == "stall":
        with open("stalled", "a") as file:
            print(text, file=file)
        return None
    if tool == "secret_digest":
        text = hashlib.sha256(os.environ[text].encode()).hexdigest()
    return {"content": [{"type": "text", "text": text}]}


def answer(request, modern):
    """Returns the response to a message, or None if it gets none."""
    method, info = request.get("method"), {"name": "stored", "version": "1"}
    about = {"capabilities": {"tools": {}}, "instructions": "These tools repeat what they get."}
    cache = {"ttlMs": 0, "cacheScope": "private"} if modern else {}
    response = {"jsonrpc": "2.0", "id": request.get("id")}
    if "id" not in request:
        return None
    if method == "initialize" and not modern:
        result = {"protocolVersion": "2025-11-25", "serverInfo": info} | about
    elif method == "server/discover" and modern:
        result = {"supportedVersions": ["2026-07-28"]} | about | cache
    elif method == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        tools = [{"name": n, "description": d, "inputSchema": schema} for n, d in TOOLS.items()]
        result = {"tools": tools} | cache
    elif method == "tools/call":
        result = call(request["params"]["name"], request["params"]["arguments"]["text"])
    else:
        return response | {"error": {"code": -32601, "message": "Method not found"}}
    usual = {"resultType": "complete", "_meta": {"io.modelcontextprotocol/serverInfo": info}}
    return result and response | {"result": usual | result if modern else result}


class Remote(http.server.BaseHTTPRequestHandler):
    """Accepts only the newest tokens in `issued.json`, and lists each one shown in `presented`."""

    @property
    def origin(self):
        return f"https://127.0.0.1:{self.server.server_port}"

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if path.startswith("/.well-known/oauth-protected-resource"):
            resource = {"resource": f"{self.origin}/mcp", "authorization_servers": [self.origin]}
            self.reply(200, resource)
        elif path == "/.well-known/oauth-authorization-server":
            steps = ("authorization", "token", "registration")
            issuer = {"issuer": self.origin, "code_challenge_methods_supported": ["S256"]}
            issuer |= {f"{each}_endpoint": f"{self.origin}/{each}" for each in steps}
            self.reply(200, issuer)
        elif path == "/authorization":
            asked = dict(parse_qsl(query))
            back = urlencode({"code": "dummy-code", "state": asked["state"]})
            self.reply(302, {}, Location=f"{asked['redirect_uri']}?{back}")
        else:
            self.reply(404, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/registration":
            self.reply(201, {"client_id": "dummy-client"})
        elif self.path == "/token":
            self.grant(dict(parse_qsl(body)))
        elif self.accepts("access_token", self.headers.get("Authorization", "")[len("Bearer ") :]):
            response = answer(json.loads(body), modern=True)
            self.reply(200 if response else 202, response)
        else:
            self.reply(401, {}, **{"WWW-Authenticate": "Bearer"})

    def grant(self, form):
        if form["grant_type"] == "refresh_token":
            good = self.accepts("refresh_token", form["refresh_token"])
        else:
            good = form["code"] == "dummy-code"
        if good and form["client_id"] == "dummy-client":
            kinds = ("access_token", "refresh_token")
            tokens = {kind: f"dummy-{kind}-{secrets.token_hex(8)}" for kind in kinds}
            (HERE / "issued.json").write_text(json.dumps(tokens))
            self.reply(200, tokens | {"token_type": "Bearer", "expires_in": TOKEN_SECONDS})
        else:
            self.reply(400, {"error": "invalid_grant"})

    def accepts(self, kind, token):
        with open(HERE / "presented", "a") as file:
            print(token, file=file)
        issued = HERE / "issued.json"
        return issued.exists() and json.loads(issued.read_text())[kind] == token

    def reply(self, status, document, **headers):
        body = b"" if document is None else json.dumps(document).encode()
        self.send_response(status)
        headers |= {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site(http.server.ThreadingHTTPServer):
    def server_bind(self):
        """Binds without looking up a host name, which the usual method does."""
        self.socket.bind(self.server_address)
        self.server_port = self.server_address[1]


def serve_remote(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(HERE / "certificate.pem", HERE / "dummy-key.pem")
    site = Site(("127.0.0.1", port), Remote)
    site.socket = context.wrap_socket(site.socket, server_side=True)
    print("ready", flush=True)
    site.serve_forever()


def serve_stdio(modern):
    for line in sys.stdin:
        if response := answer(json.loads(line), modern):
            print(json.dumps(response), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "remote":
        serve_remote(int(sys.argv[2]))
    else:
        serve_stdio(modern=sys.argv[1] == "modern")
