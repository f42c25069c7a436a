"""One decision service under the load of many desktops.

Each desktop has its own keys, credential and TLS connection, and asks through the gateway's own
client. They share one process, which runs on the service's machine.
"""

import itertools
import math
import random
import statistics
import time

import anyio
import psutil

from ecl_sidecar.admin.install.init import create_instance
from ecl_sidecar.claim.launch import Launch, Remote
from ecl_sidecar.decision.remote import ServiceClient
from ecl_sidecar.decision_service.desktops import enrol
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.builders import decision_request
from ecl_sidecar.ecl.envelope import open_envelope, parse_payload
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.paths import Layout
from harness.decision_service import DecisionService
from harness.deployment import Deployment
from harness.tls import Authority
from scripts.benchmark import drive
from scripts.benchmark.features import echo_claim

_HEADING = "decisions/s   p50_ms   p99_ms  rss_mib    cpu_s"


class Desktop:
    def __init__(self, folder, central, remote, like):
        self._instance = instance = create_instance(Layout.under(str(folder)), None, None)
        theirs = keys.read_trust_policy(central).document.keys
        deciders = [key for key in theirs if purposes.DECISION_RESPONSE in key.purposes]
        own = keys.read_trust_policy(instance).document.keys
        keys.write_trust_policy(instance, 2, own + deciders, [])
        self._trust = keys.read_trust_policy(instance)
        self._signer = keys.signer(instance, self._trust, keys.GATEWAY)
        self._like, self._numbers = like, itertools.count()
        token = enrol(central, folder.name, self._trust, new_token=True)

        async def secrets(_):
            return {"TOKEN": token}

        self._client = ServiceClient(Launch(name="_decision", remote=remote), secrets)

    async def decide_ms(self):
        request = decision_request(
            self._signer,
            f"{self._instance.urn}:{next(self._numbers)}",
            actor=self._instance.actor,
            action=self._like.action,
            constraints=self._like.constraints,
            extensions=self._like.extensions,
            at=time.time_ns(),
            validity_seconds=60,
        )
        envelope, began = self._signer.sign(request).envelope(), time.perf_counter()
        answer = await self._client.ask(envelope)
        taken = (time.perf_counter() - began) * 1000
        response = open_envelope(answer, self._trust, purpose=purposes.DECISION_RESPONSE).payload
        drive.require(response.outcome == "admit", "not admitted", response.reasons)
        return taken


async def load(desktops, seconds, pause):
    """Each desktop asks at least once and for so long, with that pause between its calls."""
    taken, began, chance = [], time.monotonic(), random.Random(0)

    async def keep_asking(desktop):
        await anyio.sleep(chance.uniform(0, pause))
        while True:
            taken.append(await desktop.decide_ms())
            if time.monotonic() + pause - began >= seconds:
                break
            await anyio.sleep(pause)

    async with anyio.create_task_group() as tasks:
        for desktop in desktops:
            tasks.start_soon(keep_asking, desktop)
    p99 = sorted(taken)[math.ceil(len(taken) * 0.99) - 1]
    return (
        len(taken) / (time.monotonic() - began),
        statistics.median(taken),
        p99,
    )


def real_request(gateway):
    client = drive.Client(gateway.serve().connect_command("echo"), True, None)
    drive.timed_ms(client, "echo", {"text": "hello"}, "hello")
    client.close()
    shown = gateway.json("show", gateway.json("log")[-1]["id"])
    gateway.stop()
    return parse_payload(shown["record"]["decision_request"])


def run(separate, options):
    with Deployment(separate) as gateway:
        gateway.declare(echo_claim())
        like, authority = real_request(gateway), Authority(gateway.folder)
        central = Instance.open(Layout.under(str(gateway.home)))
        with DecisionService(gateway, authority) as service:
            remote = Remote(f"https://127.0.0.1:{service.port}/decide", authority.pem)
            (worker,) = psutil.Process(service.process.pid).children()

            async def measure():
                folders = (gateway.folder / f"desktop-{n}" for n in range(options.desktops))
                desktops = [Desktop(folder, central, remote, like) for folder in folders]
                print(f"{len(desktops)} desktops".ljust(24), _HEADING)
                for name, seconds, pause in (
                    ("all connect at once", 0, 0),
                    ("a call a second each", options.seconds, 1),
                    ("as fast as they can", options.seconds, 0),
                ):
                    cpu = sum(worker.cpu_times()[:2])
                    rate, p50, p99 = await load(desktops, seconds, pause)
                    memory = worker.memory_info().rss / 2**20
                    figures = p50, p99, memory, sum(worker.cpu_times()[:2]) - cpu
                    print(f"{name:24}{rate:12.0f}" + "".join(f"{each:9.2f}" for each in figures))

            anyio.run(measure, backend_options={"use_uvloop": True})
