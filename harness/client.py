"""A bare MCP client, for tests that choose every byte."""

import contextlib
import itertools
import json
import queue
import subprocess
import threading
import time

NS = "io.modelcontextprotocol/"
META = {NS + "protocolVersion": "2026-07-28", NS + "clientCapabilities": {"elicitation": {}}}
PATIENCE = 60


def eventually(look, seconds=PATIENCE):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return found


def text_of(response):
    assert "result" in response, response
    return "".join(block.get("text", "") for block in response["result"]["content"])


def code_of(response):
    assert "error" in response, response
    return response["error"]["code"]


class Client:
    """What is not the awaited answer collects in `others`."""

    def __init__(self, command, era="modern", capabilities=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, **pipes, **options)
        self.modern, self.others, self.lines = era == "modern", [], []
        self._ids, self._incoming = itertools.count(1), queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()
        if not self.modern:
            self.hello = self.request(
                "initialize",
                protocolVersion="2025-11-25",
                capabilities=capabilities or {},
                clientInfo={"name": "test", "version": "1"},
            )
            self.post(method="notifications/initialized")

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.lines.append(line)
                self._incoming.put(json.loads(line))
        self._incoming.put(None)

    def raw(self, line):
        self.process.stdin.write((line if isinstance(line, bytes) else line.encode()) + b"\n")
        self.process.stdin.flush()

    def post(self, **message):
        self.raw(json.dumps({"jsonrpc": "2.0", **message}))

    def send(self, method, /, **params):
        identifier = next(self._ids)
        if self.modern:
            params["_meta"] = META | params.get("_meta", {})
        self.post(id=identifier, method=method, params=params)
        return identifier

    def next(self, wanted):
        """The first message for which `wanted` holds."""
        for message in self.others:
            if wanted(message):
                self.others.remove(message)
                return message
        while True:
            message = self._incoming.get(timeout=PATIENCE)
            assert message is not None, "connect closed its output"
            if wanted(message):
                return message
            self.others.append(message)

    def answer(self, identifier):
        return self.next(lambda each: "method" not in each and each.get("id") == identifier)

    def notice(self, method):
        return self.next(lambda each: each.get("method") == method)

    def request(self, method, /, **params):
        return self.answer(self.send(method, **params))

    def start(self, tool, /, **arguments):
        return self.send("tools/call", name=tool, arguments=arguments)

    def call(self, tool, /, **arguments):
        return self.answer(self.start(tool, **arguments))

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.kill()
        self.process.wait()
