"""Benchmarks: beside the peers, under sustained load, and for each feature."""

import argparse
import compileall
import contextlib
import os
import shutil
import time

import psutil

from harness import machine
from harness.deployment import Deployment
from scripts.benchmark import commands, compare, decisions, desktops, drive, features
from scripts.benchmark.features import echo_claim, own_processes, resident_mib

TARGETS = [
    ("p50_ms", "vaara", "<=", 0.4),
    ("p50_ms", "floor", "<=", 1.75),
    ("p99_ms", "vaara", "<=", 0.25),
    ("calls_per_s", "fastmcp", ">=", 2.5),
    ("startup_ms", "obsigno", "<=", 0.5),
    ("argument_256kib_ms", "vaara", "<=", 0.15),
    ("result_1mib_ms", "vaara", "<=", 1),
]


def holds_exchange(journal):
    with contextlib.suppress(FileNotFoundError):  # it has just been blanked
        return journal.read_bytes()[:1] == b"{"
    return False


def peers(separate, options):
    with Deployment(separate) as gateway:
        gateway.declare(echo_claim())
        ours = gateway.serve().connect_command("echo")
        figures = compare.compare(options.peers.split(","), ours, options.rounds, options.calls)
    print(" " * 8 + "".join(f"{key:>20}" for key in figures["ours"]))
    for name, row in figures.items():
        print(f"{name:8}" + "".join(f"{value:20.2f}" for value in row.values()))
    print("For ours, rss_mib is that of `connect` alone.")
    for key, peer, sense, target in TARGETS:
        if peer in figures:
            ratio = figures["ours"][key] / figures[peer][key]
            met = ratio <= target if sense == "<=" else ratio >= target
            verdict = "met" if met else "MISSED"
            print(f"{key:20} {ratio:5.2f} x {peer:8} target {sense} {target:<5} {verdict}")


def sustained(separate, options):
    """At least a minute and `--total` calls, with 32 in flight."""
    with Deployment(separate) as gateway:
        gateway.declare(echo_claim())
        command = gateway.serve().connect_command("echo")
        with contextlib.closing(drive.Client(command, modern=True, unwrap=None)) as client:
            began, rates = time.monotonic(), []
            while len(rates) * 10_000 < options.total or time.monotonic() - began < 60:
                rates.append(drive.calls_per_second(client, "echo", 10_000))
                done, memory = len(rates) * 10_000, resident_mib(gateway)
                print(f"{done:8} calls {rates[-1]:7.0f}/s {memory:6.1f} MiB", flush=True)
            behind = sum(map(holds_exchange, gateway.home.glob("evidence/journals/*")))
            print(f"Journals not yet archived at the end: {behind}")
            print(
                f"connect: {psutil.Process(client.process.pid).memory_info().rss / 2**20:.1f} MiB"
            )
            time.sleep(2)
            processes = (*own_processes(gateway), psutil.Process(client.process.pid))
            before = sum(sum(each.cpu_times()[:2]) for each in processes)
            time.sleep(10)
            idle = sum(sum(each.cpu_times()[:2]) for each in processes) - before
            print(f"CPU in 10 idle seconds: {idle:.2f} s")
        gateway.stop()
        stored = sum(path.stat().st_size for path in gateway.home.glob("evidence/archive*"))
        print(f"Stored for a call: {stored / len(rates) / 10_000:.0f} bytes")


def main():
    parts = {"peers": peers, "sustained": sustained}
    parts |= {"features": features.run, "decisions": decisions.run, "commands": commands.run}
    parts |= {"desktops": desktops.run}
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default"
    )
    parser.add_argument("--peers", default=",".join(compare.PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--total", type=int, default=100_000, help="calls in the sustained part")
    parser.add_argument("--desktops", type=int, default=200, help="at one decision service")
    parser.add_argument("--seconds", type=int, default=20, help="of each load from the desktops")
    parser.add_argument("--only", default="", help="the features whose names hold this word")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    compileall.compile_dir(machine.CHECKOUT / "ecl_sidecar", quiet=1)  # as an installation does
    separate = os.geteuid() == 0 and machine.enter(shutil.which("node"))
    print("Each part runs under its own account." if separate else "Not root: one account.")
    for name in options.parts or parts:
        print(f"\n== {name}", flush=True)
        parts[name](separate, options)


if __name__ == "__main__":
    main()
