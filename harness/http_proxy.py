"""An HTTP proxy on loopback that opens CONNECT tunnels, and only to the ports that it is given."""

import base64
import contextlib
import http.server
import select
import socket
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        proxy, port = self.server, int(self.path.rpartition(":")[2])
        wanted = proxy.login and f"Basic {base64.b64encode(proxy.login.encode()).decode()}"
        if self.headers["proxy-authorization"] != wanted:
            return self.send_error(407)
        if port not in proxy.ports:
            return self.send_error(403)
        proxy.tunnels.append(self.path)
        with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
            proxy.sources.add(far.getsockname()[1])
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        return None

    def log_message(self, *_):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """`login` is `user:password`. `tunnels` are the targets, `sources` the ports they came from."""

    def __init__(self, *origins, login=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ports = {int(origin.rpartition(":")[2]) for origin in origins}
        self.login, self.tunnels, self.sources = login, [], set()
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
