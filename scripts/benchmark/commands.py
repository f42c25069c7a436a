"""What the operator's commands take, with 1,000 and then 10,000 calls stored."""

import contextlib
import itertools
import signal
import time

import psutil

from scripts.benchmark import drive
from scripts.benchmark.features import echo_claim, opened, served

STORED = (1000, 10_000)
OPEN_AT_CRASH = (6, 60)


def seconds(gateway, *words, repeats=3, check=True):
    """The least of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        gateway.run(*words, check=check)
        times.append(time.perf_counter() - start)
    return min(times)


def crash_with_open_calls(gateway, client, count):
    """The server is stopped, so that the calls are released and never answered."""
    spawner = psutil.Process(gateway.launcher.pid)
    launcher, *others = sorted(spawner.children(recursive=True), key=psutil.Process.create_time)
    others[-1].send_signal(signal.SIGSTOP)
    for number in range(count):
        client.send("tools/call", name="echo", arguments={"text": f"{count} {number}"})
    while client.unsent:
        with contextlib.suppress(drive.Failure):
            client.pump(time.perf_counter() + 0.1)
    time.sleep(1)
    launcher.kill()
    gateway.stop()


def run(separate, options):
    rows = {}

    def note(title, value):
        rows.setdefault(title, []).append(value)

    with served(separate, echo_claim()) as gateway:
        for (before, stored), cut in zip(
            itertools.pairwise((0, *STORED)), OPEN_AT_CRASH, strict=True
        ):
            with opened(gateway.connect_command("echo")) as client:
                drive.calls_per_second(client, "echo", stored - before)
                for command in ("--help", "status", "log"):
                    note(command, seconds(gateway, command))
                note("log --outcome denied", seconds(gateway, "log", "--outcome", "denied"))
                note("show", seconds(gateway, "show", gateway.json("log")[-1]["id"]))
                note("verify-claim", seconds(gateway, "verify-claim", check=False))
                note("verify", taken := seconds(gateway, "verify", repeats=1))
                note("  exchanges a second", stored / taken)
                folder = gateway.folder / f"export-{stored}"
                note("export", seconds(gateway, "export", folder, repeats=1))
                note("verify, on that export", seconds(gateway, "verify", folder, repeats=1))
                drive.calls_per_second(client, "echo", 1)
                crash_with_open_calls(gateway, client, cut)
            note("recover; 6 and 60 open calls", seconds(gateway, "recover", repeats=1))
            start = time.perf_counter()
            gateway.serve()
            note("serve, until ready", time.perf_counter() - start)
    print(f"{'Seconds, by calls stored':34}" + "".join(f"{each:10,}" for each in STORED))
    for title, figures in rows.items():
        print(f"{title:34}" + "".join(f"{each:10.2f}" for each in figures))
