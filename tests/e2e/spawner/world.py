"""A resolver and web hosts, for a network namespace that has no way to any real network.

world.py FOLDER CERTIFICATE: names come from FOLDER/names.json, and requests go to FOLDER/asked.
"""

import http.server
import json
import socket
import ssl
import struct
import sys
import threading
from pathlib import Path

FOLDER = Path(sys.argv[1])


def note(line):
    with open(FOLDER / "asked", "a") as file:
        print(line, file=file)


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address, port = self.connection.getsockname()
        note(f"GET {address}:{port}{self.path}")
        body = b"" if self.path == "/robots.txt" else f"page of {address}".encode()
        body = b"<html><body><p>%s</p></body></html>" % body if self.path == "/html" else body
        self.send_response(302 if self.path == "/inward" else 200)
        self.send_header("Location", "http://intranet.test/from-a-redirect")
        self.send_header("Content-Type", "text/html" if self.path == "/html" else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def echo(listener):
    """Answers only once the other side has finished sending."""
    while True:
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            data = stream.read()
            if data == b"reset":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                connection.sendall(data)


def resolve(resolver):
    while True:
        query, asker = resolver.recvfrom(512)
        at, labels = 12, []
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += length + 1
        note(f"DNS {(name := '.'.join(labels))}")
        addresses = json.loads((FOLDER / "names.json").read_text()).get(name, [])
        header = query[:2] + struct.pack(
            "!5H", 0x8180 if addresses else 0x8183, 1, len(addresses), 0, 0
        )
        record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4)
        records = b"".join(record + socket.inet_aton(each) for each in addresses)
        resolver.sendto(header + query[12 : at + 5] + records, asker)


class Site(http.server.ThreadingHTTPServer):
    def server_bind(self):  # the usual one looks its own name up
        self.socket.bind(self.server_address)


resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind(("11.0.0.2", 53))
jobs = [(Site(("", port), Page).serve_forever, ()) for port in (80, 8080)]
secure, context = Site(("", 443), Page), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[2])
secure.socket = context.wrap_socket(secure.socket, server_side=True)
jobs.append((secure.serve_forever, ()))
for job, arguments in [*jobs, (echo, [socket.create_server(("", 7))]), (resolve, [resolver])]:
    threading.Thread(target=job, args=arguments, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
