"""Running commands in this process, which is quick, and altering copies of an archive."""

import contextlib
import json
import shutil
import sqlite3
from typing import NamedTuple

import zstandard
from click.testing import CliRunner

import ecl_sidecar.launcher  # noqa: F401  (so that no forked launcher must import it)
from ecl_sidecar.cli.main import commands
from ecl_sidecar.clock import Clock
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.summary import read_summary
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.paths import Layout


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def findings(self):
        """Without the prefix that the chain's own share."""
        failures = [each["primary"] for each in self.json["results"] if each["primary"]]
        return [each["id"].removeprefix("ecl-sidecar.chain.") for each in failures]


def run(*words, home=None):
    words = [*(["--home", home] if home else []), *words]
    try:
        done = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    except Problem as problem:
        return Ran(1, "", str(problem))
    return Ran(done.exit_code, done.stdout, done.stderr)


def verify(*words, home=None):
    return run("verify", "--json", *words, home=home)


def copy_of(gateway, folder):
    """Of a stopped gateway that runs under one account."""
    return shutil.copytree(gateway.home, folder / "copy", ignore=shutil.ignore_patterns("*.sock"))


def instance_at(home):
    return Instance.open(Layout.under(str(home)))


@contextlib.contextmanager
def database(home):
    with contextlib.closing(sqlite3.connect(home / "evidence/archive.sqlite")) as db, db:
        yield db


def items_of(home):
    query = "SELECT summary, zstd FROM entries JOIN bodies USING (position) ORDER BY position"
    with database(home) as db:
        rows = db.execute(query).fetchall()
    return [Item(read_summary(summary), zstandard.decompress(zstd)) for summary, zstd in rows]


def append(home, items):
    instance = instance_at(home)
    signer = keys.signer(instance, keys.read_trust_policy(instance), keys.GATEWAY)
    with contextlib.closing(Archive(instance.evidence)) as archive:
        archive.add(items, signer, Clock().wall())


def rebuild(home, items):
    """A new archive of these items, as only the holder of the gateway's key could make."""
    (home / "checkpoint/chain.json").unlink(missing_ok=True)
    for path in home.glob("evidence/archive.sqlite*"):
        path.unlink()
    append(home, items)
