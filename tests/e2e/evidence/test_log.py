"""`log` and `show`."""

import json
import random
import subprocess

import pytest

from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.queries import PAGE_ROWS, Filter, Queries
from ecl_sidecar.evidence.summary import Summary, read_summary
from harness.auditor import append, run
from harness.gateway import puppet

START = 1_700_000_000 * SECOND
CHOICES = {"server": "abc", "tool": "xyz", "outcome": ("succeeded", "denied", "mismatch")}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Summaries whose times are only roughly in order, as real ones are."""
    home, chance = tmp_path_factory.mktemp("log") / "home", random.Random(1)
    run("init", "--same-account", home=home)
    rows = []
    for number in range(2 * PAGE_ROWS + 100):
        at = timestamp(START + (number + chance.randrange(-40, 40)) * SECOND)
        row = {"id": f"{number:024x}", "kind": "call", "at": at, "why": ""}
        row |= {name: chance.choice(values) for name, values in CHOICES.items()}
        if row["outcome"] == "mismatch":
            row |= {"outcome": "succeeded", "read_back": "mismatch"}
        rows.append(row)
    append(home, [Item(Summary(**row), b"") for row in rows])
    return home, rows


def test_a_query_gives_what_a_plain_search_gives(filled):
    (home, rows), chance = filled, random.Random(2)
    summaries = [read_summary(json.dumps(row)) for row in rows]
    times = [timestamp(START + second * SECOND) for second in range(-100, len(rows) + 100)]
    for _ in range(150):
        options = CHOICES | {"since": times, "until": times}
        given = {n: chance.choice(v) for n, v in options.items() if chance.random() < 0.4}
        wanted = Filter(**given, last=chance.choice([1, 50, 5000]), after=chance.choice([0, 900]))
        expected = [each.id for each in summaries[wanted.after :] if wanted.matches(each)]
        found = Queries(home / "evidence/archive.sqlite").summaries(wanted)
        assert [row.id for row in found] == expected[-wanted.last :]


def test_the_command_filters_and_pages(filled):
    home, rows = filled

    def ids(*options):
        return [row["id"] for row in run("log", "--json", *options, home=home).json]

    assert ids("-n", 0, "--until", "2024-01-01") == [row["id"] for row in rows]
    assert len(ids()) == 50 and len(ids("-n", PAGE_ROWS + 1)) == PAGE_ROWS + 1
    expected = [r["id"] for r in rows if (r["server"], r["outcome"]) == ("b", "denied")]
    assert ids("--server", "b", "--outcome", "DENIED", "-n", 3) == expected[-3:]
    assert ids("--since", "1h", "--tool", "x") == []
    assert run("log", "--since", "yesterday", home=home).status == 2
    assert run("log", "--server", "\udcff", home=home).status == 2
    assert "More than one" in run("show", "00", home=home).err


def test_following_outlasts_a_restart_and_shows_no_bodies(deploy):
    gateway = deploy(puppet())
    gateway.client().call("echo", text="private\x1b[2J")
    command = [*gateway.command, "log", "--follow", "--server", "p"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            first = follower.stdout.readline()
            gateway.stop()
            gateway.serve().client().call("odd\x1b[2J")
            second = follower.stdout.readline()
        finally:
            follower.kill()
    assert "p / echo" in first and "private" not in first + gateway.service_log()
    assert "denied" in second and "odd<U+001B>[2J" in second
    shown = run("show", first.split()[2].upper(), home=gateway.home).out
    assert "private" in shown and "\x1b[2J" not in shown
