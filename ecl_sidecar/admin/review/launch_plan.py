"""Turns a server's entry in the claim into its `Launch`: exactly how it is started or reached."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from ecl_sidecar.admin.access import as_account, first_changeable
from ecl_sidecar.admin.accounts import server_account
from ecl_sidecar.admin.packages.images import check_image, run_from_image
from ecl_sidecar.admin.packages.installer import check_installable, install_package
from ecl_sidecar.admin.packages.known_servers import (
    default_args,
    default_env,
    default_roots,
    known_server,
    npm_folder,
    with_helpers,
)
from ecl_sidecar.admin.packages.loaded_code import loaded_by
from ecl_sidecar.admin.packages.own_code import run_from_copy, to_copy
from ecl_sidecar.admin.packages.programs import (
    SCRIPTS,
    code_of,
    code_words,
    locate_program,
    past_hidden_links,
    refuse_downloader,
)
from ecl_sidecar.admin.packages.secret_arguments import with_prelude
from ecl_sidecar.admin.review.certificates import read_anchors
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.headers import SIGN_IN_KEY, collector
from ecl_sidecar.claim.hosts import check_hosts, private_hosts
from ecl_sidecar.claim.launch import Launch, Projects, Remote, ServerLimits, marks_of, split_share
from ecl_sidecar.claim.model import Claim, Endpoint, Server
from ecl_sidecar.ecl.dcmp import OBLIGATION_OF_VERIFIER
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.sandbox import hidden_folders, hidden_paths, is_within
from ecl_sidecar.spawner.supervisor import PATH


def plan_launch(instance: Instance, name: str, server: Server, before: Launch | None) -> Launch:
    """`before` is its launch at the last review. Makes the server's account if it needs one."""
    if server.scopes:
        return Launch(name=name)
    if server.url:
        return Launch(
            name=name,
            remote=_remote(server, server.headers, server.oauth),
            secrets=server.secrets + ((SIGN_IN_KEY,) if server.oauth else ()),
            roots=server.roots,
            sampling=server.sampling,
        )
    _check_settings(instance, server)
    account, package = server_account(instance, name), None
    kept = before.package if before else None
    command, code, named = _own_code(instance, server)
    env = server.env
    if server.npm or server.pypi:
        package, program = install_package(instance, name, with_helpers(server), account, kept)
        command = (program, *server.args)
        code |= code_of((f"{package.folder}/bin/python",)) if server.pypi else set()
        code.add(package.folder)
    if package or (npm_folder(server) and not instance.same_account):  # its files are read-only
        env = default_env(server, instance.server_homes / name) | env
    command += tuple(default_args(server, has_display="DISPLAY" in env))
    launch = Launch(
        name=name,
        account=account,
        command=command,
        env=env,
        secrets=server.secrets,
        share=server.share,
        code=hidden_paths(instance, code | _display_socket(env)),
        network=server.network,
        hosts=server.hosts,
        private_hosts=private_hosts(server.hosts, (before and before.private_hosts) or {}) or UNSET,
        package=package,
        limits=msgspec.UNSET if server.limits == ServerLimits() else server.limits,
        roots=server.roots or default_roots(server),
        sampling=server.sampling,
        cwd=server.cwd or UNSET,
        projects=_projects(instance, name, server) if server.projects else UNSET,
        secret_files=server.secret_files or UNSET,
    )
    if launch.cwd:
        _check_cwd(instance, launch, launch.cwd)
    if server.image:
        launch = run_from_image(instance, launch, server, account, kept)
    elif server.copy:
        launch = run_from_copy(instance, replace(launch, code=tuple(code)), account, kept)
        code, named = set(launch.code), set()
        launch = replace(launch, code=hidden_paths(instance, code | _display_socket(env)))
    if server.secrets and not instance.same_account:
        _check_code_is_protected(instance, name, code | named | loaded_by(launch))
    if _is_shell_line(launch.command):  # the shell fills in its own variables
        return launch
    started_as = with_prelude(launch.command, launch.secrets, look=not launch.image)
    return replace(launch, started_as=started_as or UNSET)


def _is_shell_line(command: Sequence[str]) -> bool:
    return any(re.fullmatch(r"(.*/)?(ba|da|z)?sh -\w*c", f"{a} {b}") for a, b in pairwise(command))


def rehearse(instance: Instance, name: str, server: Server) -> Server:
    """Makes the checks of `plan_launch` that need no download and change nothing.

    Returns the server with `copy` set, if its secrets call for that.
    """
    if server.url:
        return server
    _check_settings(instance, server)
    if server.projects:
        _projects(instance, name, server)
    if server.image:
        check_image(instance, server)
    elif not server.command:
        check_installable(instance, server)
    elif server.secrets and not instance.same_account:
        command, code, named = _own_code(instance, server)
        launch = Launch(name=name, command=command, env=server.env, code=tuple(code))
        copied = to_copy(instance, launch)
        rest = {
            e for e in loaded_by(launch) | (set() if copied else named) if not is_within(e, copied)
        }
        _check_code_is_protected(instance, name, rest)
        return replace(server, copy=bool(copied) or UNSET)
    return server


def _check_settings(instance: Instance, server: Server) -> None:
    for share in server.share:
        _check_share(instance, split_share(share)[0])
    for path in (each for each in server.code if not os.path.exists(each)):
        raise Problem(f"{path} does not exist.", "Correct `code`.")
    check_hosts(server.hosts)
    if server.command:
        refuse_downloader(server.command)


def _own_code(instance: Instance, server: Server) -> tuple[tuple[str, ...], set[str], set[str]]:
    """Its `command` as the sandbox will see it, the code that it needs, and the files as named."""
    code = set(_resolve_safely(instance, server.code, lambda: map(os.path.realpath, server.code)))
    if not server.command:
        return (), code, set()
    command = [locate_program(server.command[0], PATH), *server.command[1:]]
    hidden = [] if instance.same_account else hidden_folders(instance)
    named = code_words(command)
    for index, file in named.items():
        seen = _resolve_safely(instance, [file], partial(past_hidden_links, file, hidden))[-1]
        code.update(_resolve_safely(instance, [file], partial(code_of, (seen,))))
        command[index] = seen
    return tuple(command), code, {*named.values()}


def _display_socket(env: dict[str, str]) -> set[str]:
    """A `DISPLAY` in the claim is the grant of that X display."""
    local = re.fullmatch(r":([0-9]{1,5})(\.[0-9]+)?", env.get("DISPLAY", ""))
    return set(filter(os.path.exists, [f"/tmp/.X11-unix/X{local[1]}"] if local else []))


def _projects(instance: Instance, name: str, server: Server) -> Projects:
    home = os.path.realpath(AgentUser(instance.agent).home)
    within = []
    for entry in server.projects:
        folder, _ = split_share(entry)
        folder = os.path.normpath(home + folder[1:] if folder.startswith("~") else folder)
        _check_share(instance, folder, "projects")
        within.append(folder + marks_of(entry))
    only_saves = (known := known_server(server)) and known.saves_in_roots
    empty = os.path.realpath(instance.server_homes / name) + "/no-project"
    return Projects(tuple(within), empty, required=not (server.share or only_saves))


def _check_cwd(instance: Instance, launch: Launch, cwd: str) -> None:
    if not os.path.isdir(cwd):
        raise Problem(f"The working folder {cwd} does not exist.", "Make it, or correct `cwd`.")
    given = [split_share(each)[0] for each in (*launch.share, *launch.code)]
    if not (instance.same_account or is_within(cwd, given)) and hidden_paths(instance, {cwd}):
        raise Problem(f"{launch.name} cannot see its working folder {cwd}.", "Share that too.")


def _resolve_safely(
    instance: Instance, paths: Sequence[str], look: Callable[[], Iterable[str]]
) -> list[str]:
    """A link or a `#!` line that the agent can write is followed with the agent's rights."""
    if instance.same_account or not paths or not first_changeable(instance.agent, paths):
        return list(look())

    def reachable() -> list[str]:
        return [path for path in look() if os.stat(path)]

    return as_account(instance.agent, reachable, list[str])


def launch_cautions(instance: Instance, launch: Launch) -> Iterator[str]:
    """Warnings for the reviewer: the protections that this server does not have."""
    if not launch.command:
        return
    if instance.same_account:
        yield "It runs as you, unconfined: it can use all your files and the whole network."
    elif launch.network == "any":
        yield "It can reach private networks and this machine's own services, unlogged."
    elif launch.private_hosts:
        listed = ", ".join(launch.private_hosts)
        yield f"It can reach {listed}, on this machine or a private network. So may the agent."
    if "DISPLAY" in launch.env and launch.account and not instance.same_account:
        yield (
            "On your display it can watch and drive your other windows."
            f" To let it in, run `xhost +si:localuser:{launch.account.name}` at each login."
        )
    if launch.secrets and (launch.projects or launch.cwd):
        yield "It has secrets, and may obey settings in its working folder, such as a .env file."
    if not launch.image:
        yield from hidden_path_hints(instance, launch.command, (*launch.share, *launch.code))
    if not launch.package:
        yield "Its code is not pinned: a change is noticed only if its tools or version change."
        own = () if instance.same_account else sorted({*launch.code} - _display_socket(launch.env))
        for path in own:
            if os.path.exists(path) and os.stat(path).st_uid == instance.agent.uid:
                yield f"{instance.agent.name} can change its code in {path}."


def hidden_path_hints(
    instance: Instance, words: Sequence[str], given: Iterable[str], is_command: bool = False
) -> Iterator[str]:
    """Hints on folders that the sandbox hides: those in a server's arguments, and its script's."""
    visible = [str(instance.server_homes), *(split_share(each)[0] for each in given)]

    def hidden(folders: set[str]) -> list[str]:
        found = () if instance.same_account else hidden_paths(instance, folders)
        return [folder for folder in found if not is_within(folder, visible)]

    paths = {os.path.normpath(word.rpartition("=")[2]) for word in words if "/" in word}
    for folder in hidden({path for path in paths if os.path.isabs(path) and os.path.isdir(path)}):
        yield f"It cannot see what is in {folder}. If it needs to, give it that with --share."
    scripts = [e for e in code_words(words).values() if e.endswith(SCRIPTS)] if is_command else []
    for folder in hidden({os.path.dirname(e) for e in scripts if "/node_modules/" not in e}):
        yield (
            "It sees its script, but not the files beside it."
            f" If it needs them, give it those with --code {shlex.quote(folder)}."
        )


def plan_services(claim: Claim) -> dict[str, Launch]:
    """The decision service and the sources of proofs, with a bearer `TOKEN`, and the collector."""
    endpoints: dict[str, Endpoint] = {"decision": claim.decision} if claim.decision else {}
    endpoints |= {kind: each for kind, each in claim.obligations.items() if each.url}
    services = {
        key: Launch(name=_service_name(key, claim), remote=_remote(each), secrets=("TOKEN",))
        for key, each in endpoints.items()
    }
    if claim.telemetry and claim.telemetry.url:
        server = collector(claim.telemetry)
        remote = _remote(server, server.headers)
        services["telemetry"] = Launch(name="_telemetry", remote=remote, secrets=server.secrets)
    return services


def _service_name(key: str, claim: Claim) -> str:
    """No server's name can start with `_`, so no server can be given these secrets."""
    if key == "decision" or key in OBLIGATION_OF_VERIFIER.values():
        return "_decision" if key == "decision" else f"_{claim.obligations[key].verifier}"
    return f"_proof-{Digest.of(key.encode()).value[:12]}"  # no two sources share a credential


def _remote(
    endpoint: Endpoint | Server, headers: dict[str, str] | None = None, oauth: bool = False
) -> Remote:
    anchors = read_anchors(endpoint.ca_file) if endpoint.ca_file else None
    proxy = endpoint.proxy if isinstance(endpoint, Server) else None
    return Remote(str(endpoint.url), anchors, headers or {}, oauth, proxy or UNSET)


def _check_share(instance: Instance, folder: str, key: str = "share") -> None:
    if not os.path.isdir(folder):
        raise Problem(
            f"The shared folder {folder} does not exist.", f"Make it, or correct `{key}`."
        )
    if (real := os.path.realpath(folder)) != folder:
        raise Problem(
            f"The shared folder {folder} is another name for {real}.",
            f"If that is the folder you mean, write it so in `{key}`.",
        )
    own = (instance.layout.config, instance.layout.state, instance.layout.run)
    overlaps = is_within(folder, own) or any(is_within(each, [folder]) for each in own)
    if folder == "/" or (overlaps and not instance.same_account):
        raise Problem(f"{folder} overlaps the gateway's own files.", "Share a smaller folder.")


def _check_code_is_protected(instance: Instance, name: str, code: set[str]) -> None:
    """MG1-009: an agent that can edit a server's code can have it hand over its secrets."""
    if changeable := first_changeable(instance.agent, sorted(code)):
        raise Problem(
            f"{name} has secrets, and {instance.agent.name} can change its code at {changeable}.",
            "Lock a copy of it with --copy, or install it with --npm or --pypi.",
        )
