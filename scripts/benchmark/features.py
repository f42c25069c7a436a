"""What each feature costs a call through `connect`, at a usual size and at ten times that."""

import concurrent.futures
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness import machine
from harness.deployment import BIN, Deployment
from harness.remote import remote_echo
from harness.sdks import server_command
from scripts.benchmark import drive
from scripts.benchmark.compare import HERE, SERVER

SECONDS = 1.5
NUMBERS = {
    "type": "object",
    "additionalProperties": False,
    "properties": {"values": {"type": "array", "items": {"type": "integer"}}},
}


def echo_claim(name="echo", more="", command=SERVER):
    words = json.dumps(list(map(str, command)))
    return f'[servers.{name}]\ncommand = {words}\ncode = ["{HERE}"]\ngrant = "allow"\n{more}\n'


def varied(era, tools):
    return [SERVER[0], str(machine.CHECKOUT / "harness" / "varied_server.py"), era, str(tools)]


@contextlib.contextmanager
def opened(command):
    with contextlib.closing(drive.Client(list(map(str, command)), False, None)) as client:
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": drive.INFO}
        client.request("initialize", **hello)
        client.post(method="notifications/initialized")
        yield client


@contextlib.contextmanager
def served(separate, claim):
    with Deployment(separate) as gateway:
        gateway.declare(claim)
        yield gateway.serve()


def own_processes(gateway):
    """The spawner and the launcher, which is its first child."""
    spawner = psutil.Process(gateway.launcher.pid)
    return spawner, min(spawner.children(), key=psutil.Process.create_time)


def resident_mib(gateway):
    return sum(each.memory_info().rss for each in own_processes(gateway)) / 2**20


def call_ms(client, tool, arguments, refused=False):
    start = time.perf_counter()
    try:
        result = client.request("tools/call", name=tool, arguments=arguments)
    except drive.Failure as failure:
        if not (refused and "-3100" in str(failure)):
            raise
    else:
        drive.require(not (refused or result.get("isError")), "wrong answer", result)
    return (time.perf_counter() - start) * 1000


def median_ms(client, *call):
    call_ms(client, *call)
    times, end = [], time.monotonic() + SECONDS
    while len(times) < 5 or (time.monotonic() < end and len(times) < 300):
        times.append(call_ms(client, *call))
    return statistics.median(times)


def through(separate, claim, *calls, name="echo"):
    with served(separate, claim) as gateway, opened(gateway.connect_command(name)) as client:
        return [median_ms(client, *call) for call in calls]


def direct(command, *calls):
    with opened(command) as client:
        return [median_ms(client, *call) for call in calls]


def refusals(separate):
    calls = [("echo", {"text": drive.filler(size)}, True) for size in (1000, 10_000)]
    claim = echo_claim(more='tools = { echo = "deny" }')
    yield "denied call; 1 and 10 KB", through(separate, claim, *calls)


def listings(separate):
    call, servers = ("echo", {"text": "a"}), [varied("legacy", tools) for tools in (100, 1000)]
    gatewayed = [through(separate, echo_claim(command=each), call)[0] for each in servers]
    yield "legacy, no ttlMs; 100 and 1,000 tools", gatewayed
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(opened(each)) for each in servers]
        yield "  of which the server's tools/list", [_list_ms(each) for each in clients]


def _list_ms(client):
    times = []
    for _ in range(20):
        start = time.perf_counter()
        client.request("tools/list")
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def real_servers(separate):
    clock, call = server_command("time"), ("get_current_time", {"timezone": "UTC"})
    yield "mcp-server-time", through(separate, echo_claim(command=clock), call)
    yield "  directly", direct(clock, call)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        reads = []
        for size in (10_000, 100_000):
            Path(folder, str(size)).write_text(drive.filler(size))
            reads.append(("read_text_file", {"path": f"{folder}/{size}"}))
        command = [*server_command("filesystem"), folder]
        claim = echo_claim(command=command, more=f'share = ["{folder}:ro"]')
        yield "server-filesystem; 10 and 100 KB", through(separate, claim, *reads)
        yield "  directly", direct(command, *reads)


def remote_servers(separate):
    calls = [("echo", {"text": drive.filler(size)}) for size in (1000, 10_000)]
    for era in ("modern", "legacy"):
        with remote_echo(era) as echo:
            figures = through(separate, echo.claim, *calls, name="remote")
            yield f"remote SDK server, {era}; 1 and 10 KB", figures


def output_modes(separate):
    blobs = [("blob", {"n": size}) for size in (100_000, 1_000_000)]
    for title, controls in {
        "pass": "",
        "quarantine": 'output = "quarantine"',
        "metadata_only": 'output = "metadata_only"',
        "cap and redaction": "max_result_bytes = 4000\nredact_patterns = ['\\d{16}']",
    }.items():
        yield f"{title}; 0.1 and 1 MB", through(separate, echo_claim(more=controls), *blobs)
    strict = "[servers.echo.tools.numbers]\noutput = 'strict_data'\n"
    strict += f"output_schema = '{json.dumps(NUMBERS)}'"
    claim = echo_claim(more=strict, command=varied("modern", 3))
    calls = [("numbers", {"n": count}) for count in (100, 1000)]
    yield "strict_data; 100 and 1,000 numbers", through(separate, claim, *calls)


def connections(separate):
    medians, rates = [], []
    for count in (5, 50):
        with served(separate, echo_claim()) as gateway, contextlib.ExitStack() as stack:
            command = gateway.connect_command("echo")
            clients = [stack.enter_context(opened(command)) for _ in range(count)]
            with concurrent.futures.ThreadPoolExecutor(count) as pool:
                list(pool.map(lambda client: _echoes(client, 1), clients))
                start = time.perf_counter()
                times = list(pool.map(_echoes, clients, [2000 // count] * count))
                rates.append(2000 / (time.perf_counter() - start))
            medians.append(statistics.median(each for some in times for each in some))
    yield "5 and 50 connections at once", medians
    yield "  calls a second, in all", rates


def _echoes(client, count):
    return [drive.timed_ms(client, "echo", {"text": "a"}, "a") for _ in range(count)]


def beside_large(separate):
    large, usual, worst = [], [], []
    with served(separate, echo_claim()) as gateway:
        command = gateway.connect_command("echo")
        with opened(command) as small:
            _echoes(small, 20)
            for size in (1 << 20, 10 << 20):
                # In a process of its own, so that reading the results does not delay our timing.
                with subprocess.Popen(
                    [BIN / "python", "-m", __name__, str(size), *command], stdout=subprocess.PIPE
                ) as other:
                    other.stdout.readline()
                    times = []
                    while other.poll() is None:
                        times += _echoes(small, 1)
                    large.append(float(other.stdout.read()))
                usual.append(statistics.median(times))
                worst.append(max(times))
    yield "results of 1 and 10 MiB", large
    yield "  small calls meanwhile, median", usual
    yield "  small calls meanwhile, worst", worst


def ten_starts(separate):
    """From starting ten servers at once until each has answered a call."""
    command, call = server_command("time"), ("get_current_time", {"timezone": "UTC"})

    def first_call_ms(command):
        with opened(command) as client:
            client.request("tools/list")
            call_ms(client, *call)
            return (time.perf_counter() - start) * 1000

    with served(separate, echo_claim(command=command)) as gateway:
        ways = {"ten servers started at once": gateway.connect_command("echo")}
        for title, each in (ways | {"  directly": command}).items():
            with concurrent.futures.ThreadPoolExecutor(10) as pool:
                start = time.perf_counter()
                slowest = max(pool.map(first_call_ms, [each] * 10))
            yield title, [slowest]


def memory_after_burst(separate):
    with served(separate, echo_claim()) as gateway, opened(gateway.connect_command("echo")) as one:
        for _ in range(8):
            one.send("tools/call", name="blob", arguments={"n": 10 << 20})
        for _ in range(8):
            one.receive()
        at_once = resident_mib(gateway)
        time.sleep(25)
        yield "MiB after a burst; at once and 25 s later", [at_once, resident_mib(gateway)]


FEATURES = refusals, listings, real_servers, remote_servers, output_modes, connections, beside_large
FEATURES += ten_starts, memory_after_burst


def run(separate, options):
    print("Median milliseconds for a call, unless the row says otherwise.")
    for feature in FEATURES:
        if options.only in feature.__name__:
            for title, figures in feature(separate):
                print(f"{title:44}" + "".join(f"{each:10.2f}" for each in figures), flush=True)


if __name__ == "__main__":
    with opened(sys.argv[2:]) as connection:
        _echoes(connection, 1)
        print(flush=True)
        print(median_ms(connection, "blob", {"n": int(sys.argv[1])}))
