"""`init`: the accounts, folders, keys and first lock of a new instance."""

import grp
import os
import secrets
import stat
from pathlib import Path

import msgspec

from ecl_sidecar.admin.access import first_changeable
from ecl_sidecar.admin.accounts import account_name, find_account, make_account
from ecl_sidecar.claim.editor import EMPTY
from ecl_sidecar.claim.lock import Lock, write_lock
from ecl_sidecar.claim.model import Claim
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder, replace_file
from ecl_sidecar.instance import Account, Identity, Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.keystore.secrets import make_store
from ecl_sidecar.paths import IDENTITY_FILE, Layout, current_user, invoking_user
from ecl_sidecar.text import brief

_CLOCK_ALLOWANCE = 86_400 * SECOND
"""Keys count from a day ago, so that a clock set back soon after does not void them."""


def create_instance(layout: Layout, agent_name: str | None, operators: str | None) -> Instance:
    """Without `agent_name`, everything runs as the caller."""
    if layout.exists():
        raise Problem(f"There is already a gateway in {layout.config}.", "Go on with `add`.")
    if os.path.exists(f"{layout.state}/evidence"):
        raise Problem(f"{layout.state} holds an earlier gateway's evidence.", "Move it away first.")
    identifier = secrets.token_hex(8)
    if agent_name is None:
        agent = gateway = Account(current_user(), os.geteuid(), os.getegid())
    else:
        agent = _agent(agent_name, operators)
        _check_folders(layout, agent)
        gateway = make_account(account_name(identifier))
    identity = Identity(1, identifier, agent, gateway, agent is gateway, operators)
    instance = Instance(layout, identity)
    for folder in instance.config, instance.state, instance.server_homes, instance.earlier_policies:
        make_folder(folder, 0o700 if instance.same_account else 0o755)
    make_folder(instance.keys, 0o700 if instance.same_account else 0o750, gid=gateway.gid)
    make_folder(instance.evidence, 0o700, gateway.uid, gateway.gid)
    make_store(instance)
    now = Clock().wall()
    entries = [keys.make_key(instance, role, 1, now - _CLOCK_ALLOWANCE) for role in keys.ROLES]
    keys.write_trust_policy(instance, 1, entries, [])
    if not instance.claim_file.exists():
        replace_file(instance.claim_file, EMPTY.encode(), 0o600)
    empty = Lock(
        instance=instance.urn,
        version=1,
        reviewed_at=timestamp(now),
        reviewed_by=invoking_user(),
        claim=Claim(),
    )
    write_lock(instance, empty)
    text = msgspec.json.format(msgspec.json.encode(identity)) + b"\n"
    replace_file(instance.config / IDENTITY_FILE, text, 0o644)
    return instance


def _agent(name: str, operators: str | None) -> Account:
    if os.geteuid() != 0:
        raise Problem(
            "Only root can make the gateway's accounts.",
            "Run it again with sudo. To try it without root, use `init --same-account`.",
        )
    agent = find_account(name)
    if agent is None:
        raise Problem(f"There is no account {brief(name)}.", "Name the user who runs the agent.")
    if agent.uid == 0:
        raise Problem("An agent that runs as root can undo any gateway.", "Name an ordinary user.")
    try:
        if operators and grp.getgrnam(operators).gr_gid in os.getgrouplist(name, agent.gid):
            raise Problem(f"{name} is in {operators}, so it could approve.", "Use another group.")
    except KeyError:
        raise Problem(f"There is no group {brief(str(operators))}.", "Make it first.") from None
    return agent


def _check_folders(layout: Layout, agent: Account) -> None:
    for folder in {Path(layout.config), Path(layout.state)}:
        existing = [each for each in (folder, *folder.parents) if each.exists()]
        for each in existing:
            if not each.stat().st_mode & stat.S_IXOTH:
                raise Problem(
                    f"Other accounts cannot enter {each}, and the gateway's must.",
                    "Leave out --home, or choose a folder such as /srv/ecl.",
                )
        make_folder(folder, 0o755)
        if changeable := first_changeable(agent, [str(folder)]):
            for made in (folder, *folder.parents):
                if made not in existing:
                    made.rmdir()
            raise Problem(
                f"{agent.name} can change {changeable}, and so could replace the gateway's files.",
                "Leave out --home, or choose a folder that only root can change.",
            )
