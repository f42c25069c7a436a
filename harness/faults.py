"""Hooks for the simulated disk, which crash or fail at each step in turn."""

import random
from typing import NamedTuple

from harness.storage import Partly, failure

FAULTS = ["once", "partly", "for good"]


def hot(image):
    """What recovery has to work on. One blank stands for them all."""
    kept = {name: data for name, data in image.items() if data.strip(b"\0")}
    return kept | {"journals/blank.journal": bytes(4096)}


class Crash(NamedTuple):
    image: dict
    received: list
    response: dict | None
    """What the agent had been told by then."""


class Crashes:
    """As a hook, it keeps each different set of files that a crash could leave."""

    def __init__(self, rig):
        self.rig, self.response, self._found = rig, None, {}
        self._random = random.Random(1)

    def __call__(self, step=None):
        received = self.rig.server.received[:]
        for how in ("kill", "cut", "tear", "tear"):
            image = hot(self.rig.disk.image(how, self._random))
            key = frozenset(image.items()), len(received), self.response is None
            self._found[key] = Crash(image, received, self.response)

    def __iter__(self):
        return iter(list(self._found.values()))


class Fault:
    """As a hook, it fails the nth operation."""

    def __init__(self, nth, kind):
        self.left, self.kind, self.step = nth, kind, None

    def __call__(self, step):
        self.left -= 1
        if self.left == -1:
            self.step = step
            raise Partly() if self.kind == "partly" else failure()
        if self.left < 0 and self.kind == "for good":
            raise failure()


def terminals(data):
    """The signed terminal events in the whole lines of a journal."""
    lines = data.partition(b"\0")[0].split(b"\n")[:-1]
    return [line for line in lines if b'"role":"terminal"' in line]
