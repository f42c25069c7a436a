"""What deciding costs: a call through `connect` under Cedar rules, and with a remote decision."""

import contextlib
import functools
import statistics

from harness.decision_service import DecisionService
from harness.deployment import Deployment
from harness.tls import Authority
from scripts.benchmark import drive
from scripts.benchmark.features import echo_claim

CALLS_OF_SIZE = {100: 200, 100_000: 20}
CALLS_IN_FLOOD = 500


def without_rules(stack, gateway):
    return ""


def with_rules(count, test, stack, gateway):
    """Each rule covers the tool and tests its argument, and none matches."""
    rule = "forbid (principal, action, resource) when { context.arguments has text && %s };\n"
    rules = (rule % f"context.arguments.text {test.format(number)}" for number in range(count))
    (gateway.home / "rules.cedar").write_text("".join(rules))
    return 'rules = "rules.cedar"\n'


def with_service(stack, gateway):
    """`serve-decisions` on this machine, over TLS."""
    central = stack.enter_context(Deployment(gateway.separate))
    central.declare(echo_claim())
    service = stack.enter_context(DecisionService(central, Authority(central.folder)))
    service.join("bench", gateway)
    return service.table


CASES = {
    "no rules": without_rules,
    "100 rules, like": functools.partial(with_rules, 100, 'like "*word-{}*"'),
    "1,000 rules, like": functools.partial(with_rules, 1000, 'like "*word-{}*"'),
    "1,000 rules, ==": functools.partial(with_rules, 1000, '== "word-{}"'),
    "remote decision": with_service,
}


def measure(separate, cases=CASES):
    """For each case: the median call at each size of argument, and the rate with 32 in flight."""
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, prepare in cases.items():
            gateway = stack.enter_context(Deployment(separate))
            gateway.declare(prepare(stack, gateway) + echo_claim())
            client = drive.Client(gateway.serve().connect_command("echo"), True, None)
            clients[name] = stack.enter_context(contextlib.closing(client))
        figures = {name: {} for name in cases}
        for size, calls in CALLS_OF_SIZE.items():
            text, times = drive.filler(size), {name: [] for name in cases}
            for _ in range(calls):  # in turns, so that other load falls on each alike
                for name, client in clients.items():
                    times[name].append(drive.timed_ms(client, "echo", {"text": text}, text))
            for name, taken in times.items():
                figures[name][f"p50_ms_{size}_bytes"] = statistics.median(taken)
        for name, client in clients.items():
            figures[name]["calls_per_s"] = drive.calls_per_second(client, "echo", CALLS_IN_FLOOD)
    return figures


def run(separate, options):
    figures = measure(separate)
    print(" " * 18 + "".join(f"{key:>22}" for key in figures["no rules"]))
    for name, row in figures.items():
        print(f"{name:18}" + "".join(f"{value:22.2f}" for value in row.values()))
