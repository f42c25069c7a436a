"""Runs an OAuth sign-in. Only a process that has given up root reads what the network says."""

import os
import secrets
import sys
from collections.abc import Callable

from ecl_sidecar.admin.review.launch_plan import plan_launch
from ecl_sidecar.claim.headers import SIGN_IN_KEY
from ecl_sidecar.claim.model import Server
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.secrets import Secrets
from ecl_sidecar.spawner.monitor import fork_worker
from ecl_sidecar.text import brief, visible


def sign_in_to(instance: Instance, name: str, server: Server) -> bool:
    """Whether it succeeded. The operator has been told why not."""
    remote, store = plan_launch(instance, name, server, None).remote, Secrets(instance)
    assert remote
    stored = {variable: store.get(name, variable) for variable in server.secrets}
    try:
        key = store.get(name, SIGN_IN_KEY)
    except Problem:
        store.set(name, SIGN_IN_KEY, key := secrets.token_hex(32))
    make_folder(instance.sign_ins, 0o700, instance.gateway.uid, instance.gateway.gid)

    def load() -> Callable[[], int]:
        import anyio

        from ecl_sidecar.upstream.oauth.sign_in import sign_in
        from ecl_sidecar.upstream.oauth.token_store import TokenStore
        from ecl_sidecar.upstream.transport import ServerFault

        def work() -> int:
            try:
                tokens = TokenStore(instance, name, remote.url, key)
                anyio.run(sign_in, server, remote, stored, tokens, _say)
            except (ServerFault, OSError) as fault:
                print(visible(f"Error: {name}: {fault}"), file=sys.stderr, flush=True)
                if detail := getattr(fault, "detail", ""):
                    print(f"  | {brief(detail, 500)}", file=sys.stderr, flush=True)
                return 1
            return 0

        return work

    return os.waitpid(fork_worker(instance, load), 0)[1] == 0


def _say(line: str) -> None:
    print(visible(line), flush=True)
