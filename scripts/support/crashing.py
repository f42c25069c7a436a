"""The rounds of `scripts/crash`, and the audit that follows them."""

import base64
import contextlib
import fcntl
import importlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict

import psutil

from ecl_sidecar import linux
from ecl_sidecar.__main__ import main
from ecl_sidecar.paths import AGENT_SOCKET, SocketAddress
from ecl_sidecar.wire import mcp
from harness.client import META, PATIENCE, eventually
from harness.deployment import Deployment
from harness.gateway import puppet

CLAIM = "format = 1\n" + puppet(more='grant = "allow"\ntools = { read = "deny" }')
CONNECTIONS, IN_FLIGHT = 2, 4
LOAD_SECONDS = 0.25
ROUNDS_PER_AUDIT, MOST_WORKERS = 50, 8
_EXT4_SHUTDOWN, _WITHOUT_FLUSH = 0x8004587D, struct.pack("I", 2)
_LOADED_BY_SERVE = (
    "ecl_sidecar.cli.setup",
    "ecl_sidecar.launcher",
    "anyio._backends._asyncio",
    "uvloop",
)
_numbers = itertools.count()


def own_mounts():
    """Whatever is mounted from now on goes away with this process. False without root."""
    try:
        linux.unshare(linux.NEW_MOUNTS)
    except OSError:
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    return True


class LoopDisk:
    """An ext4 filesystem for the evidence alone. Unmounting it frees its loop device."""

    def __init__(self, image, folder):
        self._image, self._folder = image, folder
        with open(image, "wb") as file:
            file.truncate(1 << 30)
        subprocess.run(["/sbin/mkfs.ext4", "-q", "-J", "size=16", image], check=True)
        self._mount()
        folder.chmod(0o700)

    def _mount(self):
        subprocess.run(["mount", "-o", "loop", self._image, self._folder], check=True)

    def cut_power(self):
        """Drops all that was not flushed, in files and in the filesystem's own journal."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _EXT4_SHUTDOWN, _WITHOUT_FLUSH)
        finally:
            os.close(descriptor)

    def restore_power(self):
        self.close()
        self._mount()

    def close(self):
        subprocess.run(["umount", self._folder], check=True)


def _serve(gateway):
    """Runs `serve` in a fork that has it imported, since importing is most of a start."""
    if pid := os.fork():
        gateway.launcher = psutil.Process(pid)
        return
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        log = os.open(gateway.folder / "serve.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.argv = [*gateway.command, "serve"]
        main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


class Agent(threading.Thread):
    """Keeps calls in flight until the gateway goes. Each has an id that no other call has."""

    def __init__(self, home, answers, seed):
        super().__init__(daemon=True)
        self._answers, self._chance = answers, random.Random(seed)
        self.under_way = threading.Event()
        self._socket = socket.socket(socket.AF_UNIX)
        eventually((home / "run").exists)
        with SocketAddress(str(home / "run"), AGENT_SOCKET) as address:
            eventually(lambda: self._socket.connect_ex(address) == 0)
        self.start()

    def run(self):
        with self._socket, self._socket.makefile("rb") as lines, contextlib.suppress(OSError):
            self._socket.sendall(f"{mcp.GREETING}p\n".encode())
            for _ in range(IN_FLIGHT):
                self._call()
            for line in lines:
                if line.endswith(b"\n"):
                    answer = json.loads(line)
                    self._answers[answer["id"]] = answer.get("error", {}).get("code")
                    self.under_way.set()
                    self._call()

    def _call(self):
        tool = "read" if self._chance.random() < 0.1 else "echo"
        size = 20_000 if self._chance.random() < 0.05 else 20  # more than a blank journal holds
        number = next(_numbers)  # the same arguments would need approval after an unknown outcome
        params = {"name": tool, "arguments": {"text": f"{number:{size}}"}, "_meta": META}
        call = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
        self._socket.sendall(json.dumps(call).encode() + b"\n")


class Trial:
    """One deployment through many crashes. The server's list of calls is not on `disk`."""

    def __init__(self, gateway, disk, chance):
        self._gateway, self._disk, self._chance = gateway, disk, chance
        self._answers = {}
        self._crashed = False

    def round(self):
        if self._crashed and self._chance.random() < 0.2:
            self._crash_in_recovery()
        else:
            self._crash_under_load()

    def _crash_under_load(self):
        gateway, answers = self._gateway, {}
        _serve(gateway)
        seeds = [self._chance.random() for _ in range(CONNECTIONS)]
        agents = [Agent(gateway.home, answers, seed) for seed in seeds]
        assert all(agent.under_way.wait(PATIENCE) for agent in agents), gateway.service_log()
        time.sleep(self._chance.uniform(0, LOAD_SECONDS))
        self._answers |= answers.copy()
        self._crash()
        for agent in agents:
            agent.join(PATIENCE)
        if not self._disk:  # an answer after a power cut comes from a gateway that should be dead
            self._answers |= answers
        self._crashed = True

    def _crash_in_recovery(self):
        """The time is counted from recovery's first change to the folder of journals."""
        gateway = self._gateway
        journals = gateway.home / "evidence" / "journals"
        before = journals.stat().st_mtime_ns
        _serve(gateway)
        deadline = time.monotonic() + PATIENCE
        while journals.stat().st_mtime_ns == before:
            assert time.monotonic() < deadline, gateway.service_log()
            time.sleep(0.001)
        time.sleep(self._chance.uniform(0, 0.04))
        self._crash()

    def _crash(self):
        spawner = self._gateway.launcher
        children = eventually(spawner.children)
        evidence = str(self._gateway.home / "evidence")
        launcher = next(each for each in children if _has_open(each, evidence))
        if self._disk:
            launcher.suspend()
            self._disk.cut_power()
        launcher.kill()
        spawner.wait(PATIENCE)
        self._gateway.launcher = None
        if self._disk:
            self._disk.restore_power()

    def audit(self, totals):
        """Yields what is wrong."""
        gateway, export = self._gateway, self._gateway.folder / "export"
        for words in (["recover"], ["verify"], ["export", export]):
            if (done := gateway.run(*words, check=False)).returncode:
                yield f"`{words[0]}` failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        if "Traceback" in gateway.service_log():
            yield f"the service logged an error:\n{gateway.service_log()[-2000:]}"
        recorded = {}
        for path in export.glob("*records/*.json"):
            record = json.loads(path.read_bytes())
            events = _events(export / "bundles" / path.name)
            state, call = record["terminal"]["event"]["state"], record["call"]["id"]
            totals[state] += 1
            totals["recovered"] += "recovery" in record
            if events["execution_terminal"] != 1 or call in recorded:
                yield f"call {call} does not have exactly one terminal event"
            recorded[call] = state, events["execution_released"]
        lines = (gateway.home / "servers" / "p" / "received").read_bytes().split(b"\n")[:-1]
        messages = [each for each in map(json.loads, lines) if each["method"] == "tools/call"]
        received = Counter(each["id"] for each in messages)
        totals["received"] += len(received)
        if not received:
            yield "no call reached the server"
        for call, times in received.items():
            if times > 1:
                yield f"call {call} ran {times} times"
            if recorded.get(call) not in (("succeeded", 1), ("unknown", 1)):
                yield f"call {call} ran, but its state and releases are {recorded.get(call)}"
        for call, code in self._answers.items():
            due = {None: ("succeeded", 1), -31001: ("denied", 0)}.get(code, ("cancelled", 0))
            if recorded.get(call, ("",))[0] != due[0] or (call in received) != due[1]:
                yield f"call {call} was answered with {code or 'a result'}: {recorded.get(call)}"


def _has_open(process, path):
    """The launcher is the one that holds the lock on the evidence."""
    with contextlib.suppress(OSError):
        for link in os.scandir(f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == path:
                    return True
    return False


def _events(bundle):
    envelopes = json.loads(bundle.read_bytes())["envelopes"]
    payloads = (json.loads(base64.b64decode(each["payload"])) for each in envelopes)
    return Counter(each.get("event_type") for each in payloads)


def _batch(job):
    """One deployment through its rounds and their audit."""
    kind, rounds, seed = job
    totals = Counter()
    with Deployment(separate=False) as gateway, contextlib.ExitStack() as stack:
        disk = None
        if kind == "cuts":
            own_mounts()  # a copy of the mount in another batch's sandbox would outlast the cut
            disk = LoopDisk(gateway.folder / "disk.img", gateway.home / "evidence")
            stack.callback(disk.close)
            stack.callback(gateway.stop)
        gateway.declare(CLAIM)
        trial = Trial(gateway, disk, random.Random(seed))
        for _ in range(rounds):
            trial.round()
        faults = list(trial.audit(totals))
    return kind, rounds, totals, faults


def run(wanted, chance):
    """`wanted` counts `kills` and `cuts`. Prints what it finds, and is true if all was well."""
    jobs = [
        (kind, min(ROUNDS_PER_AUDIT, rounds - done), chance.getrandbits(40))
        for kind, rounds in wanted.items()
        for done in range(0, rounds, ROUNDS_PER_AUDIT)
    ]
    for module in _LOADED_BY_SERVE:
        importlib.import_module(module)
    done, totals, began = Counter(), defaultdict(Counter), time.monotonic()
    workers = min(2 * len(os.sched_getaffinity(0)), MOST_WORKERS)  # a round waits half its time
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        for kind, rounds, found, faults in pool.imap_unordered(_batch, jobs):
            done[kind] += rounds
            totals[kind] += found
            counts = ", ".join(f"{count:,} {name}" for name, count in totals[kind].most_common())
            print(f"{time.monotonic() - began:4.0f} s  {done[kind]:,} {kind}: {counts}", flush=True)
            if faults:
                print(*faults[:10], f"FAILED with {len(faults):,} faults", sep="\n")
                return False
        pool.close()
        pool.join()
    print("No call ran twice or without a durable release, and all the evidence verifies.")
    return True
